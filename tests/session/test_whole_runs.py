"""Whole runs, from the command line to the exit status, on fake nodes."""

import errno
import json
import shlex
import shutil
import threading
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest

import harness
from harness.model.causes import Cause
from harness.model.evidence import LauncherEvidence, Operation, Readiness
from harness.model.records import Metric
from harness.report.progress import Display
from tests.support.fake_nodes import FakeCluster, passes, raises

SUITE = """
from harness import suite

@suite(ranks=2, n=[1, 2, 3])
def case(rank, n): ...
"""
ALL = [f"case[ranks=2,n={n}]" for n in (1, 2, 3)]
RUN = "run", "mine.py", "--out", "run", "--exclusive"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SUITE)


def matrix(**content):
    Path("matrix.yaml").write_text(json.dumps({"stacks": {"old": {}, "new": {}}} | content))
    return "--matrix", "matrix.yaml"


def only(report, n=2, rank=1, stack=None):
    """A play in which one rank of one case gives `report(order, rank)`."""

    def play(order, own):
        chosen = (order.case.params["n"], own) == (n, rank) and stack in (None, order.stack.name)
        return (report if chosen else passes)(order, own)

    return play


def throwing(error, times=1):
    left = [times]

    def report(order, rank):
        if left[0]:
            left[0] -= 1
            raise error()
        return passes(order, rank)

    return report


def statuses(run="run"):
    return list(harness.load(run).cases.status)


def reports_text():
    return [Path("run", name).read_text() for name in ("report.md", "report.html", "junit.xml")]


def test_a_run_that_passes():
    finished = FakeCluster().rankcheck(*RUN)
    assert (finished.status, finished.last_line) == (0, "PASSED: 3 passed on gloo.")
    run = harness.load("run")
    assert list(run.cases.case) == ALL
    assert run.verdict["status"] == "passed"
    assert run.cases.exclusive.all() and run.cases.comparable.all()
    assert all(Path(log).is_file() for log in run.ranks.log)
    with pytest.raises(FrozenInstanceError):
        run.attempts[0].status = "failed"


def test_a_failure_names_its_rank_and_node_and_the_rest_still_run():
    finished = FakeCluster(only(raises), hosts="ab", slots=1).rankcheck(*RUN)
    assert (finished.status, finished.last_line) == (1, "FAILED: 2 passed, 1 failed on gloo.")
    failed = harness.load("run").attempts[1]
    assert (failed.failure, failed.cause, failed.phase) == ("exception", "user-error", "run")
    assert (failed.culprits, failed.culprit_nodes, failed.nodes) == ([1], ["b"], 2)
    assert failed.error == "KeyError: no such sample"
    assert f"rerun:    {failed.rerun}" in finished.output


def test_a_rank_that_stays_is_a_hang_at_the_stall_even_beside_a_skip():
    def play(order, rank):
        if rank == 0:
            return passes(order, rank, finished=False, skipped="no fp8")
        return passes(order, rank, finished=False, exit_code=None, phase="run")

    assert FakeCluster(play).rankcheck(*RUN, "-k", "n=1", "--stall", 1).status == 1
    (attempt,) = harness.load("run").attempts
    assert (attempt.failure, attempt.culprits) == ("hang", [1])


def test_ranks_that_called_different_things_fail_although_they_exit_0():
    def other_op(order, rank):
        call = Operation("calls", "0", 1, "all_reduce", True, 4, "float32", "MAX")
        return passes(order, rank, operations=[call])

    assert FakeCluster(only(other_op)).rankcheck(*RUN).status == 1
    assert harness.load("run").attempts[1].cause == "collective-mismatch"


def test_ranks_that_loaded_different_versions_fail():
    def older(order, rank):
        report = passes(order, rank)
        return replace(report, loaded=report.loaded | {"versions": {"torch": "2.7.1"}})

    assert FakeCluster(only(older)).rankcheck(*RUN).status == 1
    assert harness.load("run").attempts[1].cause == "library-mismatch"


