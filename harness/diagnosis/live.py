"""From the evidence of one case to its verdict."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from harness.diagnosis import stalls, wording
from harness.diagnosis.faults import Fault, blame_faults, blame_launcher, fault_of, raised_fault
from harness.diagnosis.hardware import with_hardware
from harness.diagnosis.known_versions import known_problems
from harness.diagnosis.mismatches import Mismatch, mismatches_of
from harness.diagnosis.signatures import live_advice
from harness.diagnosis.waits import Stream, Wait, roots_of, streams_of, waits_of
from harness.model.causes import Cause
from harness.model.evidence import CALLS, FLIGHT_RECORDER, CaseEvidence, Diagnosis, RankEvidence
from harness.model.vocabulary import Ending, Failure, Phase, Status


def diagnose(case: CaseEvidence) -> Diagnosis:
    diagnosis = with_hardware(_with_unkillable(_judge(case), case), case)
    if diagnosis.cause is None:
        return diagnosis
    if case.full_directories and diagnosis.failure != Failure.WRONG_RESULT:
        diagnosis = _blame_full_disk(diagnosis, case)
    steps = live_advice(diagnosis.cause or Cause.UNKNOWN, diagnosis.next)
    if locks := sorted({rank.lock for rank in case.ranks if rank.lock}):
        return stalls.with_locks(replace(diagnosis, next=steps), case, locks)
    if diagnosis.cause not in (*_THE_JOBS_OWN, Cause.GPU_HARDWARE):
        steps += known_problems(case.versions, diagnosis.failure)
    return replace(diagnosis, next=steps)


def _with_unkillable(diagnosis: Diagnosis, case: CaseEvidence) -> Diagnosis:
    if not (stuck := [evidence for evidence in case.ranks if evidence.unkillable]):
        return diagnosis
    note = (
        f"{wording.located(stuck)} left a process that SIGKILL can't end; "
        "its slot is out of use for the rest of the run, and the node may need a reboot"
    )
    if diagnosis.status == Status.FAILED:
        return replace(diagnosis, details=[*diagnosis.details, note])
    return Diagnosis(
        failure=Failure.HANG,
        cause=Cause.RANK_STUCK,
        phase=Phase.TEARDOWN,
        culprits=[evidence.rank for evidence in stuck],
        message=note,
    )


def _blame_full_disk(diagnosis: Diagnosis, case: CaseEvidence) -> Diagnosis:
    """Ranks can't say there how they ended, so who failed first isn't known."""
    host, directory = next(iter(case.full_directories.items()))
    return Diagnosis(
        failure=diagnosis.failure,
        cause=Cause.DISK_FULL,
        phase=diagnosis.phase,
        culprit_nodes=list(case.full_directories),
        message=f"the temporary directory {directory} on {host} is full",
        details=[f"it may be why {diagnosis.message}", "the ranks' logs there may be cut off"],
        next=["Free some space there, or start Ray or rankcheck with a larger TMPDIR."],
    )


# A known bug in a library would be a distraction from these.
_THE_JOBS_OWN = (
    Cause.USER_ERROR,
    Cause.RANK_EXITED,
    Cause.KILLED,
    Cause.COLLECTIVE_MISMATCH,
    Cause.PARALLEL_CONFIG,
    Cause.DISK_FULL,
)


def _judge(case: CaseEvidence) -> Diagnosis:
    ranks = {evidence.rank: evidence for evidence in case.ranks}
    faults = [fault for evidence in case.ranks if (fault := fault_of(evidence))]
    own = [fault for fault in faults if not fault.secondary]
    victims = {fault.evidence.rank: fault for fault in faults if fault.secondary}
    failed_launchers = [launcher for launcher in case.launchers if launcher.exit_code]
    streams = streams_of(case.ranks)
    all_done = all(evidence.finished and evidence.exit_code == 0 for evidence in case.ranks)

    if case.ending == Ending.CANCEL and not own:
        return stalls.cut_short(case, waits_of(streams, case.ranks, victims))
    if all_done and not faults:
        return _judge_finished(case, streams, ranks)
    if own and not all(fault.may_follow_a_mismatch for fault in own):
        return blame_faults(own, len(ranks))

    waits = waits_of(streams, case.ranks, victims)
    mismatches = list(mismatches_of(streams))
    skipped = [evidence for evidence in case.ranks if evidence.skipped is not None]
    if skipped and not own and not mismatches:
        return _judge_skip(case, skipped, waits, victims)
    suspects = {rank for mismatch in mismatches for rank in mismatch.ranks}
    roots = roots_of(waits)
    if not roots and any(wait.missing for wait in waits):
        suspects |= {rank for wait in waits for rank in wait.waiting}
    if hidden := _hidden_exceptions(ranks, suspects, roots):
        return hidden
    if mismatches:
        return _blame_mismatches(case, mismatches, ranks, own)
    if own:
        return _with_skippers(blame_faults(own, len(ranks)), case.ranks)
    crashed = [launcher for launcher in failed_launchers if (launcher.exit_code or 0) < 0]
    if crashed or (failed_launchers and not victims):
        return blame_launcher((crashed or failed_launchers)[0])
    return _judge_waiting(case, waits, ranks, victims)


def _with_skippers(diagnosis: Diagnosis, ranks: Sequence[RankEvidence]) -> Diagnosis:
    """gloo aborts at a mismatch with one of DDP's calls, before Flight Recorder is copied."""
    apart = [rank for rank in ranks if not stalls.in_backward(rank)]
    calling = all("/torch/distributed/" in rank.stack for rank in apart)
    if diagnosis.cause != Cause.COLLECTIVE_MISMATCH or not calling:
        return diagnosis
    if not 0 < 2 * len(apart) < len(ranks):
        return diagnosis
    note = f"{wording.located(apart)} called a collective while the others were in a backward"
    culprits = [rank.rank for rank in apart]
    return replace(diagnosis, culprits=culprits, details=[note, *diagnosis.details])


