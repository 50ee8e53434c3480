"""Real faults in real four-rank jobs, as suites and through `exec`."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

import harness
from tests.faults.expected import (
    ALL_FAULTS,
    BEFORE_THE_BODY,
    HEALTHY,
    IN_SUITES_ONLY,
    IN_THE_BODY,
    PROJECT,
    moved,
    verdict,
)
from tests.support.cli import leftovers, rankcheck

pytestmark = pytest.mark.slow

# Evidence must not depend on root's right to inspect any process.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return shutil.copytree(PROJECT, tmp_path_factory.mktemp("p") / "a b")


def launch(project, name, *arguments, faults=None):
    """With `faults`, each is a stack that sets FAULT, so that one run takes them all."""
    options = ["--out", name, "--stall", 3]
    if faults:
        stacks = {fault: {"env": {"FAULT": fault}} for fault in faults}
        (project / f"{name}.yaml").write_text(json.dumps({"stacks": stacks}))
        options += ["--matrix", f"{name}.yaml"]
    finished = rankcheck(
        arguments[0], *options, *arguments[1:], cwd=project, timeout=1500, prefix=UNPRIVILEGED
    )
    assert finished.status == 1, finished.output
    assert leftovers(finished.mark) == []
    run = harness.load(project / name)
    by_fault = {a.params.get("fault", a.stack if faults else a.case): a for a in run.attempts}
    return run, by_fault


@pytest.fixture(scope="module")
def as_suites(project):
    faults = ",".join([*IN_THE_BODY, *IN_SUITES_ONLY, *HEALTHY])
    return launch(project, "suites", "run", "as_suite.py", "-p", f"fault={faults}")


@pytest.fixture(scope="module")
def as_scripts(project):
    faults = [*BEFORE_THE_BODY, *IN_THE_BODY, *HEALTHY]
    return launch(project, "scripts", "exec", "--ranks", 4, "train.py", faults=faults)


@pytest.fixture(params=["as_suites", pytest.param("as_scripts", marks=pytest.mark.thorough)])
def attempts(request):
    return request.getfixturevalue(request.param)[1]


@pytest.mark.parametrize("fault", IN_THE_BODY)
def test_exactly_the_guilty_ranks_are_named(attempts, fault):
    assert verdict(attempts[fault]) == IN_THE_BODY[fault], attempts[fault].message


@pytest.mark.parametrize("fault", IN_SUITES_ONLY)
def test_more_faults_in_suites(as_suites, fault):
    attempt = as_suites[1][fault]
    assert verdict(attempt) == IN_SUITES_ONLY[fault], attempt.message


@pytest.mark.parametrize("fault", HEALTHY)
def test_healthy_ranks_pass_after_the_failures(attempts, fault):
    assert attempts[fault].status == "passed", attempts[fault].message


def test_crashes_before_the_body_of_a_suite(project):
    _, attempts = launch(project, "early", "run", "before_the_body.py", faults=BEFORE_THE_BODY)
    assert {fault: verdict(attempts[fault]) for fault in BEFORE_THE_BODY} == BEFORE_THE_BODY


@pytest.mark.thorough
def test_crashes_before_the_body_of_a_script(as_scripts):
    assert {fault: verdict(as_scripts[1][fault]) for fault in BEFORE_THE_BODY} == BEFORE_THE_BODY


@pytest.mark.thorough
def test_the_same_faults_at_rank_0_and_after_coalesced_calls(project):
    expected = dict(moved(*pair) for pair in ALL_FAULTS.items())
    _, attempts = launch(
        project, "moved", "run", "as_suite.py", "-p", f"fault={','.join(expected)}"
    )
    assert {fault: verdict(attempts[fault]) for fault in expected} == expected


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("stuck_loader", "in stuck_loader"),
        ("stopped", "in stopped"),
        ("stopped", "rank 1 is stopped"),
        ("holds_gil", "in holds_gil"),
        ("holds_gil", "rank 3 is holding the GIL"),
        ("segfault_in_run", "in segfault"),
        ("hidden_exception", "ValueError: a label is out of range"),
        ("other_size", "all_reduce(4096 x float32, SUM)"),
    ],
)
def test_the_verdict_says_where_and_what(attempts, fault, expected):
    assert expected in "\n".join([attempts[fault].message, *attempts[fault].details])


def test_every_rank_has_a_log(as_suites):
    run, attempts = as_suites
    assert all(Path(log).is_file() for log in run.ranks.log)
    crashed = attempts["segfault_in_run"].rank_results[2]
    assert crashed.exit_code == -11
    assert "Segmentation fault" in (run.path / crashed.log).read_text()


def test_a_flood_keeps_its_head_and_its_tail(as_suites):
    run, attempts = as_suites
    log = (run.path / attempts["noisy_but_healthy"].rank_results[0].log).read_text()
    assert "CUDA out of memory" in log[:2000]
    assert "the last line" in log[-2000:]
    assert "bytes left out]" in log
    assert log.count("flood") < 300_000


def test_the_rerun_command_repeats_just_that_failure(project, as_suites):
    program, *arguments = shlex.split(as_suites[1]["exception"].rerun)
    finished = rankcheck(*arguments, "--out", "again", cwd=project, program=[program])
    assert finished.status == 1, finished.output
    (again,) = harness.load(project / "again").attempts
    assert (again.case, again.culprits) == ("run[ranks=4,fault=exception]", [0])


def test_the_launchers_sigterm_is_not_taken_for_the_fault(project):
    faults = ["segfault_in_run", "two_stuck"]
    options = "--ranks", 4, "--launcher", "torchrun", "train.py"
    _, attempts = launch(project, "launched", "exec", *options, faults=faults)
    assert [verdict(attempts[fault]) for fault in faults] == [
        IN_THE_BODY[fault] for fault in faults
    ]


def in_company(project, name, faults):
    """Each fault's attempt, once the healthy cases on either side of it are seen to have passed."""
    run, _ = launch(project, name, "run", "in_company.py", "-p", f"fault={','.join(faults)}")
    assert len(run.attempts) == 3 * len(faults)
    for attempt in (attempt for attempt in run.attempts if attempt.params["step"] != "fault"):
        step, log = attempt.params["step"], run.path / attempt.rank_results[3].log
        assert attempt.status == "passed", (attempt.case, attempt.message)
        assert {metric.name for metric in attempt.metrics} == {"init", "first_collective", step}
        assert [line for line in log.read_text().splitlines() if "this is" in line] == [
            f"this is {step}"
        ]
    return {a.params["fault"]: a for a in run.attempts if a.params["step"] == "fault"}


def test_ranks_that_run_several_cases(project):
    attempts = in_company(project, "company", ["segfault_at_exit", "needs_company", "skips"])
    assert verdict(attempts["segfault_at_exit"]) == IN_THE_BODY["segfault_at_exit"]
    leaked, skipped = attempts["needs_company"], attempts["skips"]
    assert (leaked.status, leaked.culprits, leaked.labels) == ("failed", [2], ["only in company"])
    assert (skipped.status, skipped.message, skipped.start) == ("skipped", "not here", "reuse")


@pytest.mark.thorough
def test_every_fault_gets_the_same_verdict_in_company(project):
    attempts = in_company(project, "all-in-company", ALL_FAULTS)
    assert {fault: verdict(attempt) for fault, attempt in attempts.items()} == ALL_FAULTS
