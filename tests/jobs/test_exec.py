"""`exec` on real launch lines."""

import signal
import sys

import pytest

import harness
from tests.support.cli import Started, eventually, leftovers, rankcheck

pytestmark = pytest.mark.slow
BYSTANDER = "import time, torch; time.sleep(999)"
TORCHRUN = "torchrun", "--nproc-per-node", 2


def executed(project, *words):
    finished = rankcheck("exec", "--out", "run", *words, cwd=project)
    assert leftovers(finished.mark) == []
    return finished, harness.load(project / "run")


def test_a_shell_script_is_live_and_a_cancel_keeps_logs_and_stacks(project):
    (project / "run.sh").write_text("echo preparing\ntorchrun --nproc-per-node 2 -m train hold\n")
    words = "exec", "--out", "run", "--env", "NOTE=noted", "--stall", 600, "--", "sh", "run.sh"
    started = Started(*words, cwd=project)
    eventually(lambda: "step 2 rate 0.2 noted" in started.output, 300)
    eventually((project / "holding-1").exists)
    (folder,) = (project / "run").glob("evidence/*/*/1")
    assert "preparing\n" in (folder / "output.log").read_text()
    started.process.send_signal(signal.SIGINT)
    finished = started.wait()
    (attempt,) = harness.load(project / "run").attempts
    assert (finished.status, attempt.status, attempt.ranks) == (3, "incomplete", 2)
    assert "in hold" in (folder / "rank1.stacks.txt").read_text()
    assert "step 2" in (folder / "rank0.log").read_text()
    assert "in hold" in finished.output
    assert leftovers(finished.mark) == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    "line",
    [
        ("--", *TORCHRUN, "-m", "train"),
        ("--", "python", "train.py", "spawn"),
        (
            "--",
            "sh",
            "-c",
            f"python -c '{BYSTANDER}' & python train.py spawn; python -c 'import torch'",
        ),
        ("--nproc_per_node=2", "--standalone", "-m", "train"),
        ("--nproc_per_node=2", "--tee", 3, "train.py"),
        ("--", *TORCHRUN, "--no-python", "sh", "-c", "python -c 'import apex'; python train.py"),
        ("--", "deepspeed", "--num_gpus", 2, "--master_port", "$MASTER_PORT", "train.py"),
    ],
)
def test_ranks_are_found_and_hooked(project, line):
    finished, run = executed(project, "--steps", 5, "--metric", r"rate=rate (\S+)", *line)
    (attempt,) = run.attempts
    assert (finished.status, attempt.ranks, attempt.warnings) == (0, 2, []), finished.output
    curves = {metric.name: metric.samples for metric in attempt.metrics if metric.rank == 0}
    assert len(curves["loss"]) == 5
    assert curves["rate"] == [0.1, 0.2, 0.3, 0.4, 0.5]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("planted", "cause", "said"),
    [
        ("raise", "user-error", "no such sample"),
        ("nan", "numerical", "at step 3"),
        ("hold chatty polling", "rank-stuck", "never entered"),
        ("lock", "rank-stuck", "which is stale"),
        ("skip barrier", "collective-mismatch", "rank 1"),
    ],
)
def test_the_culprit_under_a_launch_line(project, planted, cause, said):
    line = "torchrun", "--nproc-per-node", 3, "train.py", *planted.split()
    finished, run = executed(project, "--stall", 4, "--timeout", 300, "--", *line)
    (attempt,) = run.attempts
    assert (finished.status, attempt.cause, attempt.culprits) == (1, cause, [1]), finished.output
    assert said in attempt.message
    assert attempt.seconds < 300


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        (["--", "python", "-c", "print(6 * 7)"], 0, "never made a process group"),
        (["--ranks", 2, "plain.py"], 0, "never made a process group"),
        (["--", "sh", "-c", "exit 7"], 1, "exited with status 7"),
        (["--", "torchrn", "train.py"], 1, "can't run torchrn"),
    ],
)
def test_a_job_with_no_group(project, line, status, said):
    (project / "plain.py").write_text("print('plain')")
    finished, run = executed(project, *line)
    assert finished.status == status
    assert said in " ".join([*run.verdict["notes"], run.attempts[0].message])


@pytest.mark.thorough
def test_a_line_that_leaves_its_stack_does_not_pass_for_it(project):
    (project / "bin").mkdir()
    (project / "bin/python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (project / "bin/python").chmod(0o755)
    (project / "m.yaml").write_text(f"stacks:\n  other: {{python: {project}/bin/python}}\n")
    finished, run = executed(
        project, "--matrix", "m.yaml", "--", sys.executable, "train.py", "spawn"
    )
    assert (finished.status, run.attempts[0].cause) == (1, "library-mismatch")
