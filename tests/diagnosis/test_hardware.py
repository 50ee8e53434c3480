"""When a GPU's own report explains a verdict, and when it only stands beside it."""

from dataclasses import replace

import pytest

from harness.diagnosis.hardware import hardware_labels, with_hardware
from harness.diagnosis.live import diagnose
from harness.model.evidence import CaseEvidence, Diagnosis, RankEvidence
from harness.model.hardware import GpuEvents, Throttling

HOT = GpuEvents(throttling=Throttling(("heat",), 600, 1980))


def case(events, **fields):
    """Four ranks on two nodes, with `events` by rank."""
    ranks = [
        RankEvidence(n, f"node{n // 2}", str(n % 2), gpu_events=events.get(n, GpuEvents()))
        for n in range(4)
    ]
    return CaseEvidence(ranks, **fields)


def failed(cause, *culprits):
    return Diagnosis(failure="hang", cause=cause, culprits=list(culprits), message="as it was")


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (GpuEvents(xids=(45, 79), lost=True), "reported Xid 79 (it fell off the bus)"),
        (GpuEvents(lost=True), "fell off the bus"),
        (GpuEvents(uncorrected=2), "reported 2 uncorrected ECC errors"),
        (GpuEvents(nvlink_recoveries=1), "reported 1 NVLink failure"),
    ],
)
@pytest.mark.parametrize(
    "diagnosis", [failed("collective-timeout"), failed("wrong-result", 0), failed("rank-stuck", 3)]
)
def test_a_fault_that_explains_the_failure_names_its_gpu_and_node(diagnosis, events, words):
    found = with_hardware(diagnosis, case({3: events}))
    assert (found.failure, found.cause, found.culprits) == ("hang", "gpu-hardware", [3])
    assert found.message == f"GPU 1 of node1 (rank 3) {words}; as it was"


@pytest.mark.parametrize(
    ("diagnosis", "events"),
    [
        (failed("rank-stuck", 0), GpuEvents(uncorrected=1)),
        (failed("user-error", 3), GpuEvents(uncorrected=1)),
        (failed("collective-mismatch", 3), GpuEvents(xids=(48,))),
        (failed("segfault", 0), GpuEvents(xids=(94,))),
        (failed("wrong-result"), HOT),
        (failed("collective-timeout"), GpuEvents(xids=(145,))),
        (Diagnosis(status="passed"), GpuEvents(uncorrected=1)),
    ],
)
def test_other_trouble_is_only_a_detail(diagnosis, events):
    found = with_hardware(diagnosis, case({3: events}))
    assert (found.status, found.cause) == (diagnosis.status, diagnosis.cause)
    assert (found.culprits, found.message) == (diagnosis.culprits, diagnosis.message)
    assert [detail.partition(" (")[0] for detail in found.details] == ["GPU 1 of node1"]


def test_what_healthy_gpus_report_is_left_out():
    evidence = case({3: GpuEvents(seconds=60, xids=(13, 31, 43, 45, 63), nvlink_retries=500)})
    assert with_hardware(failed("wrong-result"), evidence) == failed("wrong-result")
    assert hardware_labels(evidence) == []


def test_the_neighbours_of_a_dead_gpu_are_not_blamed_for_their_links_to_it():
    events = {2: GpuEvents(xids=(74,), nvlinks_lost=4), 3: GpuEvents(xids=(79,))}
    assert with_hardware(failed("collective-timeout"), case(events)).culprits == [3]


def test_a_slow_case_carries_what_slowed_it():
    evidence = case({1: HOT, 2: GpuEvents(seconds=2, nvlink_retries=9000)})
    assert hardware_labels(evidence) == [
        "GPU 1 of node0 throttled",
        "GPU 0 of node1 had NVLink errors",
    ]
    late = with_hardware(failed("unknown"), case({1: HOT}, ending="timeout", advancing=True))
    assert late.message.endswith("GPU 1 of node0 (rank 1) was throttled to 600 of 1980 MHz (heat)")


@pytest.mark.parametrize(
    ("events", "details"),
    [
        (
            GpuEvents(xids=(74,), nvlinks_lost=2, nvlink_recoveries=1),
            ["reported Xid 74 (an NVLink error), 2 lost NVLinks, 1 NVLink failure"],
        ),
        (GpuEvents(nvlink_retries=100), ["resent 100 NVLink packets"]),
        (GpuEvents(nvlink_retries=99), []),
        (GpuEvents(xids=(7, 8)), ["reported Xid 7, 8, which may be harmless"]),
    ],
)
def test_all_that_a_gpu_reported_is_said(events, details):
    rank = RankEvidence(0, "a", "3", finished=True, exit_code=0, gpu_events=events)
    assert diagnose(CaseEvidence([rank])).details == [f"GPU 3 of a (rank 0) {d}" for d in details]


def test_further_faults_and_other_troubles_are_details_and_earlier_advice_goes():
    before = replace(
        failed("collective-timeout"), details=["kept"], next=["x"], culprit_nodes=["n"]
    )
    lost = GpuEvents(lost=True)
    found = with_hardware(before, case({0: HOT, 2: lost, 3: lost}))
    assert (found.culprits, found.culprit_nodes, found.next) == ([2, 3], [], [])
    details = [detail.partition(" (")[0] for detail in found.details]
    assert details == ["GPU 1 of node1", "kept", "GPU 0 of node0"]


def test_a_case_that_did_not_run_to_a_verdict_is_left_alone():
    skipped = Diagnosis(status="skipped")
    assert with_hardware(skipped, case({3: HOT})) == skipped


@pytest.mark.parametrize(
    ("ending", "advancing", "slowed"),
    [("timeout", True, True), ("timeout", False, False), ("stall", True, False)],
)
def test_throttling_explains_only_a_case_that_was_getting_on(ending, advancing, slowed):
    found = with_hardware(failed("unknown"), case({1: HOT}, ending=ending, advancing=advancing))
    assert found.message.startswith("as it was; GPU 1" if slowed else "as it was")
    assert len(found.details) == (not slowed)
