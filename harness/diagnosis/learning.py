"""Faults that a training job runs on through: a pure function of what its hooks saw.

It needs no baseline, and holds for a job that is still running.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from harness.diagnosis.stragglers import lateness
from harness.diagnosis.wording import ranks_named, verb
from harness.model.causes import Cause
from harness.model.evidence import Diagnosis, RankEvidence
from harness.model.learning import GRAD_NORM, Learning, NonFinite, Replica, Role
from harness.model.vocabulary import Failure, Phase, Status
from harness.text import plural

Ranks = Mapping[int, Learning]
Item = TypeVar("Item")

# Copies that are not kept equal by a collective may differ by their kernels' rounding.
_ROUNDING = 1e-5
_FEWEST_BATCHES = 2
_MOST_NAMED = 4
# Roles of one rank take turns within these.
_PASS = {Role.OUTPUT: Role.INPUT, Role.GRADIENT: Role.BACKWARD}


@dataclass(frozen=True)
class Review:
    fault: Diagnosis | None = None
    warnings: list[str] = field(default_factory=list)
    stragglers: list[int] = field(default_factory=list)
    delays: dict[int, float] = field(default_factory=dict)


def review(evidence: Sequence[RankEvidence]) -> Review:
    seen = {rank.rank: rank.learning for rank in evidence if rank.learning}
    ranks = {rank: learning for rank, learning in seen.items() if learning.model}
    teams = _grouped(ranks, _same_work)
    late = {rank: item for team in teams for rank, item in lateness(team).items()}
    slow = {rank: item.warning for rank, item in late.items() if item.warning}
    # A NaN on one rank also parts the replicas, and parted replicas may end in a NaN.
    faults = [*_non_finite(seen), *_unlike_settings(teams), *_drift(ranks)]
    ordered = [fault for _, fault in sorted(faults, key=lambda item: item[0])]
    first = ordered[0] if ordered else None
    if first and ordered[1:]:
        first = replace(first, details=[*first.details, f"and {ordered[1].message}"])
    warnings = [*slow.values(), *_parameters(teams), *_same_batches(ranks), *_gaps(seen)]
    return Review(first, warnings, list(slow), {rank: item.delay for rank, item in late.items()})


def reviewed(diagnosis: Diagnosis, evidence: Sequence[RankEvidence]) -> Diagnosis:
    """The verdict on how a job ended, with what happened inside it."""
    found = review(evidence)
    warnings = [*diagnosis.warnings, *found.warnings]
    if found.fault and diagnosis.status == Status.FAILED:
        diagnosis = replace(diagnosis, details=[*diagnosis.details, found.fault.message])
    elif found.fault:
        diagnosis = found.fault
    return replace(diagnosis, warnings=warnings, stragglers=found.stragglers, delays=found.delays)


def _same_work(rank: int, seen: Learning) -> Hashable:
    """Stages of a pipeline may have like names for their parameters, and unlike work."""
    return seen.model, (seen.data_group or rank) if seen.pipelined else None


def _grouped(
    ranks: Mapping[int, Item], key: Callable[[int, Item], Hashable]
) -> list[dict[int, Item]]:
    """The largest group first. A key of None leaves a rank out."""
    groups: dict[Hashable, dict[int, Item]] = defaultdict(dict)
    for rank, item in ranks.items():
        if (found := key(rank, item)) is not None:
            groups[found][rank] = item
    return sorted(groups.values(), key=len, reverse=True)


def _minority(camps: Sequence[Mapping[int, object]]) -> list[int]:
    """Nobody, when the two largest camps are of one size."""
    tied = len(camps[0]) == len(camps[1])
    return [] if tied else sorted(rank for camp in camps[1:] for rank in camp)


def _fault(cause: Cause, culprits: list[int], message: str, *details: str) -> Diagnosis:
    return Diagnosis(
        failure=Failure.WRONG_RESULT,
        cause=cause,
        phase=Phase.RUN,
        culprits=culprits,
        message=message,
        details=list(filter(None, details)),
        next=cause.live_advice,
    )


def _non_finite(ranks: Ranks) -> Iterator[tuple[int, Diagnosis]]:
    found = {rank: seen.non_finite for rank, seen in ranks.items() if seen.non_finite}
    if not found:
        return
    pipelined = any(seen.pipelined for seen in ranks.values())

    def when(rank: int) -> tuple[int, ...]:
        born = found[rank]
        turn = list(Role).index(_PASS.get(born.role, born.role))
        if pipelined:  # Activations go up the ranks, and gradients come down.
            return born.step, turn, -rank if born.role in (Role.BACKWARD, Role.GRADIENT) else rank
        return born.step, born.backwards, turn, born.position

    earliest = min(map(when, found))
    first = sorted(rank for rank in found if when(rank) == earliest)
    born = found[first[0]]
    shared = len(first) == len(ranks) > 1
    unplaced = shared and born.role in (Role.REDUCED, Role.PARAMETER)
    later = [rank for rank in found if rank not in first]
    yield (
        born.step,
        _fault(
            Cause.NUMERICAL,
            [] if unplaced else first,
            f"{born.value} at step {born.step} on {ranks_named(first)}, born {_birthplace(born)}",
            "every rank had it by then, so none can be singled out" * unplaced,
            f"it then spread to {ranks_named(later)}" if later else "",
        ),
    )


def _birthplace(born: NonFinite) -> str:
    module = f"module {born.module}" if born.module else "the model's own forward"
    if born.role == Role.INPUT:
        return "in the batch that the model was given" + f", which reached {module}" * bool(
            born.module
        )
    if born.role == Role.OUTPUT:
        return f"in the output of {module}"
    if born.role == Role.LOSS:
        return "in the loss, as from its targets; no module's output had it"
    if born.role == Role.BACKWARD:
        return f"in the backward pass of {'the loss' if born.module is None else module}"
    owner = f" of {module}" if born.module else ""
    if born.role == Role.PARAMETER:
        return f"in the optimizer's update of the parameters{owner}"
    return f"in the gradients{owner}"


def _unlike_settings(teams: list[dict[int, Learning]]) -> Iterator[tuple[int, Diagnosis]]:
    """Sharded ranks have no replicas to part, and a ZeRO rank shares its wrong update."""
    for team in teams:
        for ranks in _grouped(team, lambda _, seen: _trained_with(seen)):
            curves = {rank: seen.settings.by_step() for rank, seen in ranks.items()}
            for step in sorted(set.intersection(*map(set, curves.values()))):
                now = {rank: curve[step] for rank, curve in curves.items()}
                camps = _grouped(now, lambda _, settings: settings[0])
                if len(camps) > 1 and len({len(rates) for _, rates in now.values()}) == 1:
                    yield step, _settings_fault(step, camps)
                    break


def _trained_with(seen: Learning) -> Hashable:
    if seen.data_group or seen.sharded:
        return True
    return next((_twins(seen, item) for item in seen.replicas if not item.group), None)


def _settings_fault(step: int, camps: list[dict[int, list]]) -> Diagnosis:
    usual, odd = (next(iter(camp.values()))[1] for camp in camps[:2])
    what = "other optimizer settings, such as weight decay or momentum, than"
    for ours, theirs in zip(odd, usual, strict=True):
        if ours != theirs:
            what = f"a learning rate of {ours:.6g}, against {theirs:.6g} on"
            break
    message = (
        f"at step {step}, {ranks_named(camps[1])} {verb(camps[1], 'has', 'have')} {what} "
        f"{ranks_named(camps[0])}"
    )
    return _fault(Cause.REPLICA_DRIFT, _minority(camps), message)


def _twins(seen: Learning, replica: Replica) -> Hashable:
    """With no library to say so, ranks are replicas if they start alike and get one gradient."""
    start, norms = replica.history.by_step().get(0), seen.curves.get(GRAD_NORM)
    if start and norms and norms.values and norms.values[0] and not seen.sharded:
        return seen.model, start[0], norms.steps[0], norms.values[0]
    return None


def _drift(ranks: Ranks) -> Iterator[tuple[int, Diagnosis]]:
    families: dict[Hashable, dict[int, Replica]] = defaultdict(dict)
    for rank, seen in ranks.items():
        for replica in seen.replicas:
            if key := (seen.model, replica.group) if replica.group else _twins(seen, replica):
                families[key][rank] = replica
    for family in families.values():
        exact = all(replica.exact for replica in family.values()) or (
            not any(replica.group for replica in family.values())
            and _one_gradient([ranks[rank] for rank in family])
        )
        histories = {rank: replica.history.by_step() for rank, replica in family.items()}
        parted = None
        # Replicas that meet again, as in local SGD, were meant to part.
        for step in sorted(set.intersection(*map(set, histories.values())) - {0}):
            camps = _camps({rank: history[step] for rank, history in histories.items()}, exact)
            if len(camps) == 1 and parted:
                break
            if len(camps) > 1 and not parted:
                parted = step, camps
        else:
            if parted:
                yield parted[0], _drift_fault(*parted, family)


def _one_gradient(twins: list[Learning]) -> bool:
    """Then a collective gives it to them, and no rounding of their own can part them."""
    norms = [seen.curves[GRAD_NORM].by_step() for seen in twins]
    steps = set.intersection(*map(set, norms))
    return all(len({curve[step] for curve in norms}) == 1 for step in steps)


def _camps(states: dict[int, list[float]], exact: bool) -> list[dict[int, list[float]]]:
    norms = [norm for _, norm in states.values()]
    if not exact and math.isclose(min(norms), max(norms), rel_tol=_ROUNDING):
        return [states]
    return _grouped(states, lambda _, state: state[0])


def _drift_fault(step: int, camps: list[dict], family: dict[int, Replica]) -> Diagnosis:
    culprits = _minority(camps)
    usual, odd = (family[next(iter(camp))] for camp in camps[:2])
    before = max((other for other in usual.history.steps if other < step), default=0)
    when = f"at step {step}" if before == step - 1 else f"between steps {before + 1} and {step}"
    if culprits:
        who = f"{ranks_named(culprits)} {verb(culprits, 'differs', 'differ')} from "
        who += ranks_named(camps[0])
    else:
        who = f"{ranks_named(family)} hold {len(camps)} different copies, with no majority"
    names = [name for name, value in usual.latest.items() if odd.latest.get(name) != value]
    comparable = names and usual.history.steps[-1] == odd.history.steps[-1]
    detail = f"by step {usual.history.steps[-1]} they differ in {_listed(names, 'parameter')}"
    message = f"data-parallel replicas drifted apart {when}: {who}"
    return _fault(Cause.REPLICA_DRIFT, culprits, message, detail if comparable else "")


def _parameters(teams: list[dict[int, Learning]]) -> Iterator[str]:
    for team in teams:
        # A parameter has moved if any rank's shard of it has.
        lists = [seen.unmoved or [] for seen in team.values()]
        everywhere = set.intersection(*map(set, lists))
        if unmoved := [name for name in lists[0] if name in everywhere]:
            yield f"never moved: {_listed(unmoved, 'trainable parameter')}"
        if thawed := [*dict.fromkeys(name for seen in team.values() for name in seen.thawed)]:
            yield f"moved though requires_grad is off: {_listed(thawed, 'frozen parameter')}"


def _same_batches(ranks: Ranks) -> Iterator[str]:
    def batches(_: int, seen: Learning) -> Hashable:
        peers = seen.data_group or (not seen.sharded and _trained_with(seen))
        return (peers, *seen.batches) if peers and len(seen.batches) >= _FEWEST_BATCHES else None

    for alike in _grouped(ranks, batches)[:_MOST_NAMED]:
        if len(alike) > 1:
            yield (
                f"{ranks_named(alike)} see the same batches, so the job learns from less data than "
                "it computes on. Give each a shard, as DistributedSampler does."
            )


def _gaps(ranks: Ranks) -> Iterator[str]:
    """What went unseen."""
    if not ranks:
        return
    if all(seen.steps == seen.skipped > 0 for seen in ranks.values()):
        yield "the loss scaler skipped every step, so the job learned nothing"
    for name in sorted(set.intersection(*(set(seen.unmatched) for seen in ranks.values()))):
        yield f"--metric {name} matched no number in what the ranks printed"
    for failed in _grouped(ranks, lambda _, seen: tuple(seen.errors) or None)[:_MOST_NAMED]:
        errors = "; ".join(next(iter(failed.values())).errors)
        yield f"a hook of rankcheck failed on {ranks_named(failed)}, and saw no more: {errors}"


def _listed(names: Sequence[str], noun: str) -> str:
    more = ", ..." * (len(names) > _MOST_NAMED)
    return f"{plural(len(names), noun)} ({', '.join(names[:_MOST_NAMED])}{more})"
