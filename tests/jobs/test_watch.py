"""`watch`: two of them stand for two nodes, and share only the directory."""

import signal
import socket
import sys
from pathlib import Path

import pytest

import harness
from tests.support.cli import Started, eventually, leftovers, marked_processes, rankcheck

pytestmark = pytest.mark.slow


def watchers(project, *planted, options=("--stall", 3)):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    words = "watch", "--out", "run", *options, "--", sys.executable, "train.py", *planted
    env = meeting | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    return [Started(*words, cwd=project, env=env | {"RANK": str(rank)}) for rank in range(2)]


def standing(project):
    (attempt,) = harness.load(project / "run").standing
    return attempt


def test_a_stall_is_diagnosed_and_the_job_is_let_be(project):
    both = watchers(project, "hold", "chatty", "polling", "slowly")
    eventually(lambda: all("HANG" in one.output for one in both), 300)
    stall = standing(project)
    assert (stall.failure, stall.culprits, stall.ranks) == ("hang", [1], 2)
    assert "in hold" in (project / "run" / stall.evidence / "rank1.stacks.txt").read_text()
    (project / "go").touch()
    assert [one.wait().status for one in both] == [0, 0]
    end = standing(project)
    assert end.status == "passed"
    assert any("it stalled, and went on: rank 1" in warning for warning in end.warnings)
    assert {len(metric.samples) for metric in end.metrics if metric.name == "loss"} == {30}
    assert "step 30" in both[0].output
    assert (project / "run" / stall.evidence / "rank1.stacks.txt").exists()
    assert [leftovers(one.mark) for one in both] == [[], []]


def test_the_status_is_the_jobs_and_the_directory_takes_a_requeue(project):
    secret = "hf_0123456789abcdef"
    words = "watch", "--out", "run", "--", "sh", "-c", "echo $HF_TOKEN; test -e go || exit 7"
    first = rankcheck(*words, cwd=project, env={"HF_TOKEN": secret})
    assert (first.status, standing(project).status) == (7, "failed")
    assert secret in first.output
    files = [file for file in (project / "run").rglob("*") if file.is_file()]
    assert [file for file in files if secret.encode() in file.read_bytes()] == []
    (project / "go").touch()
    assert rankcheck(*words, cwd=project).status == 0
    assert (standing(project).attempt, standing(project).status) == (2, "passed")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--out", "run", "--", "torchrn"], "Did you mean 'torchrun'?"),
        (["--out", "run", "--", "torchrun"], "torchrun is not on PATH. Activate its environment"),
        (["--out", "run", "--", "train.py"], "Write `-- python train.py`"),
        (["--out", "s3://bucket/run", "--", "true"], "not a URL"),
        (["--out", "train.py/run", "--", "true"], "can't write"),
        (["--out", ".", "--", "true"], "holds a run of another command"),
    ],
)
def test_bad_input_starts_nothing(project, words, said, capsys, monkeypatch):
    from harness.cli.app import exit_status

    if "torchrun" in words:
        monkeypatch.setenv("PATH", str(project))
    (project / "run.json").touch()
    assert exit_status(["watch", *words]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize("planted", ["hold", "early"])
def test_kill_ends_every_node_and_the_hang_stands(project, planted):
    both = watchers(project, planted, options=("--stall", 3, "--kill"))
    assert 0 not in [one.wait().status for one in both]
    assert (standing(project).failure, standing(project).culprits) == ("hang", [1])
    assert [leftovers(one.mark) for one in both] == [[], []]


@pytest.mark.thorough
def test_a_signal_reaches_the_job_after_its_stacks_are_taken(project):
    both = watchers(project, "hold", options=("--stall", 600))
    eventually((project / "holding-1").exists, 300)
    for one in both:
        one.process.send_signal(signal.SIGTERM)
    assert both[1].wait().status == 128 + signal.SIGTERM
    both[0].wait()
    attempt = standing(project)
    assert attempt.status == "incomplete"
    assert "in hold" in attempt.rank_results[1].stack


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("planted", "statuses", "cause"),
    [("nan", [0, 0], "numerical"), ("raise", [1, 1], "user-error")],
)
def test_the_same_judge(project, planted, statuses, cause):
    both = watchers(project, planted, options=("--steps", 5))
    assert [one.wait().status for one in both] == statuses
    assert (standing(project).cause, standing(project).culprits) == (cause, [1])


@pytest.mark.thorough
@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_freezes_is_named_even_if_it_was_the_judge(project, lost):
    both = watchers(project, "slowly")
    eventually(lambda: "step 2 " in both[0].output, 300)
    frozen = marked_processes(both[lost].mark)
    try:
        for process in frozen:
            process.suspend()
        eventually(lambda: "HANG" in both[1 - lost].output, 300)
        assert standing(project).cause == "node-lost"
    finally:
        for process in frozen:
            process.resume()
    assert [one.wait().status for one in both] == [0, 0]
    assert standing(project).status == "passed"


@pytest.mark.thorough
def test_a_launcher_may_restart_its_ranks(project):
    torchrun = Path(sys.executable).with_name("torchrun")
    line = torchrun, "--standalone", "--nproc-per-node", 2, "--max-restarts", 1
    words = "watch", "--out", "run", "--", *line, "train.py", "raise"
    # Or a restarted rank may read its peer's old address: pytorch#167288.
    finished = rankcheck(*words, cwd=project, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    attempt = standing(project)
    assert (finished.status, attempt.status, attempt.labels) == (0, "passed", ["restart 1"])
