"""Verdicts on cases in which ranks were left waiting."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from harness.diagnosis import wording
from harness.diagnosis.faults import blame_launcher
from harness.diagnosis.waits import Wait, complete_waits, deadlock_minority, deadlocked, roots_of
from harness.model.causes import Cause
from harness.model.evidence import CALLS, FLIGHT_RECORDER, CaseEvidence, Diagnosis, RankEvidence
from harness.model.vocabulary import Backend, Ending, Failure, Phase, Status

_STOPPED = ("stopped", "tracing-stop")
_BUILDS = re.compile(r"/cpp_extension\.py:|/op_builder/")
_UNSEEN = "may be waiting in a collective that left no record; can't decide"
_ISSUES_COLLECTIVES = re.compile(r"/torch/(?:autograd|nn/parallel)/")


def judge_stall(
    case: CaseEvidence,
    waits: Sequence[Wait],
    ranks: dict[int, RankEvidence],
    victims: Collection[int],
) -> Diagnosis | None:
    """None when only victims have failed, and nothing shows of whom."""
    roots = [ranks[rank] for rank in sorted(roots_of(waits)) if rank in ranks]
    # A rank that is merely behind one that has gone is not to blame for it.
    if gone := [root for root in roots if root.exit_code is not None]:
        return blame_roots(case, waits, gone)
    stopped = [evidence for evidence in case.ranks if evidence.state in _STOPPED]
    if case.advancing and not stopped:
        message = f"still making progress after the timeout of {case.limit:g} s"
        advice = ["Raise --timeout if the job is meant to take this long."]
        return _hang(Cause.UNKNOWN, case.ranks[0].phase, [], message, case.ranks, advice)
    for launcher in case.launchers:
        if all(rank.phase == Phase.LAUNCH for rank in case.ranks if rank.host == launcher.host):
            return blame_launcher(launcher)
    certain = [*stopped, *(root for root in roots if not _may_wait_unseen(root, case))]
    if certain or len(roots) == 1:
        return blame_roots(case, waits, list({r.rank: r for r in certain or roots}.values()))
    if roots:
        message = f"{_never_entered(waits, [root.rank for root in roots])}, and {_UNSEEN}"
        return _hang(Cause.COLLECTIVE_TIMEOUT, roots[0].phase, [], message, roots)
    if unheard := sorted(roots_of(waits)):
        message = f"{_never_entered(waits, unheard)}, or left no record of it; can't decide"
        return _hang(Cause.COLLECTIVE_TIMEOUT, Phase.RUN, [], message, [])
    if victims:
        return None
    if complete := complete_waits(waits):
        return _blame_transport(case, complete, ranks)
    if cycle := deadlocked(waits):
        return _blame_deadlock(cycle, ranks)
    return _blame_idlers(case)


def cut_short(case: CaseEvidence, waits: Sequence[Wait]) -> Diagnosis:
    """Someone ended the job, perhaps because it had stopped. A moment's waits convict nobody."""
    details = wording.whereabouts(case.ranks)
    if roots := sorted(roots_of(waits)):
        details.insert(0, f"at that moment, others waited for {wording.ranks_named(roots)}")
    return Diagnosis(status=Status.INCOMPLETE, message="stopped before its end", details=details)


def with_locks(diagnosis: Diagnosis, case: CaseEvidence, locks: Sequence[str]) -> Diagnosis:
    """A hang in which ranks wait for a JIT build that nobody is running."""
    if diagnosis.failure != Failure.HANG:
        return diagnosis
    held = [rank for rank in case.ranks if rank.lock]
    message = f"{wording.located(held)} {_wait(held)} for the lock of a JIT build, {locks[0]}"
    # Its owner may be a rank that is stuck in the build itself.
    if any(_BUILDS.search(rank.stack) for rank in case.ranks if not rank.lock):
        return replace(diagnosis, details=[*diagnosis.details, message])
    return replace(
        diagnosis,
        cause=Cause.RANK_STUCK,
        culprits=[rank.rank for rank in held] if len(held) < len(case.ranks) else [],
        culprit_nodes=list(dict.fromkeys(rank.host for rank in held)),
        message=f"{message}, which is stale: no rank is building",
        details=wording.whereabouts(held),
        next=[f"Unless another job is building there, delete {' '.join(locks)} and run again."],
    )


