"""What a run on fake nodes records and prints beside its verdict."""

import errno
import json
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import harness
from harness.cli.app import exit_status
from harness.cluster.launch import launch
from harness.errors import UsageError
from harness.model.orders import ClusterOptions, Task, Turn
from harness.model.specs import Stack
from harness.plan.planner import planning
from harness.plan.request import Request
from harness.runner import tasks_left
from harness.session import Session
from tests.session.test_whole_runs import RUN, SUITE, matrix, only, statuses, throwing
from tests.support.fake_nodes import FakeCluster, passes, raises


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.report.files.write_reports", lambda run: [Path("a"), Path("b")])
    Path("mine.py").write_text(SUITE)


def test_a_launch_has_its_backend_time_and_rerun_command():
    def slow(order, rank):
        time.sleep(0.02)
        return raises(order, rank)

    before = time.time()
    finished = FakeCluster(only(slow, stack="new")).rankcheck(*RUN, *matrix(), "-k", "n=2")
    failed = harness.load("run").attempts[1]
    assert (failed.backend, 0.02 <= failed.seconds < time.time() - before) == ("gloo", True)
    assert before < failed.started < time.time()
    assert "-k 'case[ranks=2,n=2]'" in failed.rerun and "--stack new" in failed.rerun
    assert "case[ranks=2,n=2] on new" in finished.output and "run/a\n" in finished.output
    assert "finish it" not in finished.output
    assert "] on " not in FakeCluster().rankcheck("run", "mine.py", "--out", "one").output


def test_a_jobs_output_is_shown_and_kept_under_its_own_launch():
    Path("train.py").touch()
    cluster = FakeCluster()
    cluster.printed = ["step 1\n"]
    words = "exec", "--ranks", 1, "--repeat", 2, "--out", "run", *matrix(), "train.py"
    output = cluster.rankcheck(*words).output
    for attempt in harness.load("run").attempts:
        assert f"--- {attempt.case} on {attempt.stack}\nstep 1\n" in output
        kept = "".join(file.read_text() for file in Path("run", attempt.evidence).iterdir())
        assert kept.count("step 1") == 1


@pytest.fixture
def begun(monkeypatch):
    """A session on fake nodes that is ready to run, its request and its plan."""
    cluster, request = FakeCluster(), Request(["mine.py"])
    monkeypatch.setattr("harness.session.connect", cluster.connect)
    with Session("run") as session, planning(request, print) as planner:
        session.connect(ClusterOptions())
        session.begin(request, plan := planner([4]))
        yield session, request, plan


def test_a_turn_may_have_its_own_backend(begun):
    session, _, plan = begun
    (attempt,) = session.run([Task(plan.cases[0], (Turn(Stack(), 1, "nccl"),))])
    assert attempt.backend == session.cluster.orders[0].backend == "nccl"


def test_a_task_of_another_size_may_join_a_run_under_way(begun):
    session, _, plan = begun
    turns = (Turn(Stack()),)
    attempts = session.run([Task(plan.cases[0], turns)])
    next(attempts)
    session._scheduler.add(Task(replace(plan.cases[1], ranks=1), turns))
    assert [attempt.ranks for attempt in attempts] == [1]


def test_a_plan_with_no_case_has_no_task(begun):
    session, request, plan = begun
    assert tasks_left(request, replace(plan, cases=[]), session.directory) == []


def test_a_stop_keeps_its_verdict_though_the_job_cannot_be_ended(monkeypatch):
    def stays(order, rank):
        return passes(order, rank, finished=False, exit_code=None)

    monkeypatch.setattr(Session, "_hear", mock.Mock(side_effect=[KeyboardInterrupt, *[None] * 999]))
    monkeypatch.setattr("tests.support.fake_nodes._Agent.freeze", mock.Mock(side_effect=KeyError))
    Path("train.py").touch()
    cluster = FakeCluster(stays)
    cluster.printed = ["step 1\n"]
    assert "stopped by SIGINT" in cluster.rankcheck("exec", "--out", "run", "train.py").last_line


def test_a_resumed_run_keeps_its_rank_counts_on_a_larger_cluster():
    Path("mine.py").write_text(SUITE.replace("ranks=2", "ranks='all'"))
    FakeCluster(only(throwing(KeyboardInterrupt))).rankcheck(*RUN)
    assert FakeCluster(slots=8).rankcheck("run", "--resume", "run").status == 0
    assert set(harness.load("run").cases.ranks) == {4}