def test_a_process_that_wont_die_fails_its_case_and_retires_its_gpu():
    def stuck(order, rank):
        return passes(order, rank, unkillable=True)

    cluster = FakeCluster(only(stuck, n=1), slots=3, resource="GPU")
    assert cluster.rankcheck(*RUN).status == 1
    assert statuses() == ["failed", "passed", "passed"]
    assert [order.gpus for order in cluster.orders] == [["0", "1"], ["0", "2"], ["0", "2"]]


@pytest.mark.parametrize(
    ("readiness", "hosts", "status", "cause"),
    [
        (Readiness(missing="deepspeed"), "ab", "skipped", None),
        (Readiness(missing="deepspeed"), "b", "failed", "library-mismatch"),
        (Readiness(missing="torch"), "ab", "failed", "library-mismatch"),
        (Readiness(unbuilt=(Cause.BUILD_FAILURE, "no wheel")), "b", "failed", "build-failure"),
        (
            Readiness(broken=LauncherEvidence("x", "b", "import", -11, "")),
            "b",
            "failed",
            "segfault",
        ),
    ],
)
def test_a_stack_that_is_not_ready(readiness, hosts, status, cause):
    cluster = FakeCluster(hosts="ab", slots=1)
    cluster.readiness = lambda host, stack, case: readiness if host in hosts else Readiness()
    assert cluster.rankcheck(*RUN, "-k", "n=1").status == (1 if cause else 3)
    (attempt,) = harness.load("run").attempts
    assert (attempt.status, attempt.cause) == (status, cause)
    assert attempt.culprit_nodes == (list(hosts) if cause else [])


def test_a_node_lost_under_a_case_that_then_passes_is_in_every_report():
    cluster = FakeCluster()
    cluster.play = only(throwing(lambda: cluster.lose("a")))
    finished = cluster.rankcheck(*RUN)
    assert finished.status == 0
    assert finished.last_line == "PASSED: 3 passed on gloo; a node was lost under 1 launch."
    cases = harness.load("run").cases
    assert list(cases.status) == ["passed", "incomplete", "passed", "passed"]
    assert list(cases.attempt) == [1, 1, 2, 1]
    assert list(cases.retried) == [False, True, False, False]
    assert all("a was lost" in text for text in reports_text())


def test_a_node_that_keeps_dying_is_given_up_and_the_run_resumes_elsewhere():
    cluster = FakeCluster()
    cluster.play = only(throwing(lambda: cluster.lose("a"), times=99))
    assert cluster.rankcheck(*RUN).status == 3
    assert cluster.launches == {ALL[0]: 1, ALL[1]: 2}
    assert [a.cause for a in harness.load("run").standing] == [None, "node-lost", "node-lost"]

    healthy = FakeCluster(hosts="b")
    assert healthy.rankcheck("run", "--resume", "run").status == 0
    assert healthy.launches == {ALL[1]: 1, ALL[2]: 1}
    assert [attempt.status for attempt in harness.load("run").standing] == ["passed"] * 3


def test_a_silent_node_gets_no_second_chance_but_another_takes_its_case():
    cluster = FakeCluster(hosts="ab", slots=2)
    cluster.play = only(throwing(lambda: cluster.lose("a", silent=True)), n=1)
    assert cluster.rankcheck(*RUN, "-k", "n=1").status == 0
    assert set(harness.load("run").ranks.host) == {"b"}


def test_a_resumed_run_cannot_pass_by_having_too_few_nodes():
    assert FakeCluster(only(throwing(KeyboardInterrupt))).rankcheck(*RUN).status == 3
    assert FakeCluster(slots=1).rankcheck("run", "--resume", "run").status == 3
    assert statuses() == ["passed", "incomplete", "incomplete"]


def test_a_case_that_takes_the_nodes_memory_costs_only_itself():
    cluster = FakeCluster()
    cluster.play = only(throwing(lambda: cluster.lose("a", out_of_memory=True), times=99))
    assert cluster.rankcheck(*RUN).status == 1
    assert statuses() == ["passed", "failed", "passed"]
    assert harness.load("run").attempts[1].cause == "host-oom"


