"""Ranks and launchers that failed by themselves, as opposed to those that lost a peer."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.diagnosis import wording
from harness.diagnosis.signatures import Symptom, find_cause
from harness.model.causes import Cause
from harness.model.evidence import Diagnosis, LauncherEvidence, Raised, RankEvidence
from harness.model.vocabulary import Failure

# The rank that meets one of these is no more at fault than the one it can't reach.
_SHARED_CAUSES = (Cause.RENDEZVOUS, Cause.NETWORK_INTERFACE, Cause.COLLECTIVE_MISMATCH)
_SIGNAL_CAUSES: dict[int, Cause] = {
    -signal.SIGSEGV: Cause.SEGFAULT,
    -signal.SIGKILL: Cause.KILLED,
    -signal.SIGTERM: Cause.KILLED,
}
# A shell's statuses for a program that it could not start.
_NOT_RUN = (126, 127)


@dataclass(frozen=True)
class Fault:
    evidence: RankEvidence
    failure: Failure
    cause: Cause
    what: str
    symptom: Symptom | None = None
    error: Raised | None = None

    @property
    def secondary(self) -> bool:
        # A wait for the rendezvous store can time out too.
        timed_out = self.cause == Cause.RENDEZVOUS and self.symptom and self.symptom.secondary
        return bool(timed_out) or self.cause in (Cause.PEER_LOST, Cause.COLLECTIVE_TIMEOUT)

    @property
    def error_named(self) -> str:
        if self.error is None:
            return wording.exit_named(self.evidence.exit_code or 0)
        return f"{self.error.type}: {wording.first_line(self.error.message)}"

    @property
    def may_follow_a_mismatch(self) -> bool:
        refused = any(operation.failed for operation in self.evidence.operations)
        aborted = self.evidence.exit_code == -signal.SIGABRT
        return (
            self.failure == Failure.WRONG_RESULT or aborted or (refused and self.error is not None)
        )


def fault_of(evidence: RankEvidence) -> Fault | None:
    if evidence.error is not None:
        return raised_fault(evidence, evidence.error)
    code = evidence.exit_code
    if code is None or evidence.ended_by_launcher:
        return None
    if code == 0 and (evidence.finished or evidence.skipped is not None):
        return None
    what = wording.exit_named(code)
    if evidence.finished:
        what += " at interpreter exit, after its work was done"
    elif code >= 0:
        what += " before the end"
    symptom = find_cause(evidence.log) if code else None
    if code == -signal.SIGKILL and evidence.oom_killed:
        return Fault(
            evidence, Failure.CRASH, Cause.HOST_OOM, f"{what} as its node ran out of memory"
        )
    # These signals speak for themselves, whatever else is in the log.
    if cause := _SIGNAL_CAUSES.get(code):
        return Fault(evidence, Failure.CRASH, cause, what, symptom if _is(symptom, cause) else None)
    if symptom is not None:
        return Fault(evidence, Failure.CRASH, symptom.cause, what, symptom)
    return Fault(evidence, Failure.CRASH, Cause.RANK_EXITED if code >= 0 else Cause.UNKNOWN, what)


def _is(symptom: Symptom | None, cause: Cause) -> bool:
    return symptom is not None and symptom.cause == cause


def raised_fault(evidence: RankEvidence, error: Raised) -> Fault:
    text = wording.first_line(error.message)
    if error.check:
        text = text or f"an assertion failed at {error.where}"
        return Fault(evidence, Failure.WRONG_RESULT, Cause.WRONG_RESULT, text, error=error)
    what = f"raised {error.type}" + (f": {text}" if text else "")
    if error.function and not text:  # Nothing else tells one bare `assert` from another.
        what += f" (in {error.function})"
    symptom = find_cause(error.traceback or error.message)
    if symptom is None and "NCCL" in error.message:
        symptom = find_cause(evidence.log)
    if symptom is not None:
        return Fault(evidence, Failure.EXCEPTION, symptom.cause, what, symptom, error)
    own = error.own and "CUDA" not in error.message and "NCCL" not in error.message
    return Fault(
        evidence, Failure.EXCEPTION, Cause.USER_ERROR if own else Cause.UNKNOWN, what, error=error
    )


def blame_faults(faults: Sequence[Fault], world_size: int) -> Diagnosis:
    """A verdict from the ranks that failed by themselves."""
    # A wrong number can follow from another rank's crash, and a failed rendezvous from its error.
    faults = (
        [f for f in faults if f.failure != Failure.WRONG_RESULT and f.cause not in _SHARED_CAUSES]
        or [f for f in faults if f.failure != Failure.WRONG_RESULT]
        or faults
    )
    faults = sorted(faults, key=_when)
    first = faults[0]
    culprits = [] if first.cause in _SHARED_CAUSES else [fault.evidence.rank for fault in faults]
    if first.failure == Failure.WRONG_RESULT:
        culprits = _wrong_ranks(faults, world_size)
    alike = defaultdict(list)
    for fault in faults:
        alike[fault.what].append(fault.evidence)
    joint = ": " if first.failure == Failure.WRONG_RESULT else " "
    lines = [f"{wording.located(ranks)}{joint}{what}" for what, ranks in alike.items()]
    details = lines[1:4] + wording.whereabouts([fault.evidence for fault in faults])
    if first.symptom is not None:
        details.append(first.symptom.summary)
    return Diagnosis(
        failure=first.failure,
        cause=first.cause,
        phase=first.error.phase if first.error else first.evidence.phase,
        culprits=sorted(culprits),
        error=first.error_named,
        message=lines[0],
        details=details,
        next=list(first.symptom.next) if first.symptom else [],
    )


def _when(fault: Fault) -> tuple[float, int]:
    time = fault.error.time if fault.error else fault.evidence.exit_time
    return time or 0.0, fault.evidence.rank


def _wrong_ranks(faults: Sequence[Fault], world_size: int) -> list[int]:
    named = [f.error.culprits for f in faults if f.error and f.error.culprits is not None]
    if named:
        return list({rank for culprits in named for rank in culprits if 0 <= rank < world_size})
    # When every rank sees a wrong number, nothing says whose it was.
    return [] if len(faults) == world_size > 1 else [fault.evidence.rank for fault in faults]


def blame_launcher(launcher: LauncherEvidence) -> Diagnosis:
    symptom = find_cause(launcher.log)
    code = launcher.exit_code
    subject = f"{launcher.name} on {launcher.host}"
    last_line = wording.first_line(launcher.log.strip().rpartition("\n")[2])
    if code is None:
        failure, error, message = Failure.HANG, None, f"{subject} made no progress"
    elif code > 0 and "Traceback" in launcher.log:
        failure, error, message = Failure.EXCEPTION, last_line, f"{subject} failed: {last_line}"
    else:
        failure, error = Failure.CRASH, wording.exit_named(code)
        message = f"{subject} {error}"
        message += f": {last_line}" if code in _NOT_RUN else ""
    if code == -signal.SIGSEGV and not _is(symptom, Cause.SEGFAULT):
        symptom = None
    return Diagnosis(
        failure=failure,
        cause=symptom.cause if symptom else _SIGNAL_CAUSES.get(code or 0, Cause.UNKNOWN),
        phase=launcher.phase,
        culprit_nodes=[launcher.host],
        error=error,
        message=message,
        details=[symptom.summary] if symptom else [],
        next=list(symptom.next) if symptom else [],
    )
