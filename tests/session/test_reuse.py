"""Cases that share their ranks, on fake nodes. tests/faults has real ones."""

import json
import shlex
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import harness
from harness.cluster.launch import launch
from harness.model.evidence import CasePart, Readiness
from harness.model.records import Metric
from harness.model.specs import Case
from harness.plan.request import Request
from tests.support.fake_nodes import FakeCluster, passes, raises

SUITE = """
from harness import suite

@suite(ranks=2, n=range(6))
@suite.options(start="reuse")
def case(rank, n): ...
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SUITE)


def run(play=passes, *options, cluster=None, out="run"):
    cluster = cluster or FakeCluster(play)
    finished = cluster.rankcheck("run", "mine.py", "--out", out, *options)
    attempts = [attempt for attempt in harness.load(out).attempts if not attempt.retried]
    assert len({(a.case, a.stack, a.repeat) for a in attempts}) == len(attempts)
    return finished, {a.params["n"]: a for a in attempts}, cluster


def lots(cluster):
    return [[case.params["n"] for case in (o.case, *o.company)] for o in cluster.orders]


def crashes_at_exit(order, rank):
    return passes(order, rank, exit_code=-11)


def skips(order, rank):
    return passes(order, rank, phase="run", finished=False, skipped="not here")


def skips_on_every_rank(order, rank):
    return skips(order, rank)


def playing(faults):
    """`faults` gives rank 1's play for some values of n."""

    def play(order, rank):
        fault = faults.get(order.case.params["n"], passes)
        return fault(order, rank) if rank == 1 or fault is skips_on_every_rank else passes(order, 0)

    return play


def after(n):
    """Raises only in ranks that have run that case."""
    return lambda order, rank: (
        raises if any(case.params["n"] == n for case in order.company) else passes
    )(order, rank)


def test_healthy_cases_take_one_launch_and_keep_their_own_records():
    def play(order, rank):
        return replace(passes(order, rank), files={"log": f"I am {order.case.params['n']}"})

    finished, attempts, cluster = run(play)
    assert (finished.status, lots(cluster)) == (0, [[0, 1, 2, 3, 4, 5]])
    for n, attempt in attempts.items():
        assert (attempt.start, attempt.comparable, attempt.exclusive) == ("reuse", False, False)
        assert Path("run", attempt.rank_results[1].log).read_text() == f"I am {n}"


def test_what_the_ranks_did_not_get_to_runs_later():
    cluster = FakeCluster()
    cluster.most_in_company = 4
    finished, attempts, _ = run(cluster=cluster)
    assert (finished.status, len(attempts)) == (0, 6)
    assert lots(cluster) == [[0, 1, 2, 3, 4, 5], [4, 5]]


def test_a_failure_runs_again_alone_and_the_cases_before_it_must_still_exit():
    finished, attempts, cluster = run(playing({3: raises}))
    assert finished.last_line == "FAILED: 5 passed, 1 failed on gloo."
    assert (attempts[3].start, attempts[3].culprits) == ("fork", [1])
    assert [3] in lots(cluster) and [0, 1, 2] in lots(cluster)


def test_the_first_case_of_its_ranks_was_alone_already():
    _, attempts, cluster = run(playing({0: raises}))
    assert (attempts[0].status, cluster.launches[attempts[0].case]) == ("failed", 1)


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(
        st.integers(0, 5), st.sampled_from([raises, crashes_at_exit, skips, skips_on_every_rank])
    )
)
def test_any_mix_of_faults_gets_the_verdicts_that_it_gets_in_isolation(tmp_path_factory, faults):
    def verdicts(*options):
        finished, attempts, _ = run(playing(faults), *options, out=tmp_path_factory.mktemp("run"))
        told = {n: (a.status, a.failure, a.cause, a.phase, a.culprits) for n, a in attempts.items()}
        return finished.status, told

    assert verdicts() == verdicts("--isolate")


