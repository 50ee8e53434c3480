import pytest

import harness
from tests.suites import training_conditions
from tests.support.cli import rankcheck

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conditions")
    finished = rankcheck("run", training_conditions.__file__, "--out", "run", cwd=folder)
    assert finished.status in (0, 1), finished.output
    return harness.load(folder / "run")


@pytest.mark.parametrize(
    "name",
    [
        "resume_on_two_disks[ranks=2]",
        "checkpoint_on_two_disks[ranks=4]",
        "stale_build_lock[ranks=2]",
        "stage_0_in_16_bits[ranks=2]",
        "fp16_on_any_cpu[ranks=2,stage=2]",
        "uneven_fp8_shards[ranks=3]",
    ],
)
def test_the_case_passes_and_every_rank_is_timed(run, name):
    case = run.cases.set_index("case").loc[name]
    assert case["status"] == "passed", case["message"]
    steps = run.metrics.query("case == @name and name == 'step'")
    assert sorted(steps["rank"]) == list(range(case["ranks"]))


def test_emulated_fp8_is_labelled_and_counted(run):
    name = "uneven_fp8_shards[ranks=3]"
    assert "fp8 emulated" in run.cases.set_index("case").loc[name, "labels"]
    assert (run.metrics.query("case == @name and name == 'fp8_products'")["value"] >= 36).sum() == 3


def test_a_deepspeed_that_forgets_the_loss_scale_is_named(run):
    case = run.cases.set_index("case").loc["fp16_on_any_cpu[ranks=2,stage=0]"]
    named = case["status"] == "failed" and "times the reference's" in case["message"]
    assert named or case["status"] == "passed", case["message"]


def test_a_comparison_that_is_never_settled_fails(run):
    case = run.cases.set_index("case").loc["never_settled[ranks=2]"]
    assert (case["status"], case["failure"]) == ("failed", "wrong-result")
    assert "step 1: x was added to a Comparison that was never settled" in case["message"]