def test_a_full_disk_on_a_node_is_named_and_is_no_pass():
    full = only(throwing(lambda: OSError(errno.ENOSPC, "No space left on device")))
    assert FakeCluster(full).rankcheck(*RUN).status == 3
    assert statuses() == ["passed", "incomplete", "passed"]
    assert harness.load("run").attempts[1].cause == "disk-full"


def test_slots_that_never_come_leave_the_run_incomplete():
    cluster = FakeCluster()
    cluster.grants = False
    assert cluster.rankcheck(*RUN, "--wait", 0).status == 3
    assert statuses() == ["incomplete"] * 3


def test_a_stop_keeps_what_ended_and_its_command_finishes_the_run():
    finished = FakeCluster(only(throwing(KeyboardInterrupt))).rankcheck(*RUN)
    assert finished.status == 3
    assert "stopped by SIGINT" in finished.last_line
    assert statuses() == ["passed", "incomplete", "incomplete"]
    assert "run --resume run" in finished.output
    assert FakeCluster(only(raises, n=3)).rankcheck("run", "--resume", "run").status == 1
    assert statuses() == ["passed", "passed", "failed"]


def test_a_stop_keeps_a_jobs_output_and_evidence_and_starts_no_other_turn(monkeypatch):
    def stays(order, rank):
        return passes(order, rank, finished=False, exit_code=None, phase="run")

    stops, real = [KeyboardInterrupt("SIGTERM")], Display.relay

    def relay(display, *words):
        if stops:
            raise stops.pop()
        return real(display, *words)

    monkeypatch.setattr(Display, "relay", relay)
    Path("train.py").touch()
    cluster = FakeCluster(stays)
    cluster.printed, cluster.printed_last = ["step 1\n"], ["last words\n"]
    finished = cluster.rankcheck("exec", "--ranks", 2, "--out", "run", *matrix(), "train.py")
    assert (finished.status, "stopped by SIGTERM" in finished.last_line) == (3, True)
    stopped, unstarted = harness.load("run").attempts
    assert (stopped.status, len(stopped.rank_results), unstarted.started) == ("incomplete", 2, None)
    assert "--stack old train.py" in stopped.rerun and "[1/2] " in finished.output
    assert "last words" in "".join(f.read_text() for f in Path("run", stopped.evidence).iterdir())


def test_a_stop_leaves_its_verdict_before_the_clean_up(monkeypatch):
    monkeypatch.setattr("harness.runner.conclude", lambda *_: 3)
    FakeCluster(only(throwing(KeyboardInterrupt))).rankcheck(*RUN)
    verdict = json.loads(Path("run/verdict.json").read_text())
    assert (verdict["status"], verdict["counts"]["incomplete"]) == ("incomplete", 2)
    assert "stopped by SIGINT" in verdict["summary"]