def test_a_failure_that_needs_company_is_reported_as_that_with_a_command_that_repeats_it():
    finished, attempts, _ = run(playing({4: after(1)}))
    failed = attempts[4]
    assert finished.last_line == "FAILED: 5 passed, 1 failed on gloo."
    assert (failed.status, failed.culprits, failed.labels) == ("failed", [1], ["only in company"])
    assert failed.message.startswith("only in company: ")
    assert "4 cases before it (case[ranks=2,n=0], case[ranks=2,n=1]," in failed.details[0]

    words = shlex.split(failed.rerun)
    cluster = FakeCluster(playing({4: after(1)}))
    assert cluster.rankcheck(*words[words.index("run") :], "--out", "again").status == 1
    assert lots(cluster)[0] == [0, 1, 2, 3, 4]


def test_an_exit_that_fails_only_in_company_is_not_dropped():
    def crowded(order, rank):
        return (crashes_at_exit if order.company else passes)(order, rank)

    finished, attempts, _ = run(playing({2: crowded}))
    assert finished.status == 1
    assert [n for n, attempt in attempts.items() if attempt.status == "failed"] == [5]
    assert (attempts[5].phase, attempts[5].labels) == ("teardown", ["only in company"])


def test_the_victim_of_a_case_that_fails_alone_passes_and_says_so():
    _, attempts, _ = run(playing({1: crashes_at_exit, 4: after(1)}))
    assert [n for n, attempt in attempts.items() if attempt.status == "failed"] == [1]
    assert attempts[4].labels == ["failed in the ranks of case[ranks=2,n=1], which fails alone"]


def test_a_case_is_held_to_its_own_timeout():
    # On fake nodes each case of a company takes a second.
    _, attempts, cluster = run(passes, "--timeout", 0.5)
    assert [attempts[n].start for n in range(5)] == ["fork"] * 5
    assert cluster.orders[0].timeout > 10 > cluster.orders[1].timeout


def test_a_node_that_dies_under_a_company_leaves_a_trace_and_loses_no_case():
    def play(order, rank):
        if len(cluster.orders) == 1:
            raise cluster.lose("a")
        return passes(order, rank)

    cluster = FakeCluster(play)
    finished, _, _ = run(cluster=cluster)
    assert finished.last_line == "PASSED: 6 passed on gloo; a node was lost under 1 launch."


def test_a_case_that_eats_the_memory_costs_only_itself():
    def play(order, rank):
        if order.case.params["n"] == 3:
            raise cluster.lose("a", out_of_memory=True)
        return passes(order, rank)

    cluster = FakeCluster(play, slots=2)
    _, attempts, _ = run(cluster=cluster)
    assert {n: a.cause for n, a in attempts.items() if a.status != "passed"} == {3: "host-oom"}


def test_each_case_is_told_why_its_company_could_not_start():
    cluster = FakeCluster()
    cluster.readiness = lambda *_: Readiness(missing="deepspeed")
    _, attempts, _ = run(cluster=cluster)
    assert [a.message for a in attempts.values()] == ["deepspeed is not installed"] * 6


def test_stacks_never_share_ranks():
    Path("two.yaml").write_text(json.dumps({"stacks": {"old": {}, "new": {}}}))
    finished, _, cluster = run(passes, "--matrix", "two.yaml")
    assert sorted(order.stack.name for order in cluster.orders) == ["new", "old"]
    assert finished.status == 0, finished.output


@pytest.mark.parametrize(
    ("file", "declared", "options", "expected"),
    [
        ("zero.py", None, {}, True),
        ("zero.py", None, {"reuse": False}, False),
        ("zero.py", None, {"exclusive": True}, False),
        ("zero.py", False, {"reuse": True}, False),
        ("/mine.py", None, {}, False),
        ("/mine.py", None, {"reuse": True}, True),
        ("/mine.py", True, {}, True),
        ("/mine.py", True, {"exclusive": True}, True),
        ("/mine.py", True, {"reuse": False}, False),
        ("/mine.py", True, {"reuse": True, "repeat": 2}, False),
        ("/mine.py", True, {"reuse": True, "profile": "bench"}, False),
        ("/mine.py", True, {"reuse": True, "trace": True}, False),
    ],
)
def test_who_shares_ranks(file, declared, options, expected):
    case = Case("f[ranks=2]", "suite", file, "f", 2, reuse=declared)
    assert Request(**options).reuses(case) is expected