def blame_roots(
    case: CaseEvidence, waits: Sequence[Wait], roots: Sequence[RankEvidence]
) -> Diagnosis:
    culprits = sorted(root.rank for root in roots)
    first = roots[0]
    direct = _waits_for(waits, [first.rank])
    waiting = {rank for wait in waits for rank in wait.waiting} - set(culprits)
    if direct:
        wait = direct[0]
        absent = [root for root in roots if root.rank in set(wait.missing)]
        action = "exited without entering" if first.exit_code is not None else "never entered"
        message = (
            f"{wording.located(absent)} {action} {_named(wait)}; "
            f"{wording.ranks_named(wait.waiting)} {_wait(wait.waiting)} there"
        )
        details = [_never_entered(waits, [root.rank]) for root in roots if root not in absent][:3]
        if behind := waiting - set(wait.waiting):
            details.append(f"{wording.ranks_named(behind)} {_wait(behind)} further down the chain")
    else:
        message, details = (
            f"{wording.located(roots)} {wording.verb(roots, 'is', 'are')} stopped",
            [],
        )
    details = [*wording.whereabouts(roots), *_conditions(case, roots), *details]
    if first.exit_code is not None:
        phase = Phase.RUN if first.phase == Phase.TEARDOWN else first.phase
        return Diagnosis(
            failure=Failure.CRASH,
            cause=Cause.RANK_EXITED,
            phase=phase,
            culprits=culprits,
            message=message,
            details=details,
        )
    details += wording.whereabouts([rank for rank in case.ranks if rank.rank in waiting], most=2)
    return Diagnosis(
        failure=Failure.HANG,
        cause=Cause.RANK_STUCK,
        phase=first.phase,
        culprits=culprits,
        message=message,
        details=details,
    )


def _conditions(case: CaseEvidence, roots: Sequence[RankEvidence]) -> list[str]:
    conditions: dict[str, list[int]] = {}
    for root in roots:
        if root.state in _STOPPED:
            condition = "stopped, by SIGSTOP or a debugger"
        elif root.state == "disk-sleep":
            condition = "blocked in the kernel, on a disk or a driver"
        elif _behind_a_kernel(root):
            condition = "waiting for a GPU that is stuck in an earlier kernel"
        elif root.busy and case.ending == Ending.TIMEOUT:
            condition = f"still computing at the timeout of {case.limit:g} s"
        elif not root.responsive:
            condition = "holding the GIL"
        else:
            continue
        conditions.setdefault(condition, []).append(root.rank)
    return [
        f"{wording.ranks_named(ranks)} {wording.verb(ranks, 'is', 'are')} {condition}"
        for condition, ranks in conditions.items()
    ]


def _blame_transport(
    case: CaseEvidence, complete: Sequence[Wait], ranks: dict[int, RankEvidence]
) -> Diagnosis:
    wait = min(complete, key=lambda wait: wait.operation.source != CALLS)
    held = [ranks[rank] for rank in wait.waiting]
    if not wait.stream.members:
        message = f"{wording.located(held)} {_wait(held)} in {_named(wait)}, for ranks unknown"
        return _hang(Cause.UNKNOWN, held[0].phase, [], message, case.ranks)
    transport = ", ".join(case.transports) or (
        "TCP" if case.backend == Backend.GLOO else "not logged"
    )
    suspicion = f"suspect the transport ({case.backend} over {transport})"
    if case.backend != Backend.GLOO:
        suspicion += ", or a GPU stuck in an earlier kernel"
    entered = "every member"
    if wait.stream.point_to_point:
        entered = f"both ends, {wording.ranks_named(sorted(wait.stream.members))},"
    message = f"{entered} entered {_named(wait)}, and it never finished; {suspicion}"
    cause = (
        Cause.RENDEZVOUS
        if wait.operation.name == "init_process_group"
        else Cause.COLLECTIVE_TIMEOUT
    )
    return _hang(cause, held[0].phase, [], message, held)


def _blame_deadlock(cycle: Sequence[Wait], ranks: dict[int, RankEvidence]) -> Diagnosis:
    culprits = deadlock_minority(cycle) or _missing_from_backward(cycle, ranks)
    distinct = {frozenset(wait.missing): wait for wait in sorted(cycle, key=_ours_last)}
    lines = [
        f"{wording.ranks_named(wait.waiting)} {_wait(wait.waiting)} in {_named(wait)} "
        f"for {wording.ranks_named(wait.missing)}"
        for wait in distinct.values()
    ]
    involved = culprits or sorted({rank for wait in cycle for rank in wait.missing})
    held = [ranks[rank] for rank in involved if rank in ranks]
    message = f"deadlock: {'; '.join(lines[:3])}"
    diagnosis = _hang(Cause.COLLECTIVE_MISMATCH, held[0].phase, culprits, message, held)
    doubt = [] if culprits else ["the evidence doesn't say which of them has the order wrong"]
    return replace(diagnosis, details=[*doubt, *diagnosis.details])


