"""For --diverge: the first tensor that differs between two stacks by more than rounding.

Rounding grows from step to step, so no fixed tolerance would do. A tensor diverges when its
difference is beyond the precision's own, and is a jump from all that came before.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.comparison.sides import Pair, Side
from harness.model.learning import Fingerprints, Role, fingerprints_from_json
from harness.model.vocabulary import Word
from harness.results.curves import fingerprints_file

_JUMP = 10
_OF_OWN_LAUNCHES = 4
_MOST_LAUNCHES = 3
_GRADIENTS = (Role.GRADIENT, Role.REDUCED)
_FORWARD = (Role.INPUT, Role.OUTPUT, Role.LOSS)


class Likeness(Word):
    IDENTICAL = "bit-identical"
    ROUNDING = "within rounding"
    DIVERGED = "diverged"
    UNKNOWN = "not compared"


@dataclass(frozen=True)
class Divergence:
    """An entry of `divergences` in `compare --json`."""

    case: str
    stack: str
    step: int
    module: str  # as in named_modules(); empty for the model itself
    tensor: Role
    rank: int
    baseline: str
    difference: float  # as a share of the tensor's norm
    after_step: int  # the last that was compared before it

    @property
    def what(self) -> str:
        owner = f"module {self.module}" if self.module else "the model"
        return f"{self.tensor.replace('-', ' ')} of {owner}"


@dataclass(frozen=True)
class Tensors:
    """How one case's tensors compare on two stacks."""

    case: str
    stack: str
    baseline: str
    likeness: Likeness
    steps: int = 0  # that were compared
    largest: float = 0.0  # difference that was taken for rounding
    divergence: Divergence | None = None

    @property
    def sentence(self) -> str:
        sides = f"{self.case} on {self.stack} against {self.baseline}"
        if found := self.divergence:
            size = _percent(found.difference) if found.difference < math.inf else "all"
            when = f"at step {found.step}"
            if found.after_step < found.step - 1:
                when += f" (the last compared before it was {found.after_step})"
            return f"{sides}: diverges {when}, in the {found.what} on rank {found.rank}, by {size}"
        if self.likeness == Likeness.UNKNOWN:
            return f"{sides}: no tensor was compared, since the stacks recorded none in common"
        grown = f", which reached {_percent(self.largest)}" * (self.likeness == Likeness.ROUNDING)
        return f"{sides}: {self.likeness}{grown}, in the {self.steps:,} steps compared"


class _Place(NamedTuple):
    step: int
    order: tuple[int, ...]
    role: Role
    module: str


class _Error(NamedTuple):
    """As shares of the tensor's norm."""

    norm: float
    whole: float  # the norm of the difference, as the projections estimate it
    size: int = 0
    rank: int = 0


@dataclass
class _Errors:
    """Between two launches: of each tensor that differs, on the rank where it differs most."""

    found: dict[_Place, _Error] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)
    moved: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by step
    epsilon: float = 0.0


def compare_tensors(pairs: list[Pair]) -> list[Tensors]:
    asked = [pair for pair in pairs if _asked(pair.baseline) and _asked(pair.candidate)]
    return [_of_case(pair, case) for pair in asked for case in pair.cases]


def _asked(side: Side) -> bool:
    if side.run.manifest.request.get("hooks", {}).get("diverge"):
        return True
    return any(_launches(side, case) for case, o in side.outcomes.items() if o.telling.digests)


def _launches(side: Side, case: str) -> list[dict[int, Path]]:
    """Each one's files, by rank. A launch that failed has them too."""
    outcome, found = side.outcomes.get(case), []
    for attempt in outcome.attempts if outcome else ():
        folder = side.run.path / (attempt.evidence or "")
        files = {rank: folder / fingerprints_file(rank) for rank in range(attempt.ranks)}
        found.append({rank: file for rank, file in files.items() if file.is_file()})
    return [files for files in found if files][:_MOST_LAUNCHES]


def _of_case(pair: Pair, case: str) -> Tensors:
    names = case, pair.candidate.label, pair.baseline.label
    old, new = _launches(pair.baseline, case), _launches(pair.candidate, case)
    own = _errors(old[0], old[1]) if old[1:] else _Errors()
    result = Tensors(*names, Likeness.UNKNOWN)
    for launch in new if old else ():
        errors = _errors(old[0], launch)
        if place := _first_jump(errors, own):
            error = errors.found[place]
            before = max((step for step in errors.steps if step < place.step), default=0)
            # A norm is exact, where the projections only estimate.
            size = error.norm if error.whole < 3 * error.norm else error.whole
            found = Divergence(
                *names[:2], place.step, place.module, place.role, error.rank, names[2], size, before
            )
            return Tensors(*names, Likeness.DIVERGED, len(errors.steps), divergence=found)
        if errors.steps and result.likeness != Likeness.ROUNDING:
            likeness = Likeness.ROUNDING if errors.found else Likeness.IDENTICAL
            largest = max((max(error[:2]) for error in errors.found.values()), default=0.0)
            result = Tensors(*names, likeness, len(errors.steps), largest)
    return result


