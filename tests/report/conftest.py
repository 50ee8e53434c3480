from dataclasses import replace

import pytest

from harness.model.records import KnownFailure, Policy, StackOnNode
from tests.support.made_up_runs import (
    FAILED,
    attempt,
    hang,
    noisy,
    showcase,
    sweep,
    timed,
    write_run,
)


@pytest.fixture(scope="session")
def full_run(tmp_path_factory):
    return showcase(tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="session")
def six_stacks(tmp_path_factory):
    releases = {f"torch-2.{minor}.0": f"2.{minor}.0" for minor in range(6, 12)}
    attempts = []
    for seed, stack in enumerate(releases):
        for stage in (1, 2, 3):
            case = f"zero[ranks=4,stage={stage},precision=bf16]"
            step = 0.265 if (stage, seed) == (1, 3) else 0.205
            launches = timed(case, stack, noisy(step, 5, seed, noise=0.01))
            attempts += [hang(case, stack)] if (stage, seed) == (3, 4) else launches
    nodes = [
        StackOnNode(stack, "a", {}, {"torch": torch}, packages={f"p{n}": torch for n in range(20)})
        for stack, torch in releases.items()
    ]
    return write_run(tmp_path_factory.mktemp("six"), attempts, nodes=nodes, verdict=FAILED)


@pytest.fixture(scope="session")
def hostile():
    return (
        "=1+1</pre></title></svg></script><script>window.owned=1</script>"
        "<img src=http://127.0.0.1:9/x onerror='window.owned=1'>\" ]]> [/bold] {{7*7}} %s | "
        "``` ![a](http://127.0.0.1:9/y) @someone \x1b[31m\x00"
    )


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory, hostile):
    """Hostile text wherever a user, a library or a log chooses the words."""
    name = hostile.partition(" ```")[0]
    failed = hang(f"{name}[ranks=4]", name)
    lines, places = [hostile + "\udc80"], dict.fromkeys(("host", "stack", "phase"), hostile)
    failed = replace(
        failed,
        **dict.fromkeys(("message", "rerun", "cause", "phase"), hostile),
        **dict.fromkeys(("details", "next", "labels"), lines),
        rank_results=[
            replace(rank, **places, timeline=[*rank.timeline, (hostile, 6.0)])
            for rank in failed.rank_results
        ],
    )
    attempts = [
        *timed("t[ranks=2]", "old", [1.0], params={"p": name}),
        *timed("t[ranks=2]", name, [1.0], params={"p": name}),
        *timed("u[ranks=2]", name, [1.0], name, name, params={"p": 1}),
        attempt("s[ranks=2]", name, metrics=sweep("reduce", 2, {8: 1e-5, 64: 2e-5})),
        attempt("k[ranks=2]", name, "skipped", message=hostile),
        failed,
    ]
    return write_run(
        tmp_path_factory.mktemp("hostile"),
        attempts,
        nodes=[StackOnNode("old", "n"), StackOnNode(name, "n", {}, {"nccl": hostile})],
        verdict={**FAILED, "summary": hostile, "reasons": [hostile + "!"]},
        logs={failed.case: hostile.encode(errors="replace")},
        command=[hostile],
    )


@pytest.fixture
def known_run(tmp_path):
    attempts = [attempt("broken[ranks=2]", "s", "failed"), attempt("mended[ranks=2]", "s")]
    policy = Policy(known_failures=[KnownFailure("demo", "upstream bug")])
    return write_run(tmp_path / "known", attempts, policy=policy)
