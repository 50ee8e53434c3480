"""Faults planted in real jobs on gloo, and healthy jobs that must raise no alarm."""

import re

import pytest

from tests.hooks import expected
from tests.hooks.variants import Variants

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

QUICK = [
    "ddp,nan_batch",
    "fsdp,nan_module",
    "3:fsdp,lr",
    "3:ddp,nudge",
    "ddp,late",
    "ddp,forgotten,thawed,same",
    "ddp,dropout,accumulate,fp16,evaluate,frozen,clip",
    "tp",
]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with Variants(tmp_path_factory.mktemp("jobs")) as variants:
        yield variants


def cases(quick, rest):
    return [*quick, *(pytest.param(item, marks=thorough) for item in rest if item not in quick)]


@pytest.mark.parametrize("variant", cases(QUICK, expected.PLANTED + expected.HEALTHY))
def test_verdict(jobs, variant):
    expected.check(jobs, variant)


@pytest.mark.parametrize("kind", cases(["ddp"], expected.DIVERGING))
def test_diverge_finds_a_layer_that_is_one_percent_off(jobs, kind, tmp_path):
    expected.check_layer_that_is_off(jobs, tmp_path / "run", f"{kind},diverge")


@pytest.mark.parametrize("kind", cases(["ddp"], expected.DIVERGING))
def test_diverge_tells_rounding_from_no_difference(jobs, kind, tmp_path):
    for word, likeness in (("again", "bit-identical"), ("rounding", "within rounding")):
        result = jobs.compare(tmp_path / word, f"{kind},diverge", f"{kind},diverge,{word}")
        assert [item.likeness for item in result.tensors] == [likeness]
        assert (result.to_json()["divergences"], result.exit_status) == ([], 0)


@pytest.mark.parametrize("kind", cases(["ddp,saved"], ["fsdp", "ddp,in_two"]))
def test_curves_hold_what_the_job_printed(jobs, kind):
    variant = f"{kind},clip,printed,five"
    expected.check(jobs, variant)
    curves = {m.name: m for m in jobs.attempt(variant).metrics if m.rank == 0}
    printed = re.findall(r"loss (\S+) norm (\S+)", jobs.log(variant))
    losses, norms = ([float(row[column]) for row in printed] for column in (0, 1))
    assert curves["loss"].steps == [1, 2, 3, 4, 5]
    assert curves["loss"].samples == curves["printed"].samples == losses
    assert curves["grad_norm"].samples == pytest.approx(norms, rel=1e-5)
    assert curves["peak_memory"].value > 10**6


@pytest.mark.parametrize("kind", cases(["ddp"], ["fsdp", "zero2,fp16", "ddp,compile"]))
def test_hooks_change_no_bit_of_a_job(jobs, kind):
    hooked, bare = (
        re.findall(r"loss \S+", jobs.log(f"{kind},dropout{word}")) for word in ("", ",unhooked")
    )
    assert hooked == bare
    assert len(bare) == 8


def test_a_hook_that_fails_costs_a_warning(jobs):
    attempt = jobs.attempt("ddp,broken")
    assert attempt.status == "passed"
    assert "step 8 loss" in jobs.log("ddp,broken")
    (warning,) = attempt.warnings
    assert "a hook of rankcheck failed on ranks 0-1" in warning


@thorough
def test_a_job_with_no_seed_is_told_so(jobs, tmp_path):
    result = jobs.compare(tmp_path / "run", "ddp,unseeded", "ddp,unseeded,again")
    (change,) = (change for change in result.changes if change.metric == "loss")
    assert "not seeded" in change.note
    assert result.exit_status == 0
