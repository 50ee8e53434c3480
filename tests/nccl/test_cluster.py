"""The main job, as a Ray job on two nodes with two stand-in GPUs each."""

import pytest

import harness
from tests.support import netns
from tests.support.cli import REPOSITORY
from tests.support.cluster_runs import job_id_in
from tests.support.stand_ins import GOOD, order

PLAIN = "not (zero_ or tensor_parallel_ or autotp_ or three_dimensions or quirks= or strategy=)"
CHOSEN = "--profile", "full", "--ranks", 4, "-k", f"{PLAIN} and (precision=bf16 or fsdp_fp8)"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := netns.unavailable():
        pytest.skip(reason)
    directory = tmp_path_factory.mktemp("cluster")
    with netns.NamespaceCluster(directory, [2], head_gpus=2, stand_ins=True) as cluster:
        yield cluster


def submit(cluster, home, *arguments):
    """`ray job submit` from the checkout, and then the run that `submit --collect` brings home."""
    address = "--address", cluster.dashboard
    command = "python", "-m", "harness", "run", *arguments, "--backend", "nccl"
    submission = "job", "submit", *address, "--working-dir", ".", "--", *command
    job = cluster.switch.start(*submission, program=["ray"], cwd=REPOSITORY).wait(3600)
    assert job.status == 0, job.output
    assert "2 nodes x 2 GPUs, nccl" in job.output
    assert "Stand-in GPU" in job.output

    collect = "submit", *address, "--out", home, "--collect", job_id_in(job.output)
    collected = cluster.switch.rankcheck(*collect)
    assert collected.status == 0, collected.output
    run = harness.load(cluster.switch.disk / home)
    assert set(run.cases.status) == {"passed"}
    assert set(run.cases.start) <= {"fork", "reuse"}
    assert set(run.cases.nccl) == {GOOD}
    assert "fp8 emulated" not in {label for labels in run.cases.labels for label in labels}
    assert set(run.metrics.query("name == 'step'").case) == set(run.cases.case)
    assert set(zip(run.ranks.host, run.ranks.gpu, strict=True)) == {
        (host, gpu) for host in ("head", "node1") for gpu in "01"
    }
    assert list(run.stacks.transports) == [["NET/Socket", "P2P/CUMEM"]] * 2
    assert list(run.stacks.interfaces) == [["eth0"]] * 2
    return run.cases


def test_zero_tensor_parallelism_and_fp8_run_across_nodes(cluster):
    point = "stage=3", "tp=4", "recipe=tensorwise", "fp8_all_gather=True"
    point += "sequence_parallel=True", "fused_qkv=True"
    narrowed = [f"-p{value}" for value in point]
    cases = submit(cluster, "narrow", "zero", "tensor_parallel", "fsdp", *narrowed, *CHOSEN)
    assert sorted(cases.suite) == ["fsdp", "tensor_parallel", "zero"]
    assert set(cases.nodes) == {2}


@pytest.mark.thorough
def test_every_stage_size_and_recipe_runs_across_nodes(cluster):
    suites = "zero", "autotp", "tensor_parallel", "fsdp"
    cases = submit(cluster, "whole", *suites, *CHOSEN).groupby("suite")
    assert set(cases.get_group("zero").stage) == {0, 1, 2, 3}
    assert set(cases.get_group("autotp").tp) == {2, 4}
    assert set(cases.get_group("tensor_parallel").tp) == {2, 4}
    assert set(cases.get_group("fsdp").recipe) == {"tensorwise", "rowwise"}


@pytest.mark.thorough
def test_doctor_names_a_throttled_gpu_and_a_degraded_link(cluster):
    order(1, cluster["node1"].disk / "orders", throttle=0x48)
    order(0, cluster.head.disk / "orders", nvlinks_down=2, pcie_lanes=8)
    try:
        # Stand-ins share the cores, so their speeds say nothing.
        finished = cluster.head.rankcheck("doctor", "--slow-below", "1%")
    finally:
        for node in cluster.nodes:
            (node.disk / "orders").write_text("")
    assert finished.status == 1, finished.output
    assert "Stand-in GPU" in finished.output
    lines = [line for line in finished.output.splitlines() if line.startswith("error")]
    assert len(lines) == 2, finished.output
    assert "GPU 0 of head" in lines[0] and "has 16 NVLinks up, where its peers have 18" in lines[0]
    assert "GPU 1 of node1" in lines[1] and "is throttled to 495 of 1980 MHz" in lines[1]
    assert "runs on 8 of its 16 PCIe lanes" in finished.output
    assert "between pairs of nodes: 1 of 1 good" in finished.output