def test_a_value_that_a_function_cannot_take_is_skipped_and_the_rest_run():
    picky = SUITE.replace("def case", "@suite.options(where=lambda n: n < 9)\ndef picky")
    Path("mine.py").write_text(picky + SUITE)
    FakeCluster().rankcheck(*RUN, "-p", "n=9")
    skipped, passed = harness.load("run").attempts
    assert (skipped.status, passed.status) == ("skipped", "passed")
    assert skipped.message == "picky has no case with ranks=2, n=9"


@pytest.mark.parametrize("again", [KeyboardInterrupt, OSError])
def test_a_second_stop_or_a_full_disk_during_the_clean_up_keeps_the_verdict(monkeypatch, again):
    monkeypatch.setattr(Session, "cancel", throwing(again))
    finished = FakeCluster(only(throwing(KeyboardInterrupt))).rankcheck(*RUN)
    assert finished.last_line.startswith("INCOMPLETE: 1 passed")


def test_misuse_under_way_is_the_reason_in_the_verdict():
    assert (
        FakeCluster(only(throwing(lambda: UsageError("no such thing")))).rankcheck(*RUN).status == 2
    )
    assert "no such thing" in json.loads(Path("run/verdict.json").read_text())["summary"]


def test_a_fault_in_the_table_of_bugs_leaves_the_failure_unexcused(monkeypatch):
    monkeypatch.setattr("harness.session.with_bugs", throwing(ZeroDivisionError, times=9))
    assert FakeCluster(only(raises)).rankcheck(*RUN).status == 1


def test_a_node_is_not_given_up_for_the_memory_that_cases_took():
    cluster = FakeCluster()

    def play(order, rank):
        if order.case.params["n"] < 3:
            raise cluster.lose("a", out_of_memory=True)
        return passes(order, rank)

    cluster.play = play
    cluster.rankcheck(*RUN)
    assert statuses() == ["failed", "failed", "passed"]


def test_a_full_disk_names_its_node_and_a_wait_its_length():
    FakeCluster(only(throwing(lambda: OSError(errno.ENOSPC, "full")))).rankcheck(*RUN)
    full = harness.load("run").attempts[1]
    assert (full.culprit_nodes, full.backend) == (["a"], "gloo")
    cluster = FakeCluster()
    cluster.grants = False
    cluster.rankcheck("run", "mine.py", "--wait", 0, "--out", "waited")
    assert harness.load("waited").attempts[0].message.startswith("waited 0 s")


def test_slots_are_used_again_without_a_new_reservation():
    cluster = FakeCluster(slots=2)
    cluster.reserve = mock.Mock(wraps=cluster.reserve)
    assert (cluster.rankcheck(*RUN).status, cluster.reserve.call_count) == (0, 1)


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (UsageError("bad FAKEsecret1"), 2, "rankcheck: bad <redacted>\n"),
        (ModuleNotFoundError(name="ray"), 2, "rankcheck: this command needs ray."),
        (
            KeyError("FAKEsecret1"),
            3,
            "KeyError: '<redacted>'\nrankcheck: the harness itself failed",
        ),
        (KeyboardInterrupt(), 3, "rankcheck: stopped, so there is no verdict.\n"),
    ],
)
def test_the_commands_own_trouble_goes_to_stderr_with_no_secret(
    monkeypatch, capsys, error, status, said
):
    monkeypatch.setattr("harness.runner.execute", mock.Mock(side_effect=error))
    Path("train.py").touch()
    assert exit_status(["exec", "train.py", "--api-key", "FAKEsecret1"]) == status
    printed = capsys.readouterr()
    assert (printed.out, said in printed.err) == ("", True), printed.err


def test_the_command_knows_its_name_and_version(capsys):
    assert exit_status(["--version"]) == exit_status(["--help"]) == 0
    version, usage = capsys.readouterr().out.splitlines()[:2]
    assert (version, usage.split()[1]) == (f"rankcheck {harness.__version__}", "rankcheck")


def test_a_launch_line_may_start_more_ranks_than_it_has_slots_and_leave_one_unkillable(monkeypatch):
    def launched(*arguments):
        ran, seconds = launch(*arguments)
        (node,) = ran.nodes
        extra = passes(mock.Mock(case=mock.Mock(ranks=3)), 2, unkillable=True)
        return replace(ran, nodes=[replace(node, ranks=[*node.ranks, extra])]), seconds

    monkeypatch.setattr("harness.cluster.scheduler.launch", launched)
    cluster = FakeCluster(slots=2, resource="GPU")
    cluster.rankcheck(*RUN)
    assert [order.gpus for order in cluster.orders] == [["0", "1"]] * 3
