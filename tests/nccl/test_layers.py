"""The suites of data, trainers, experts, pipelines, checkpoints and operators, on NCCL."""

import pytest

import harness
from tests.suites import layer_faults

pytestmark = pytest.mark.thorough

SUITES = "collectives dtensor checkpoint pipeline data trainer moe ulysses".split()  # noqa: SIM905


def run(gpus, *arguments):
    finished = gpus.rankcheck("run", *arguments, "--backend", "nccl", "--out", "run", timeout=1800)
    assert finished.status == 0, finished.output
    cases = harness.load(gpus.cwd / "run").cases
    assert set(cases.status) == {"passed"}, finished.output
    return cases


def test_the_quick_cases_pass(gpus):
    assert set(run(gpus, *SUITES, "--ranks", 2).suite) == set(SUITES)


def test_every_planted_fault_is_caught(gpus):
    assert set(run(gpus, layer_faults.__file__).fault) == set(layer_faults.FAULTS)
