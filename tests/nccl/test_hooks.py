"""The hooks in jobs on GPUs. There, any hook that waits for a GPU fails, and so warns."""

import pytest

from tests.hooks import expected
from tests.hooks.variants import Variants
from tests.support.stand_ins import ON_GPUS

QUICK = ["ddp,nan_batch", "fsdp,dropout,accumulate,evaluate,frozen"]
# The stand-ins run no compiled code.
REST = [v for v in expected.PLANTED + expected.HEALTHY if v not in QUICK and "compile" not in v]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with Variants(tmp_path_factory.mktemp("jobs"), ON_GPUS) as variants:
        yield variants


@pytest.mark.parametrize(
    "variant", [*QUICK, *(pytest.param(item, marks=pytest.mark.thorough) for item in REST)]
)
def test_verdict(jobs, variant):
    expected.check(jobs, variant)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", expected.KINDS)
def test_diverge_finds_a_layer_that_is_one_percent_off(jobs, kind, tmp_path):
    expected.check_layer_that_is_off(jobs, tmp_path / "run", f"{kind},diverge")