def _judge_finished(
    case: CaseEvidence, streams: Sequence[Stream], ranks: dict[int, RankEvidence]
) -> Diagnosis:
    """Every rank exited 0, which is not yet to say that the job was sound."""
    # Flight Recorder's copies are too coarse to fail a job that worked.
    calls = [s for s in streams if next(iter(s.operations.values()))[0].source == CALLS]
    if mismatches := list(mismatches_of(calls)):
        return _blame_mismatches(case, mismatches, ranks, [])
    # A script may catch the error from its last collective and exit as if all were well.
    swallowed = {
        evidence.rank
        for evidence in case.ranks
        for operation in [op for op in evidence.operations if op.source == CALLS][-1:]
        if operation.failed
    }
    waits = waits_of(calls, case.ranks, swallowed)
    if roots := roots_of(waits):
        return stalls.blame_roots(case, waits, [ranks[rank] for rank in sorted(roots)])
    for launcher in case.launchers:
        if launcher.exit_code != 0:
            phase = Phase.TEARDOWN if ranks else Phase.LAUNCH
            return replace(blame_launcher(launcher), phase=phase)
    return Diagnosis(status=Status.PASSED, warnings=list(_unseen(case)))


def _unseen(case: CaseEvidence) -> Iterator[str]:
    """A user's job can exit 0 without having shown anything."""
    sizes = [rank.world_size for rank in case.ranks if rank.world_size is not None]
    if not any(sizes) and (sizes or not case.ranks):
        yield "the job never made a process group, so nothing between ranks was tested"
    elif len(sizes) > max(sizes, default=0):
        yield f"its {len(sizes)} ranks ran as separate jobs, of at most {max(sizes)}"
    elif absent := set(range(max(sizes, default=0))) - {rank.rank for rank in case.ranks}:
        yield f"{wording.ranks_named(absent)} of {max(sizes)} ran out of sight, and went unjudged"


