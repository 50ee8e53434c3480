"""The verdict says what the log says, and the advice fits it."""

import pytest

from tests.diagnosis.logs import samples as s

FULL = s.OOM + " GPU 1 has a total capacity of 80.00 GiB of which 1.00 GiB is free."
OWN = " Including non-PyTorch memory, this process has 18.00 GiB memory in use."


def last_error(text):
    return s.nccl_error(1, "invalid usage") + f"[rank1]: Last error:\n[rank1]: {text}\n"


DEAD_ACTOR = s.traceback(None, "ray.exceptions.ActorDiedError: The actor died unexpectedly") + (
    "\tclass_name: Trainer\n\tpid: 612\n\tname: abTrainer_0:5\n\tip: 192.0.2.7\n"
    "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR\n"
)


@pytest.mark.parametrize(
    ("log", "said", "advice"),
    [
        (FULL + " Process 331 has 61.00 GiB memory in use." + OWN, "331, holds 61.00 GiB", "331"),
        (FULL.replace("3.00", "300.00"), "GPU 1", "shape"),
        (FULL + " 20.00 GiB is reserved by PyTorch but unallocated.", "", "expandable_segments"),
        (
            last_error("Something new went wrong"),
            "NCCL said: Something new went wrong",
            "NCCL_DEBUG",
        ),
        (s.warn("Something new went wrong") + s.nccl_error(1), "Something new", "NCCL_DEBUG"),
        (last_error("Error : no algorithm/protocol available"), "no algorithm", "Unset NCCL_ALGO"),
        (
            s.traceback(1, "RuntimeError: CUDA error: odd"),
            "CUDA error: odd",
            "CUDA_LAUNCH_BLOCKING",
        ),
        (DEAD_ACTOR, "abTrainer_0:5, pid 612. Where: 192.0.2.7", "dmesg"),
        ("n7: Test CUDA failure a.cu:9 'system not yet initialized'\n", "Fabric Manager", "n7"),
        (s.traceback(0, "ModuleNotFoundError: No module named 'x'"), "named 'x'", "Install"),
        (
            s.traceback(
                1,
                "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 96 params,"
                " while rank 0 has inconsistent 0 params.",
            ),
            "first collective",
            "transport",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_summary_and_first_advice(explained, log, said, advice):
    result = explained(log)
    assert said in result.summary and advice in result.next[0]


def test_in_a_container_the_process_that_holds_the_memory_is_torch_itself(explained):
    log = FULL + " Process 331 has 78.00 GiB memory in use. Of it 76.00 GiB is allocated by PyTorch"
    assert "331" not in explained(log).summary


def test_a_known_problem_needs_its_symptom(explained):
    log = "NCCL version 2.26.2+cuda12.4\n" + s.traceback(1, s.OOM)
    assert explained(log).known_problems == []
    assert "CUDA graph" in explained("Capturing CUDA graphs\n" + log).known_problems[0]
    assert explained("NCCL version 2.14.3\n" + s.steps(0, 3)).known_problems == []


def test_our_wrappers_in_a_watched_job_are_not_its_own_lines(explained):
    log = s.traceback(1, "KeyError: 3").replace(
        f"{s.TORCH}/nn/modules/module.py", "/src/harness/rank/hooks/guard.py"
    )
    assert "Rank 1 stopped at /job/train.py:40 in step." in explained(log).details