def _errors(old: dict[int, Path], new: dict[int, Path]) -> _Errors:
    errors = _Errors()
    for rank in sorted(old.keys() & new.keys()):
        try:
            ours, theirs = (
                fingerprints_from_json(json.loads(s[rank].read_bytes())) for s in (old, new)
            )
        except (OSError, ValueError, KeyError, TypeError):
            return _Errors()
        errors.epsilon = max(errors.epsilon, ours.epsilon, theirs.epsilon)
        start = {}
        for place, a, b in _paired_rows(ours, theirs, rank):
            errors.steps.add(place.step)
            if place.role == Role.INITIAL:
                start[place.module] = a
            elif place.role == Role.PARAMETER and place.module in start:
                moved = _error(start[place.module], a)
                errors.moved[place.step] = max(errors.moved[place.step], min(moved.whole, 1.0))
            if a[1:3] != b[1:3] or (not math.isclose(a[3], b[3], rel_tol=1e-5) and a[3] < math.inf):
                error, known = _error(a, b)._replace(rank=rank), errors.found.get(place)
                if known is None or max(error[:2]) > 2 * max(known[:2]):
                    errors.found[place] = error
    return errors


def _paired_rows(
    old: Fingerprints, new: Fingerprints, rank: int
) -> Iterator[tuple[_Place, list[float], list[float]]]:
    theirs = new.rows.by_step()
    for step, rows in old.rows.by_step().items():
        others = {tuple(new.tensors[row[0]]): row for row in theirs.get(step, ())}
        for position, row in enumerate(rows):
            name, module = old.tensors[row[0]]
            role, other = Role(name), others.get((name, module))
            # Libraries may pad or divide a tensor otherwise, and then it can't be compared.
            if other and (other[1] == row[1] or role == Role.INPUT):
                order: tuple[int, ...] = (position,)
                if old.pipelined:  # Activations go up the ranks, and gradients come down.
                    turn = list(Role).index(Role.INPUT if role in _FORWARD else role)
                    order = turn, -rank if role == Role.GRADIENT else rank, position
                yield _Place(step, order, role, module), row, other


def _error(old: list[float], new: list[float]) -> _Error:
    size, finite = int(old[1]), [all(map(math.isfinite, row)) for row in (old, new)]
    if not any(finite):  # A mask, or a gradient that overflowed on both.
        return _Error(0.0, 0.0, size)
    if not all(finite) or old[1] != new[1]:
        return _Error(math.inf, math.inf, size)
    scale = max(old[3], new[3], math.ulp(0.0))
    whole = math.dist(old[4:], new[4:]) / math.sqrt(len(old[4:]))
    return _Error(abs(old[3] - new[3]) / scale, whole / scale, size)


def _first_jump(errors: _Errors, own: _Errors) -> _Place | None:
    """`own` is between two of the baseline's launches."""
    worst: dict[bool, _Error] = defaultdict(lambda: _Error(0.0, 0.0))  # by whether of gradients
    unsteady: dict[bool, float] = defaultdict(float)
    own_left = sorted(own.found, reverse=True)
    for place in sorted(errors.found):
        while own_left and own_left[-1].step <= place.step:
            kind = (earlier := own_left.pop()).role in _GRADIENTS
            unsteady[kind] = max(unsteady[kind], *own.found[earlier][:2])
        error, gradient = errors.found[place], place.role in _GRADIENTS
        limits = _limits(place, error.size, errors, worst[False], worst[True])
        beyond = zip(error[:2], limits, strict=True)
        if any(by > max(limit, _OF_OWN_LAUNCHES * unsteady[gradient]) for by, limit in beyond):
            return place
        so_far = worst[gradient]
        worst[gradient] = _Error(max(so_far.norm, error.norm), max(so_far.whole, error.whole))
    return None


def _limits(
    place: _Place, size: int, errors: _Errors, values: _Error, gradients: _Error
) -> tuple[float, float]:
    """What rounding explains, given the worst differences so far in values and in gradients."""
    epsilon = errors.epsilon
    # Rounding averages out of a large tensor's norm, so that shows a small change of scale.
    norm, whole = epsilon * (0.5 + 2 / math.sqrt(size)), 8 * epsilon
    if place.role == Role.PARAMETER:
        # Adam's update has the gradient's sign, which rounding flips where that is near 0.
        update = errors.moved[place.step] * (1e-3 + 4 * math.sqrt(gradients.whole))
        return max(norm, 5e-6) + update + 2 * values.whole, max(
            whole, 5e-6
        ) + update + 2 * values.whole
    norm, whole = max(norm, 1e-4), max(whole, 3e-4)
    if place.role in _GRADIENTS:
        norm, whole = 2 * norm, 3 * whole
        if values.whole:  # One ReLU that rounds to the other side changes a gradient far more.
            norm, whole = max(norm, 5e-3), max(whole, 3e-2)
        values = _Error(max(values.norm, gradients.norm), max(values.whole, gradients.whole))
    blur = values.whole * min(1.0, 8 / math.sqrt(size))
    return max(norm, _JUMP * values.norm, blur), max(whole, _JUMP * values.whole)


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"
