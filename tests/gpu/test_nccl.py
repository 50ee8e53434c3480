"""The GPU path, on one GPU or more. With one, several ranks share it."""

import importlib.util

import pytest
import torch

from tests.gpu import nccl_faults

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TWO_RANKS = "--ranks", 2, "--share-gpu"


def require_fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip(f"{torch.cuda.get_device_name()} has no FP8")


def test_one_rank_passes_and_says_what_it_loaded(run_on_nccl):
    cases = run_on_nccl("collectives", "dtensor", "launchers", "zero", "fsdp", "--ranks", 1).cases
    passed = cases[cases["status"] == "passed"]
    assert set(passed["suite"]) == {"collectives", "dtensor", "launchers", "zero", "fsdp"}
    assert passed["nccl"].str.match(r"2\.\d+\.\d+").all()
    assert set(passed["cuda"]) == {torch.version.cuda}


@pytest.mark.parametrize(
    "suite",
    [
        "collectives",
        "dtensor",
        "zero",
        "autotp",
        "tensor_parallel",
        "fsdp",
        "pipeline",
        "checkpoint",
        "data",
        "trainer",
        "moe",
        "ulysses",
    ],
)
def test_two_ranks_pass(run_on_nccl, suite):
    assert "passed" in set(run_on_nccl(suite, *TWO_RANKS).cases["status"])


def test_more_ranks_than_gpus_share_them_and_their_timings_dont_compare(run_on_nccl):
    ranks = torch.cuda.device_count() + 1
    results = run_on_nccl("collectives", "-k", "all_reduce", "--ranks", ranks, "--share-gpu")
    assert results.cases["status"].item() == "passed"
    assert results.ranks["gpu"].nunique() == ranks - 1
    assert not any(attempt.comparable for attempt in results.attempts)


def test_fp8_runs_in_hardware(run_on_nccl):
    require_fp8()
    results = run_on_nccl("fsdp", "-k", "fsdp_fp8", "-p", "recipe=tensorwise", *TWO_RANKS)
    assert {attempt.status for attempt in results.attempts} == {"passed"}
    assert not any("fp8 emulated" in attempt.labels for attempt in results.attempts)
    assert results.metrics.query("name == 'fp8_products'")["value"].min() > 0


def test_transformer_engine_splits_layers_and_runs_fp8(run_on_nccl):
    if importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("Transformer Engine is not installed")
    require_fp8()
    cases = run_on_nccl("transformer_engine", *TWO_RANKS).cases
    passed = cases[cases["status"] == "passed"]
    assert set(passed["fuse_qkv_params"].dropna()) == {False, True}
    assert {"delayed", "current"} <= set(passed["recipe"])


def test_a_hang_and_a_crash_are_pinned_on_their_rank_and_a_slow_rank_is_neither(run_on_nccl):
    results = run_on_nccl(nccl_faults.__file__, *TWO_RANKS, "--stall", 20, status=1)
    cases = results.cases.set_index("fault")
    assert list(cases.loc["hang", ["failure", "cause", "culprits"]]) == ["hang", "rank-stuck", [1]]
    assert "all_reduce" in cases.loc["hang", "message"]
    assert list(cases.loc["crash", ["failure", "cause", "culprits"]]) == ["crash", "segfault", [1]]
    assert cases.loc["slow", "status"] == "passed"
