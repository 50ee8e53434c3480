"""The suites of data, trainers, experts, pipelines, checkpoints and operators, on NCCL."""

import pytest

import harness
from tests.suites import layer_faults
from tests.support.cli import REPOSITORY

pytestmark = pytest.mark.thorough

SUITES = "collectives dtensor checkpoint pipeline data trainer moe ulysses".split()  # noqa: SIM905


def run(gpus, *arguments):
    finished = gpus.rankcheck("run", *arguments, "--backend", "nccl", "--out", "run", timeout=1800)
    assert finished.status == 0, finished.output
    return harness.load(gpus.cwd / "run").cases


def test_the_quick_cases_pass_but_for_torchs_own_bugs(gpus):
    cases = run(gpus, *SUITES, "--ranks", 2)
    assert set(cases.suite) == set(SUITES)
    others = cases.query("status != 'passed'")
    assert dict(zip(others.case, others.bugs, strict=True)) == {
        "strided_buffers[ranks=2,call=gather,layout=strided,buffer=output]": ["pytorch#128066"],
        "checkpoint_state[ranks=2,layout=fsdp2,model=frozen,form=flat]": [
            "pytorch:flat-empty-group"
        ],
    }
    for name in ("128066", "flat_empty_group"):
        assert gpus.python(REPOSITORY / f"reproducers/pytorch_{name}.py").status == 1


def test_every_planted_fault_is_caught(gpus):
    cases = run(gpus, layer_faults.__file__)
    assert set(cases.status) == {"passed"} and set(cases.fault) == set(layer_faults.FAULTS)
