"""What the GPUs' own reports add to a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from harness.diagnosis import wording
from harness.model.causes import Cause
from harness.model.evidence import CaseEvidence, Diagnosis, RankEvidence
from harness.model.hardware import GpuEvents, Throttling
from harness.model.vocabulary import Ending, Status
from harness.text import plural

_NVLINK_XID = 74
_FAULT_XIDS = {
    48: "a double-bit ECC error",
    62: "a halted microcontroller",
    64: "a failure to remap bad memory",
    _NVLINK_XID: "an NVLink error",
    79: "it fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its system processor timed out",
    120: "its system processor failed",
    140: "an unrecovered ECC error",
    154: "it needs a reset",
}
# 13, 31, 43 and 45 come from the program; 63 and 92 are about memory errors that were repaired.
_BENIGN_XIDS = (13, 31, 43, 45, 63, 92)
# A healthy link sends a packet again now and then.
_NOISY_RETRIES_A_SECOND = 100

# Causes that only describe a symptom, which a fault of any of the case's GPUs can have.
_SYMPTOMS = (
    Cause.COLLECTIVE_TIMEOUT,
    Cause.WRONG_RESULT,
    Cause.PEER_LOST,
    Cause.GPU_HARDWARE,
    Cause.P2P,
)
# Causes that a GPU's fault explains only on the ranks that use it.
_LOCAL_SYMPTOMS = (Cause.RANK_STUCK, Cause.ILLEGAL_MEMORY_ACCESS, Cause.UNKNOWN)


class _Effect(Enum):
    BREAKS = auto()
    BREAKS_A_LINK = auto()
    SLOWS = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class _Trouble:
    gpu: str  # GPU 3 of node-b
    ranks: tuple[int, ...]
    effect: _Effect
    label: str
    what: str

    def __str__(self) -> str:
        return f"{self.gpu} ({wording.ranks_named(self.ranks)}) {self.what}"


def with_hardware(diagnosis: Diagnosis, case: CaseEvidence) -> Diagnosis:
    """A GPU becomes the cause if its fault explains the failure. Its other troubles are details."""
    troubles = _troubles(case.ranks)
    if not troubles or diagnosis.status not in (Status.PASSED, Status.FAILED):
        return diagnosis
    explaining = [trouble for trouble in troubles if _explains(trouble, diagnosis)]
    # When a GPU dies, its neighbours report their links to it.
    faults = [trouble for trouble in explaining if trouble.effect is _Effect.BREAKS] or explaining
    if not faults:
        message = diagnosis.message
        slowing = [trouble for trouble in troubles if trouble.effect is _Effect.SLOWS]
        if slowing and case.ending == Ending.TIMEOUT and case.advancing:
            message += f"; {slowing[0]}"
            troubles.remove(slowing[0])
        details = [*diagnosis.details, *map(str, troubles)]
        return replace(diagnosis, message=message, details=details)
    others = [trouble for trouble in troubles if trouble not in faults]
    return replace(
        diagnosis,
        cause=Cause.GPU_HARDWARE,
        culprits=sorted({rank for fault in faults for rank in fault.ranks}),
        culprit_nodes=[],  # the culprits' own are added later
        message=f"{faults[0]}; {diagnosis.message}",
        details=[*map(str, faults[1:]), *diagnosis.details, *map(str, others)],
        next=[],
    )


def hardware_labels(case: CaseEvidence) -> list[str]:
    """Short enough to stand beside a timing in a table."""
    return [f"{trouble.gpu} {trouble.label}" for trouble in _troubles(case.ranks)]


def throttling_described(throttling: Throttling) -> str:
    """throttled to 495 of 1980 MHz (heat)"""
    known = throttling.megahertz and throttling.top_megahertz
    clocks = f" to {throttling.megahertz} of {throttling.top_megahertz} MHz" if known else ""
    return f"throttled{clocks} ({', '.join(throttling.reasons)})"


def _explains(trouble: _Trouble, diagnosis: Diagnosis) -> bool:
    if trouble.effect not in (_Effect.BREAKS, _Effect.BREAKS_A_LINK):
        return False
    on_a_culprit = not diagnosis.culprits or not set(trouble.ranks).isdisjoint(diagnosis.culprits)
    return diagnosis.cause in _SYMPTOMS or (diagnosis.cause in _LOCAL_SYMPTOMS and on_a_culprit)


def _troubles(ranks: Sequence[RankEvidence]) -> list[_Trouble]:
    users: dict[tuple[str, GpuEvents], list[int]] = {}
    for evidence in ranks:
        if evidence.gpu_events is not None:
            gpu = f"GPU {evidence.gpu} of {evidence.host}"
            users.setdefault((gpu, evidence.gpu_events), []).append(evidence.rank)
    return [
        _Trouble(gpu, tuple(numbers), *found)
        for (gpu, events), numbers in users.items()
        for found in _read(events)
    ]


def _read(events: GpuEvents) -> Iterator[tuple[_Effect, str, str]]:
    xids = {xid: f"Xid {xid} ({_FAULT_XIDS[xid]})" for xid in events.xids if xid in _FAULT_XIDS}
    link = [xids.pop(_NVLINK_XID)] if _NVLINK_XID in xids else []
    link += _counted("lost NVLink", events.nvlinks_lost)
    link += _counted("NVLink failure", events.nvlink_recoveries)
    own = [*xids.values(), *_counted("uncorrected ECC error", events.uncorrected)]
    if own:
        yield _Effect.BREAKS, "faulted", f"reported {', '.join(own + link)}"
    elif events.lost:
        yield _Effect.BREAKS, "faulted", "fell off the bus"
    elif link:
        yield _Effect.BREAKS_A_LINK, "had an NVLink fault", f"reported {', '.join(link)}"
    if events.throttling:
        yield _Effect.SLOWS, "throttled", f"was {throttling_described(events.throttling)}"
    if events.nvlink_retries >= _NOISY_RETRIES_A_SECOND * max(events.seconds, 1):
        yield _Effect.SLOWS, "had NVLink errors", f"resent {events.nvlink_retries} NVLink packets"
    if other := [xid for xid in events.xids if xid not in (*_FAULT_XIDS, *_BENIGN_XIDS)]:
        named = f"Xid {', '.join(map(str, other))}"
        yield _Effect.UNKNOWN, f"reported {named}", f"reported {named}, which may be harmless"


def _counted(noun: str, count: int) -> list[str]:
    return [plural(count, noun)] if count else []