def test_a_run_directory_that_fills_up_is_no_pass(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("harness.results.store.RunWriter.add_evidence", full)
    monkeypatch.setattr("harness.report.files.write_reports", full)
    finished = FakeCluster().rankcheck(*RUN)
    assert finished.status == 3
    assert "run: No space left on device" in finished.last_line
    assert "no report: " in finished.output


def test_a_lost_node_costs_only_the_turn_that_it_was_lost_under():
    cluster = FakeCluster()
    cluster.play = only(throwing(lambda: cluster.lose("a")), n=1, stack="new")
    assert cluster.rankcheck(*RUN, *matrix(), "-k", "n=1", "--repeat", 2).status == 0
    launches = [(a.stack, a.repeat, a.status) for a in harness.load("run").attempts]
    assert launches == [
        ("old", 1, "passed"),
        ("new", 1, "incomplete"),
        ("new", 1, "passed"),
        ("new", 2, "passed"),
        ("old", 2, "passed"),
    ]


def test_a_case_is_given_up_after_two_more_tries_and_its_other_turns_still_run():
    cluster = FakeCluster(hosts="abcde", slots=2)

    def dies():
        return cluster.lose(cluster.orders[-1].master_address, for_good=True)

    cluster.play = only(throwing(dies, times=99), n=1, stack="old")
    assert cluster.rankcheck(*RUN, *matrix(), "-k", "n=1").status == 3
    launches = [(a.stack, a.retried, a.status) for a in harness.load("run").attempts]
    lost = [("old", retried, "incomplete") for retried in (True, True, False)]
    assert launches == [*lost, ("new", False, "passed")]


def test_the_last_node_that_is_lost_is_named_for_the_cases_left():
    cluster = FakeCluster()
    cluster.play = only(throwing(lambda: cluster.lose("a", for_good=True)))
    assert cluster.rankcheck(*RUN).status == 3
    left = harness.load("run").standing[-1]
    assert (left.status, left.cause, left.culprit_nodes) == ("incomplete", "node-lost", ["a"])
    assert "it died" in left.message and "2 " in left.message


def test_cases_side_by_side_are_not_exclusive_and_run_out_of_memory_one_at_a_time():
    together, cluster = threading.Barrier(2, timeout=5), FakeCluster()

    def play(order, rank):
        if cluster.launches[order.case.id] == 1:
            together.wait()
            raise cluster.lose("a", out_of_memory=True)
        return passes(order, rank)

    cluster.play = play
    assert cluster.rankcheck(*RUN[:-1], "-k", "not n=3").status == 0
    launches = [(a.retried, a.exclusive) for a in harness.load("run").attempts]
    assert launches == [(True, False)] * 2 + [(False, True)] * 2


def test_a_case_that_is_too_large_or_excluded_is_skipped_with_its_reason():
    Path("mine.py").write_text(SUITE.replace("ranks=2", "ranks=[2, 8]"))
    assert FakeCluster().rankcheck(*RUN, "-k", "n=1").status == 0
    large = next(a for a in harness.load("run").attempts if a.ranks == 8)
    assert (large.status, large.backend, large.unplaced) == ("skipped", "gloo", True)
    assert "8" in large.message and "CPU slots" in large.message


def test_a_harness_error_on_a_node_is_named_and_is_no_pass():
    assert (
        FakeCluster(only(throwing(lambda: OSError(errno.EIO, "bad disk")))).rankcheck(*RUN).status
    )
    attempt = harness.load("run").attempts[1]
    assert (attempt.status, attempt.cause != "disk-full") == ("incomplete", True)
    assert "bad disk" in attempt.message and 0 <= attempt.seconds < 60


@pytest.mark.parametrize("change", ["suite", "library", "backend"])
def test_a_run_is_not_resumed_after_a_change(change):
    FakeCluster(only(throwing(KeyboardInterrupt))).rankcheck(*RUN)
    cluster = FakeCluster()
    if change == "suite":
        Path("mine.py").write_text(f"{SUITE}\n# edited")
    elif change == "backend":
        cluster.backend = "nccl"
    else:
        upgraded = {"versions": {"torch": "2.14.1"}}
        cluster.play = lambda *where: replace(r := passes(*where), loaded=r.loaded | upgraded)
    finished = cluster.rankcheck("run", "--resume", "run")
    assert (finished.status, "can't resume" in finished.output) == (2, True)
    assert statuses() == ["passed", "incomplete", "incomplete"]


@pytest.mark.parametrize(("play", "status"), [(passes, 3), (only(raises), 1)])
def test_an_exception_in_diagnosis_costs_an_explanation_and_not_the_run(monkeypatch, play, status):
    def broken(case):
        assert len(list(Path("run").rglob("evidence.json"))) == len(statuses_so_far()) + 1
        raise ZeroDivisionError

    def statuses_so_far():
        return Path("run/cases.jsonl").read_text().splitlines()

    monkeypatch.setattr("harness.diagnosis.judge.diagnose", broken)
    assert FakeCluster(play).rankcheck(*RUN).status == status
    attempts = harness.load("run").attempts
    assert [("ZeroDivisionError" in a.message, a.status != "passed") for a in attempts] == [
        (True, True)
    ] * 3


def test_stacks_take_turns_and_a_regression_fails_the_run():
    def play(order, rank):
        seconds = (2 if order.stack.name == "new" else 1) + order.key.count("a") / 1000
        return replace(passes(order, rank), metrics=[Metric(rank, "step", "s", seconds)])

    cluster = FakeCluster(play)
    finished = cluster.rankcheck(*RUN, *matrix(), "-k", "n=1", "--repeat", 8)
    assert finished.status == 1
    assert finished.last_line == "FAILED: 16 passed on gloo; 1 regression."
    assert [order.stack.name for order in cluster.orders[:4]] == ["old", "new", "new", "old"]


def test_profiled_timings_are_not_comparable():
    assert FakeCluster().rankcheck(*RUN, "--trace").status == 0
    assert not harness.load("run").cases.comparable.any()


def test_ranks_that_share_a_gpu_are_labelled_and_not_comparable():
    cluster = FakeCluster(slots=1, resource="GPU")
    cluster.alive["a"] = replace(cluster.alive["a"], limit=8)
    assert cluster.rankcheck(*RUN, "-k", "n=1").status == 0
    (attempt,) = harness.load("run").attempts
    assert (attempt.labels, attempt.comparable) == (["shared GPU"], False)


@pytest.mark.parametrize(("case", "status"), [("n=2", 0), ("n=3", 1)])
def test_a_known_failure_excuses_only_its_own_case(case, status):
    known = matrix(stacks={"old": {}}, known_failures=[{"case": case, "reason": "a bug"}])
    assert FakeCluster(only(raises)).rankcheck(*RUN, *known).status == status


def test_a_named_suite_with_no_case_is_no_pass():
    Path("empty.py").write_text(
        "from harness import suite\n@suite()\n@suite.options(where=False)\ndef never(rank): ..."
    )
    finished = FakeCluster().rankcheck(*RUN, "empty.py")
    assert (finished.status, "empty has no case" in finished.last_line) == (3, True)


def test_a_directory_that_was_cut_off_does_not_read_as_passed():
    FakeCluster().rankcheck(*RUN)
    journal = Path("run/cases.jsonl")
    journal.write_bytes(journal.read_bytes()[:-100])
    assert harness.load("run").verdict["status"] == "incomplete"
    FakeCluster().rankcheck("report", "run")
    assert "PASSED" not in Path("run/report.md").read_text()
    Path("run/verdict.json").write_text("")
    finished = FakeCluster().rankcheck("report", "run")
    assert (finished.status, "verdict.json is damaged" in finished.output) == (2, True)


@pytest.mark.parametrize("command", [("run", "mine.py"), ("doctor",)])
def test_an_upload_that_fails_is_no_pass(tmp_path, command):
    def play(order, rank):
        if not (tmp_path / "bucket/evidence").exists():
            (tmp_path / "bucket/evidence").write_text("in the way")
        return passes(order, rank)

    finished = FakeCluster(play).rankcheck(*command, "--out", (tmp_path / "bucket").as_uri())
    assert finished.status == 3
    assert finished.last_line.startswith("INCOMPLETE") and "is not whole" in finished.last_line


def test_doctor_names_the_broken_node():
    cluster = FakeCluster(hosts="abc")
    cluster.play = lambda order, rank: (raises if "on=b]" in order.case.id else passes)(order, rank)
    assert cluster.rankcheck("doctor", "--out", "run").status == 1
    assert json.loads(Path("run/doctor.json").read_text())["suspect_nodes"] == ["b"]


def test_triage_finds_the_stack_that_passes():
    cluster = FakeCluster(lambda order, rank: (raises if order.stack.env else passes)(order, rank))
    stacks = matrix(stacks={"old": {}, "new": {"env": {"BAD": "1"}}})
    assert cluster.rankcheck(*RUN, *stacks, "-k", "n=1").status == 1
    finished = cluster.rankcheck("triage", "run", "n=1", "--out", "triage")
    assert finished.status == 0, finished.output
    assert "passes with BAD unset" in harness.load("triage").verdict["summary"]


def leaks(secret="FAKEsecret"):
    paths = list(Path("run").rglob("*"))
    return [p for p in paths if secret in str(p) or (p.is_file() and secret in p.read_text())]


def test_secrets_in_a_scripts_arguments_stay_out_and_are_asked_for_again():
    arguments = (
        "--wandb-key",
        "FAKEsecret1",
        "db.api_key=FAKEsecret2",
        "--password",
        "FAKEsecret 3'",
    )
    arguments += "--max-tokens", "4096"
    Path("train.py").touch()

    def prints_them(order, rank):
        if order.case.ranks == 2 and not cluster.launches[order.case.id] > 1:
            raise KeyboardInterrupt
        values = [word.rpartition("=")[2] for word in order.case.arguments]
        report = raises(order, rank, repr(values))
        return replace(report, files={"log": f"{values} {json.dumps(values)}"})

    cluster = FakeCluster(prints_them)
    first = cluster.rankcheck("exec", "--ranks", "1,2", *RUN[2:], "train.py", *arguments)
    assert (first.status, leaks()) == (3, [])
    assert "FAKEsecret" not in first.output
    assert "4096" in harness.load("run").attempts[0].message
    refused = cluster.rankcheck("run", "--resume", "run")
    assert refused.status == 2
    again = shlex.join(["exec", "--resume", "run", "train.py", "--wandb-key", "<redacted>"])
    assert again in refused.output and again in first.output
    assert cluster.rankcheck("exec", "--resume", "run", "train.py", *arguments).status == 1
    assert (statuses(), leaks()) == (["failed", "failed"], [])
    assert cluster.orders[-1].case.arguments == list(arguments)


def test_cases_that_differ_only_in_a_secret_stay_apart_and_resume():
    Path("mine.py").write_text(SUITE.replace("n=[1, 2, 3]", "n=['none']"))
    urls = [f"https://me:FAKEsecret{n}@127.0.0.1/data" for n in (1, 2)]
    option = "-p", f"n={','.join(urls)}"
    assert FakeCluster(only(throwing(KeyboardInterrupt), n=urls[1])).rankcheck(*RUN, *option).status
    assert (statuses(), leaks()) == (["passed", "incomplete"], [])
    assert FakeCluster().rankcheck("run", "--resume", "run").status == 2
    cluster = FakeCluster()
    assert cluster.rankcheck("run", "--resume", "run", *option).status == 0
    assert [order.case.params["n"] for order in cluster.orders] == urls[1:]
    assert (statuses(), leaks()) == (["passed", "passed"], [])


def test_a_run_and_a_matrix_file_of_the_first_release_resume():
    shutil.copytree(Path(__file__).parent / "first_release", ".", dirs_exist_ok=True)
    before = harness.load("run")
    assert list(before.cases.status) == ["passed", "failed", "passed"] + ["incomplete"] * 3
    assert before.verdict["status"] == "incomplete"
    versions = {"versions": before.stacks_on_nodes[0].versions}
    cluster = FakeCluster(lambda *at: replace(r := passes(*at), loaded=r.loaded | versions))
    finished = cluster.rankcheck("run", "--resume", "run")
    assert finished.status == 0, finished.output
    assert harness.load("run").verdict["counts"]["known failure"] == 1
    assert cluster.launches.total() == 3


@pytest.mark.parametrize(
    ("error", "status"), [(ModuleNotFoundError(name="ray"), 2), (ZeroDivisionError(), 3)]
)
def test_the_harness_own_failure_is_never_a_verdict(monkeypatch, error, status):
    monkeypatch.setattr("harness.runner.execute", lambda *_: throwing(lambda: error)(None, 0))
    finished = FakeCluster().rankcheck(*RUN, may_break=True)
    assert finished.status == status
    assert ("needs ray" if status == 2 else "there is no verdict") in finished.last_line
