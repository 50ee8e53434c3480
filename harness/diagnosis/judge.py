"""The verdict on one launch: a pure function of its evidence."""

from __future__ import annotations

from dataclasses import replace

from harness.diagnosis.faults import blame_launcher
from harness.diagnosis.learning import reviewed
from harness.diagnosis.live import diagnose
from harness.diagnosis.signatures import live_advice
from harness.model.causes import Cause
from harness.model.evidence import Diagnosis, LaunchEvidence, Obstacle, Ran, Stopped, Unready
from harness.model.specs import Stack
from harness.model.vocabulary import Failure, Phase, Status
from harness.stacks.proof import Mismatch, check_loaded

_OBSTACLES: dict[Obstacle, tuple[Status, Cause | None]] = {
    Obstacle.EXCLUDED: (Status.SKIPPED, None),
    Obstacle.TOO_LARGE: (Status.SKIPPED, None),
    Obstacle.NO_LONGER_FITS: (Status.INCOMPLETE, None),
    Obstacle.NOT_GRANTED: (Status.INCOMPLETE, None),
    Obstacle.NODE_LOST: (Status.INCOMPLETE, Cause.NODE_LOST),
    Obstacle.NODE_OUT_OF_MEMORY: (Status.INCOMPLETE, Cause.HOST_OOM),
    Obstacle.DISK_FULL: (Status.INCOMPLETE, Cause.DISK_FULL),
    Obstacle.HARNESS_ERROR: (Status.INCOMPLETE, None),
}
_BUILD_LINES = 12


def judge(launch: LaunchEvidence) -> Diagnosis:
    result, stack = launch.result, launch.turn.stack
    if isinstance(result, Stopped):
        return _judge_stopped(result, launch.retried)
    if isinstance(result, Unready):
        return _judge_unready(result, stack)
    return _judge_ran(result, stack)


def judged(launch: LaunchEvidence) -> Diagnosis:
    try:
        return judge(launch)
    except Exception as error:  # It costs an explanation, and never the run.
        return undiagnosed(launch, error)


def undiagnosed(launch: LaunchEvidence, error: Exception) -> Diagnosis:
    """What can still be said when `judge` has raised. It is never a pass."""
    ranks = launch.result.case.ranks if isinstance(launch.result, Ran) else []
    message = f"rankcheck's own diagnosis failed ({error!r}); the evidence is saved"
    if any(rank.error for rank in ranks):
        return Diagnosis(failure=Failure.EXCEPTION, cause=Cause.UNKNOWN, message=message)
    if any(rank.exit_code for rank in ranks):
        return Diagnosis(failure=Failure.CRASH, cause=Cause.UNKNOWN, message=message)
    return Diagnosis(status=Status.INCOMPLETE, message=message)


def _judge_stopped(stopped: Stopped, retried: bool) -> Diagnosis:
    status, cause = _OBSTACLES[stopped.obstacle]
    if stopped.obstacle == Obstacle.NO_LONGER_FITS and stopped.host:
        cause = Cause.NODE_LOST
    diagnosis = Diagnosis(
        status=status,
        cause=cause,
        culprit_nodes=[stopped.host] if stopped.host else [],
        message=stopped.reason,
        next=cause.live_advice if cause else [],
    )
    if cause == Cause.HOST_OOM and not retried:
        return replace(diagnosis, status=Status.FAILED, failure=Failure.CRASH, phase=Phase.RUN)
    return diagnosis


def _judge_unready(unready: Unready, stack: Stack) -> Diagnosis:
    for host, node in unready.nodes:
        if node.unbuilt:
            cause, reason = node.unbuilt
            summary, _, rest = reason.partition("\n")
            return Diagnosis(
                failure=Failure.EXCEPTION,
                cause=cause,
                phase=Phase.LAUNCH,
                culprit_nodes=[host],
                message=f"stack {stack.name} can't be used on {host}: {summary}",
                details=rest.splitlines()[-_BUILD_LINES:],
                next=["Correct the stack in the matrix file."],
            )
        if node.broken:
            failed = blame_launcher(node.broken)
            steps = failed.next or ["Repair that library; import.log in the evidence has the rest."]
            return replace(failed, next=live_advice(failed.cause or Cause.UNKNOWN, steps))
    lacking = [(host, node.missing) for host, node in unready.nodes if node.missing]
    hosts, module = [host for host, _ in lacking], lacking[0][1]
    reason = f"this version has no {module}" if "." in module else f"{module} is not installed"
    if module != "torch" and len(lacking) == len(unready.nodes):
        return Diagnosis(status=Status.SKIPPED, message=reason)
    return Diagnosis(
        failure=Failure.EXCEPTION,
        cause=Cause.LIBRARY_MISMATCH,
        phase=Phase.IMPORT,
        culprit_nodes=hosts,
        message=f"{reason} on {', '.join(hosts)}",
        next=["Install it in this stack on every node."],
    )


def _judge_ran(ran: Ran, stack: Stack) -> Diagnosis:
    diagnosis = reviewed(diagnose(ran.case), ran.case.ranks)
    mismatch = check_loaded(stack, {rank.evidence.rank: rank.loaded for rank in ran.ranks})
    other = next((node.other_python for node in ran.nodes if node.other_python), None)
    if other and not mismatch and (stack.python or stack.torch or stack.pip or stack.cuda):
        message = f"the launch line ran {other}, which is not the Python of stack {stack.name}"
        mismatch = Mismatch(f"{message}. Leave out what names or activates an environment", [])
    if mismatch and diagnosis.status == Status.FAILED:
        diagnosis = replace(diagnosis, details=[*diagnosis.details, mismatch.message])
    elif mismatch:
        diagnosis = Diagnosis(
            failure=Failure.WRONG_RESULT,
            cause=Cause.LIBRARY_MISMATCH,
            phase=Phase.IMPORT,
            culprits=mismatch.ranks,
            message=mismatch.message,
            next=Cause.LIBRARY_MISMATCH.live_advice,
        )
    culprits = set(diagnosis.culprits)
    hosts = [*diagnosis.culprit_nodes, *(r.host for r in ran.case.ranks if r.rank in culprits)]
    return replace(diagnosis, culprit_nodes=list(dict.fromkeys(hosts)))