def _missing_from_backward(cycle: Sequence[Wait], ranks: dict[int, RankEvidence]) -> list[int]:
    """Where the other ranks sit with one side in a backward, the other side skipped it.

    Anywhere else their company decides nothing: a rank that skips a small group's collective is
    the one that catches up with them.
    """
    waits: dict[frozenset[int], list[Wait]] = defaultdict(list)
    for wait in cycle:
        waits[frozenset(wait.missing)].append(wait)
    waiting = {side: {rank for wait in own for rank in wait.waiting} for side, own in waits.items()}
    sides = sorted(waits, key=lambda side: -len(waiting[side]))
    if len(sides) != 2 or len(waiting[sides[0]]) == len(waiting[sides[1]]):
        return []
    operations = [wait.operation for wait in waits[sides[0]]]
    # On a GPU the ranks have left the backward. DDP's calls, from C++, show no reduce op.
    by_ddp = all(op.name == "all_reduce" and op.dtype and not op.detail for op in operations)
    skipped = by_ddp or all(in_backward(ranks[rank]) for rank in waiting[sides[0]])
    return sorted(sides[0]) if skipped else []


def in_backward(evidence: RankEvidence) -> bool:
    return "/torch/autograd/" in evidence.stack


def _blame_idlers(case: CaseEvidence) -> Diagnosis:
    """Nobody is in a collective that we know of."""
    alive = [evidence for evidence in case.ranks if evidence.exit_code is None]
    alive = [evidence for evidence in alive if evidence.phase != Phase.LAUNCH] or alive
    if not alive:
        message = "the launcher ended the ranks, and nothing shows why"
        return Diagnosis(
            failure=Failure.CRASH, cause=Cause.KILLED, phase=case.ranks[0].phase, message=message
        )
    held_up = "still busy at the timeout of" if case.ending == Ending.TIMEOUT else "idle for"
    message = (
        f"{wording.located(alive)} {wording.verb(alive, 'was', 'were')} {held_up} "
        f"{case.limit:g} s, and in no collective"
    )
    if len(alive) == len(case.ranks) > 1:
        return _hang(Cause.UNKNOWN, alive[0].phase, [], f"{message}; no rank stands out", alive)
    if len(alive) > 1 and any(_may_wait_unseen(rank, case) for rank in alive):
        return _hang(Cause.UNKNOWN, alive[0].phase, [], f"{message}, or {_UNSEEN}", alive)
    diagnosis = _hang(
        Cause.RANK_STUCK, alive[0].phase, [rank.rank for rank in alive], message, alive
    )
    return replace(diagnosis, details=[*diagnosis.details, *_conditions(case, alive)])


def _hang(
    cause: Cause,
    phase: str,
    culprits: list[int],
    message: str,
    shown: Sequence[RankEvidence],
    advice: Sequence[str] = (),
) -> Diagnosis:
    details = wording.whereabouts(shown)
    return Diagnosis(
        failure=Failure.HANG,
        cause=cause,
        phase=phase,
        culprits=culprits,
        message=message,
        details=details,
        next=list(advice),
    )


def _waits_for(waits: Sequence[Wait], ranks: Collection[int]) -> list[Wait]:
    found = [wait for wait in waits if not set(ranks).isdisjoint(wait.missing)]
    return sorted(found, key=_ours_last, reverse=True)


def _never_entered(waits: Sequence[Wait], ranks: Collection[int]) -> str:
    direct = _waits_for(waits, ranks)
    place = f"never entered {_named(direct[0])}" if direct else "can't go on"
    return f"{wording.ranks_named(ranks)} {place}"


def _ours_last(wait: Wait) -> tuple[bool, int]:
    return not wait.operation.source.startswith(FLIGHT_RECORDER), len(wait.waiting)


def _named(wait: Wait) -> str:
    return wording.operation_named(wait.operation, wait.stream.group)


def _wait(subjects: Collection[object]) -> str:
    return wording.verb(subjects, "waits", "wait")


def _behind_a_kernel(evidence: RankEvidence) -> bool:
    return any(operation.queued for operation in evidence.operations)


def _may_wait_unseen(evidence: RankEvidence, case: CaseEvidence) -> bool:
    """Whether a rank that is in no collective on record could be a victim all the same."""
    top = evidence.stack.partition("\n")[0]
    # A kernel may be another library's collective.
    if "/torch/distributed/" in top or _behind_a_kernel(evidence):
        return True
    spinning = evidence.busy and case.backend == Backend.NCCL
    return evidence.partly_recorded and (spinning or bool(_ISSUES_COLLECTIVES.search(top)))