def test_each_case_keeps_its_own_times_metrics_and_labels_and_shares_the_set_up():
    starts = [100, 100.25, 101, 101.5, 102, 104]

    def part(number, seen):
        metrics = [Metric(0, f"own{number}", "s", 1), *[Metric(0, "init", "s", 1)] * (number == 0)]
        return CasePart(starts[number], "", metrics, [f"label {number}"], [("run", number)])

    def launched(*arguments):
        ran, _ = launch(*arguments)
        (node,) = ran.nodes
        ranks = [
            replace(rank, parts=list(map(part, range(6), rank.parts)), files={"nccl.log": "NCCL"})
            for rank in node.ranks
        ]
        return replace(ran, nodes=[replace(node, ranks=ranks)]), 4.5

    before = time.time()
    with mock.patch("harness.cluster.scheduler.launch", launched):
        _, attempts, _ = run()
    assert before < attempts[0].started < time.time()
    assert [a.seconds for a in attempts.values()] == [0.25, 0.75, 0.5, 0.5, 2, 0.5]
    offsets = [a.started - attempts[0].started + 100 for a in attempts.values()]
    assert offsets == pytest.approx(starts, abs=0.01)
    metrics = harness.load("run").metrics
    for n, attempt in attempts.items():
        assert sorted(metrics[metrics.case == attempt.case].name) == ["init"] * 2 + [f"own{n}"] * 2
        assert attempt.labels == [f"label {n}"]
        assert [tuple(item) for item in attempt.rank_results[0].timeline] == [("run", n)]
        assert any(Path("run", attempt.evidence).glob("*nccl.log")) is (n == 0)


def test_a_failure_in_company_keeps_only_its_own_cases_metrics_and_says_what_to_try():
    def play(order, rank):
        report = playing({4: after(1)})(order, rank)
        name = f"own{order.case.params['n']}" if order.company else "init"
        return replace(report, metrics=[Metric(rank, name, "s", 1)])

    _, attempts, _ = run(play)
    assert attempts[4].next[-1].startswith("--isolate gives")
    metrics = harness.load("run").metrics
    assert set(metrics[metrics.case == attempts[4].case].name) == {"init", "own4"}


def test_a_first_case_that_failed_while_a_rank_had_gone_on_stays_a_failure():
    def launched(clients, layout, task, *rest):
        ran, seconds = launch(clients, layout, task, *rest)
        if task.case.params["n"] or not task.company:
            return ran, seconds
        (node,) = ran.nodes
        ranks = [replace(node.ranks[0], parts=[]), node.ranks[1]]
        return replace(ran, nodes=[replace(node, ranks=ranks)]), seconds

    with mock.patch("harness.cluster.scheduler.launch", launched):
        finished, attempts, _ = run(playing({1: after(0)}))
    assert (finished.status, attempts[0].status) == (1, "failed")
    assert attempts[0].details[-1] == "it passed when launched again"


def test_a_case_that_one_rank_never_began_has_not_passed():
    def launched(*arguments):
        ran, seconds = launch(*arguments)
        (node,) = ran.nodes
        ranks = [node.ranks[0], replace(node.ranks[1], parts=node.ranks[1].parts[:4])]
        return replace(ran, nodes=[replace(node, ranks=ranks)]), seconds

    with mock.patch("harness.cluster.scheduler.launch", launched):
        _, attempts, cluster = run()
    assert (len(attempts), lots(cluster)[1:]) == (6, [[4, 5]])


def test_isolated_cases_are_launched_alone_and_one_rank_may_have_company():
    assert sorted(lots(run(passes, "--isolate")[2])) == [[n] for n in range(6)]
    finished, _, cluster = run(passes, "--ranks", 1, out="one")
    assert (finished.status, lots(cluster)) == (0, [list(range(6))])
    assert lots(run(passes, "-k", "n=3", out="lone")[2]) == [[3]]


def test_a_resumed_company_cannot_pass_by_having_too_few_nodes():
    def stopped(order, rank):
        raise KeyboardInterrupt

    run(stopped)
    assert FakeCluster(slots=1).rankcheck("run", "--resume", "run").status == 3
    assert set(harness.load("run").cases.status) == {"incomplete"}


def test_a_case_in_company_never_had_its_nodes_to_itself():
    _, attempts, cluster = run(passes, "--exclusive")
    assert (len(cluster.orders), {a.exclusive for a in attempts.values()}) == (1, {False})
