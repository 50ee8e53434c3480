import pytest

import harness
from harness.bandwidth import bandwidths
from tests.support.cli import rankcheck

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

NAMES = "all_reduce all_gather reduce_scatter broadcast reduce all_to_all send_recv".split()  # noqa: SIM905


def run(directory, *arguments):
    command = "run", "collectives", "--backend", "gloo", "--out", "run", *arguments
    return rankcheck(*command, cwd=directory), harness.load(directory / "run")


def test_every_collective_passes_on_an_odd_number_of_ranks_and_is_timed(tmp_path):
    finished, results = run(tmp_path, "--ranks", 3)
    assert finished.status == 0, finished.output
    cases, metrics = results.cases, results.metrics
    assert {case.partition("[")[0] for case in cases["case"]} > {*NAMES, "subgroups"}
    assert set(cases["status"]) == {"passed"}
    timed = metrics[metrics["name"].isin(["time", "all_reduce"])]
    assert {case.partition("[")[0] for case in timed["case"]} == {*NAMES, "subgroups"}


def test_a_sweep_lines_up_with_an_nccl_tests_table(tmp_path):
    chosen = "-k", "all_gather", "-p", "dtype=bfloat16"
    finished, results = run(tmp_path, "--profile", "bench", "--ranks", 2, *chosen)
    assert finished.status == 0, finished.output
    assert list(results.cases["case"]) == ["all_gather[ranks=2,dtype=bfloat16]"]
    sweep = results.metrics.query("rank == 0").pivot_table("value", "size", "name")
    assert list(sweep.index) == [2**power for power in range(5, 25)]
    for size, row in sweep.iterrows():
        assert (row["algbw"], row["busbw"]) == bandwidths("all_gather", size, row["time"], 2)

    (tmp_path / "all_gather.log").write_text(
        "# nThread 1 nGpus 2 minBytes 1048576 maxBytes 2097152 step: 2(factor) validation: 1\n"
        "#  Rank  0 Group  0 Pid  100 on  node-a device  0 [0x18] NVIDIA H100\n"
        "#  Rank  1 Group  0 Pid  100 on  node-a device  1 [0x2a] NVIDIA H100\n"
        "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"
        "  1048576  262144  bfloat16  none  -1  100.0  10.49  5.24  0  50.0  20.97  10.49  0\n"
        "  2097152  524288  bfloat16  none  -1  200.0  10.49  5.24  0  100.0  20.97  10.49  0\n"
        "# Out of bounds values : 0 OK\n"
    )
    changes = harness.compare(tmp_path / "all_gather.log", tmp_path / "run").changes
    theirs = {change.size: change.before for change in changes if change.metric == "time"}
    assert theirs == pytest.approx({2**20: 100e-6, 2**21: 200e-6})


def test_a_choice_that_cant_be_checked_is_a_skip_and_no_pass(tmp_path):
    chosen = "-k", "all_reduce and not strided_buffers", "-p", "dtype=int32", "-p", "op=avg"
    finished, results = run(tmp_path, "--ranks", 2, *chosen)
    assert finished.status == 3, finished.output
    assert "only in floating point" in results.cases["message"].item()
