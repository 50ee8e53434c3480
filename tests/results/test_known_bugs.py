"""Known library bugs, from a launch's evidence to the run's exit status, on fake nodes."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

import harness
from harness.diagnosis import known_bugs as table
from harness.diagnosis.judge import judge
from harness.diagnosis.known_bugs import Bug, Sign, explanations
from harness.diagnosis.symptoms import fails_in_a_new_way
from harness.model.evidence import Raised, RankEvidence, Readiness, Unready
from harness.model.records import Attempt, KnownFailure, Policy
from harness.model.specs import Case
from harness.plan.request import Request
from harness.results.policy import known_failure
from harness.results.recording import attempt_of
from harness.selection import compile_selection
from tests.hooks.variants import launch_of
from tests.support.fake_nodes import FakeCluster, passes

REAL = dict(table.known_bugs())
MEAN, SUM, OTHER = "mean: is 2 times too large", "sum: is zero", "max: is zero"
LIVE = Bug("lib#1", "torch", ">=2.13", "Means grow.", "Sum.", "a.py", [Sign("^mean: is 2 times")])
FIXED = replace(LIVE, id="lib#2", releases="==2.13.*", fixed="2.14", signs=[Sign("^sum: is zero")])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each stack's one case fails with these lines, or passes if there are none."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "read_data", lambda name: {"bug": []})
    monkeypatch.setattr("harness.report.files.write_reports", lambda run: [Path("report")])
    table.known_bugs.cache_clear()
    table.known_bugs().update({bug.id: bug for bug in (LIVE, FIXED)})
    Path("mine.py").write_text("from harness import suite\n@suite\ndef case(rank): ...")

    def run(*options, known=(), **stacks):
        def play(order, rank):
            lines = stacks[order.stack.name]
            if not (text := lines.get(rank) if isinstance(lines, dict) else "\n".join(lines)):
                return passes(order, rank)
            error = Raised("WrongResult", text, check=True)
            return passes(order, rank, phase="run", finished=False, exit_code=1, error=error)

        matrix = {"stacks": {name: {} for name in stacks}, "known_failures": list(known)}
        Path("matrix.yaml").write_text(json.dumps(matrix))
        words = "run", "mine.py", "--matrix", "matrix.yaml", "--out", "run", *options
        return FakeCluster(play).rankcheck(*words)

    yield run
    table.known_bugs.cache_clear()


def test_a_bug_that_no_release_fixes_is_named_and_stays_a_failure(run):
    finished = run(only=[MEAN])
    assert finished.status == 0
    assert finished.last_line.startswith("PASSED: 1 failed on gloo; this stack has bug lib#1;")
    assert "; 1 failure that no release fixes yet would count only with" in finished.last_line
    assert "bug lib#1 fails 1 case: Means grow. No release fixes it yet. Sum." in finished.output
    cases = harness.load("run").cases
    assert (list(cases.status), list(cases.bugs)) == (["failed"], [["lib#1"]])


@pytest.mark.parametrize(
    ("options", "stacks", "status", "named"),
    [
        (["--strict"], {"only": [MEAN]}, 1, "this stack has bug lib#1"),
        ([], {"only": [SUM]}, 1, "this stack has bug lib#2"),
        ([], {"only": [MEAN, SUM]}, 1, "this stack has bug lib#1, bug lib#2"),
        ([], {"only": [MEAN, OTHER]}, 1, None),
        ([], {"only": {0: MEAN, 1: OTHER}}, 1, None),
        ([], {"old": [], "new": [MEAN]}, 1, "stack new has bug lib#1"),
        ([], {"old": [MEAN], "new": []}, 0, "stack old has bug lib#1"),
        ([], {"old": [MEAN], "new": [MEAN]}, 0, "stack new has bug lib#1"),
        ([], {"old": [MEAN], "new": [MEAN, OTHER]}, 1, "stack old has bug lib#1"),
    ],
)
def test_the_exit_rule(run, options, stacks, status, named):
    finished = run(*options, **stacks)
    assert finished.status == status
    if "old" in stacks and not stacks["old"]:  # The run's own verdict, beside the comparison's.
        assert "would count only with --strict" not in finished.last_line
    assert named in finished.last_line if named else "has bug" not in finished.last_line


@pytest.mark.parametrize(
    ("lines", "status"), [([SUM], 0), ([SUM, MEAN], 0), ([OTHER], 1), ([SUM, OTHER], 1)]
)
def test_a_known_failure_that_names_a_bug_excuses_only_that_bug(run, lines, status):
    assert run(known=[{"bug": "lib#2", "reason": "pinned"}], only=lines).status == status


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([MEAN], [MEAN, OTHER], "new-failure"),
        ([MEAN], [SUM], "new-failure"),
        ([OTHER], ["min: is zero"], "new-failure"),
        ([MEAN, SUM], [MEAN], "still-failing"),
        ([OTHER], [OTHER], "still-failing"),
    ],
)
def test_failing_in_another_way_than_the_baseline_is_a_new_failure(run, old, new, verdict):
    run(old=old, new=new)
    assert [change.verdict for change in harness.compare("run").changes] == [verdict]


def failed(*symptoms, case="zero[ranks=2,stage=0]", failure="wrong-result"):
    return Attempt(case, "s", "x", 1, 2, 1, "gloo", "failed", {}, failure, symptoms=list(symptoms))


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("step 1: loss has error 0.5 (1 of 2 ranks)", "step 2: loss has error 1e-03", False),
        ("step 1: loss has error 0.5", "step 1: update has error 0.5", True),
        ("mean: with Shard(0), error 1", "mean: with Partial, is missing", False),
        ("mean: with Shard(0), error 1", "mean: rank 0 raised KeyError: 3", True),
        ("raised OSError: no /tmp/a1/x at 0x7f", "raised OSError: no /tmp/b/x at 0x8e", False),
        ("raised AssertionError", "raised AssertionError (in shard)", False),
        ("mean: with Shard: error 1", "mean: with Partial: error 1", False),
        ("raised OSError: no file", "raised OSError: no space", True),
    ],
)
def test_what_counts_as_another_way(old, new, differs):
    assert fails_in_a_new_way([failed(old)], [failed(new)]) is differs


def test_a_run_from_before_symptoms_were_kept_is_compared_by_its_kind_of_failure():
    assert not fails_in_a_new_way([failed()], [failed(MEAN)])
    assert fails_in_a_new_way([failed(failure="hang")], [failed(MEAN)])


def test_an_entry_needs_its_release_its_case_and_its_backend(run):
    def named(sign, versions=None, builtin=True):
        table.known_bugs()["lib#1"] = replace(LIVE, signs=[sign])
        return bool(explanations(failed(MEAN), versions or {"torch": "2.13.0+cpu"}, builtin)[0])

    assert named(Sign("mean", "zero and stage=0", "gloo"))
    assert not named(Sign("mean"), {"torch": "2.12.1"})
    assert not named(Sign("mean"), {"deepspeed": "2.13.0"})
    assert not named(Sign("mean", "zero and stage=1"))
    assert not named(Sign("mean", "zero"), builtin=False)
    assert not named(Sign("mean", backend="nccl"))


@pytest.mark.parametrize(("stage", "shares"), [(0, False), (1, True)])
def test_a_case_that_shows_a_live_bug_gets_ranks_of_its_own(stage, shares):
    case = Case(f"zero[ranks=2,stage={stage},precision=fp16]", "zero", "zero.py", "zero", 2)
    assert Request().reuses(case) is shares
    assert Request(reuse=True).reuses(case)


@pytest.mark.parametrize("bug", REAL.values(), ids=REAL)
def test_an_entry_is_whole_and_has_a_reproducer_that_needs_no_rankcheck(bug):
    source = (Path(__file__).parents[2] / "reproducers" / bug.reproducer).read_text()
    assert not re.search(r"(from|import) harness", source)
    assert bug.fixed is None or bug.fixed not in SpecifierSet(bug.releases)
    for sign in bug.signs:
        compile_selection(sign.cases or "any")
        bare = "raised AssertionError", "raised AssertionError (in step)"
        for unrelated in ("raised KeyError: 'x'", "died of SIGSEGV", "a: is not finite", *bare):
            assert not re.search(sign.line, unrelated)


def judged_launch(*ranks, file="/mine.py", result=None):
    """The attempt of a launch of these ranks on torch 2.13, with its symptoms and bugs."""
    launch = launch_of(list(ranks))
    case = replace(launch.task.case, id="zero_more[stage=0]", file=file)
    ran = replace(launch.result, case=replace(launch.result.case, versions={"torch": "2.13.0"}))
    launch = replace(launch, task=replace(launch.task, case=case), result=result or ran)
    attempt = attempt_of(launch, judge(launch), number=1, folder=None, rerun="")
    return table.with_bugs(attempt, launch)


def raising(kind, message, rank=0, **fields):
    return RankEvidence(rank, exit_code=1, error=Raised(kind, message, **fields))


@pytest.mark.parametrize(
    ("cases", "file", "bugs"),
    [("zero_more", "zero.py", ["lib#1"]), ("zero_more", "/mine.py", []), ("zero", "zero.py", [])],
)
def test_a_sign_names_built_in_cases_by_whole_words(run, cases, file, bugs):
    table.known_bugs()["lib#1"] = replace(LIVE, signs=[Sign("mean", cases)])
    attempt = judged_launch(raising("WrongResult", MEAN, check=True), file=file)
    assert attempt.bugs == bugs
    assert attempt.next[0].startswith("This stack has bug lib#1: Means grow.") == bool(bugs)
    likely = (
        table.is_likely_to_fail(attempt.case),
        bool(explanations(attempt, {"torch": "2.13"})[0]),
    )
    assert likely == (cases == "zero_more",) * 2


def test_a_bug_that_explains_a_part_is_only_advice(run):
    attempt = judged_launch(raising("VariationsRaised", f"{MEAN}\n{OTHER}"))
    assert (attempt.symptoms, attempt.bugs) == ([MEAN, OTHER], [])
    assert attempt.next[0].startswith("Bug lib#1 explains only a part")


def test_an_exception_is_one_symptom_and_a_lost_peer_none(run):
    lost = raising("RuntimeError", "Connection closed by peer [192.0.2.2]:9", rank=1)
    attempt = judged_launch(raising("KeyError", f"x\n{MEAN}"), lost)
    assert attempt.symptoms == ["raised KeyError: x"]


def test_a_failure_with_no_rank_is_its_own_symptom(run):
    attempt = judged_launch(RankEvidence(0), result=Unready([("a", Readiness(missing="torch"))]))
    (symptom,) = attempt.symptoms
    assert symptom.endswith(f"library-mismatch: {attempt.message}")


def test_the_same_bugs_are_the_same_way_of_failing_and_a_known_failure_may_name_them_all():
    old, new = (replace(failed(line), bugs=["lib#1"]) for line in (MEAN, SUM))
    assert not fails_in_a_new_way([old], [new])
    entry = KnownFailure("zero", "pinned", bug="lib#1")
    assert known_failure(Policy(known_failures=[entry]), new) == entry