def _judge_skip(
    case: CaseEvidence,
    skipped: Sequence[RankEvidence],
    waits: Sequence[Wait],
    victims: Collection[int],
) -> Diagnosis:
    """A skip excuses the ranks that it leaves waiting, and no others."""
    excused = {evidence.rank for evidence in skipped} | set(victims)
    while stranded := [
        wait
        for wait in waits
        if excused.intersection(wait.missing) and not excused.issuperset(wait.waiting)
    ]:
        excused.update(rank for wait in stranded for rank in wait.waiting)
    if stuck := [e for e in case.ranks if e.exit_code is None and e.rank not in excused]:
        held = [wait for wait in waits if excused.isdisjoint(wait.waiting)]
        rest = replace(case, ranks=[e for e in case.ranks if e.exit_code is not None or e in stuck])
        return _judge_waiting(rest, held, {e.rank: e for e in case.ranks}, {})
    reason = str(skipped[0].skipped)
    if len(skipped) < len(case.ranks):
        reason += f" (on {wording.located(skipped)})"
    return Diagnosis(status=Status.SKIPPED, message=reason)


def _judge_waiting(
    case: CaseEvidence,
    waits: Sequence[Wait],
    ranks: dict[int, RankEvidence],
    victims: dict[int, Fault],
) -> Diagnosis:
    if diagnosis := stalls.judge_stall(case, waits, ranks, victims):
        return diagnosis
    diagnosis = blame_faults(list(victims.values()), len(ranks))
    doubt = "the evidence doesn't show which rank, if any, was the cause"
    return replace(diagnosis, culprits=[], details=[*diagnosis.details, doubt])


def _hidden_exceptions(
    ranks: dict[int, RankEvidence], suspects: Collection[int], roots: Collection[int]
) -> Diagnosis | None:
    """Ranks that went astray because a handler, such as `finally`, called a collective."""
    faults = {}
    for rank in {*suspects, *roots} & ranks.keys():
        evidence = ranks[rank]
        calls = [op for op in evidence.operations if not op.source.startswith(FLIGHT_RECORDER)]
        for operation in calls[-1:] + [op for op in calls if not op.finished]:
            if operation.handling is not None:
                located = replace(evidence, where=operation.handling.where)
                fault = raised_fault(located, operation.handling)
                if not fault.secondary:
                    faults[rank] = fault, operation
    # A handler that every suspect is in explains no difference between them.
    if not faults or (suspects and faults.keys() >= set(suspects)):
        return None
    diagnosis = blame_faults([fault for fault, _ in faults.values()], len(ranks))
    name = next(iter(faults.values()))[1].name
    hidden = f"the exception was hidden: its handler called {name}, and hung"
    return replace(diagnosis, details=[hidden, *diagnosis.details])


def _blame_mismatches(
    case: CaseEvidence,
    mismatches: Sequence[Mismatch],
    ranks: dict[int, RankEvidence],
    faults: Sequence[Fault],
) -> Diagnosis:
    culprits = sorted({rank for mismatch in mismatches for rank in mismatch.minority})
    # Our own record of a call says more than Flight Recorder's.
    shown = min(mismatches, key=lambda m: (not m.minority, m.sides[0][0].source != CALLS))
    operation = shown.sides[0][0]
    place = f"collective #{operation.seq} of {wording.group_named(shown.stream.group)}"
    sides = [([ranks[rank] for rank in side], call) for call, side in reversed(shown.sides)]
    if shown.earlier:
        message = f"{wording.located(sides[0][0])} called something different before {place}"
    else:
        calls = [f"{wording.located(side)} called {wording.call_spelled(c)}" for side, c in sides]
        message = f"at {place}, {'; '.join(calls[-4:])}"
    details = [] if culprits else ["no majority says which of them is right"]
    others = [ranks[rank] for rank in sorted(shown.ranks - set(culprits))]
    details += wording.whereabouts([ranks[rank] for rank in culprits] + others)
    details += [
        f"rank {fault.evidence.rank} then {fault.what}" for fault in faults[:1] if not fault.error
    ]
    if faults:
        failure = faults[0].failure
    elif case.ending != Ending.EXIT:
        failure = Failure.HANG
    else:
        failure = (
            Failure.EXCEPTION if any(rank.error for rank in case.ranks) else Failure.WRONG_RESULT
        )
    # A rank that got through has moved on, so the phase is that of one that is still held.
    involved = [ranks[rank] for rank in culprits] + others
    phase = next((rank.phase for rank in involved if rank.phase != Phase.TEARDOWN), Phase.RUN)
    return Diagnosis(
        failure=failure,
        cause=Cause.COLLECTIVE_MISMATCH,
        phase=phase,
        culprits=culprits,
        message=message,
        details=details,
    )
