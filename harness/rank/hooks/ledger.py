"""What each step came to: its loss and gradient norm, and whether a scaler skipped it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from harness.model.learning import GRAD_NORM, LOSS, NonFinite, Role
from harness.rank.hooks.births import Births, Seen, birth
from harness.rank.hooks.tensors import Number, Readback
from harness.rank.hooks.thinning import Thinned

#: Of a part of the gradient, with its module and the number of like shards.
Norm = tuple[Number, str | None, int]

# By then a scale that began at 2**32 is far below 1.
_MOST_SKIPS = 50
_FORWARD, _BACKWARD = (Role.INPUT, Role.OUTPUT), (Role.BACKWARD, Role.GRADIENT)


@dataclass
class Step:
    losses: list[tuple[Tensor, float]] = field(default_factory=list)  # each with its weight
    norms: list[Norm] = field(default_factory=list)
    settings: list[list[Any]] = field(default_factory=list)
    optimizers: set[int] = field(default_factory=set)  # that have stepped
    scaled: bool = False
    passes: int = 0

    def add(self, later: Step) -> None:
        self.losses += later.losses
        self.norms += later.norms
        self.settings += later.settings
        self.optimizers |= later.optimizers
        self.scaled |= later.scaled
        self.passes += later.passes


class Ledger:
    """On a GPU it is a step or two behind the job."""

    def __init__(self, readback: Readback, births: Births) -> None:
        self._readback, self._births = readback, births
        self._skips_running = 0
        self.steps = self.skipped = 0
        self.curves = {LOSS: Thinned(), GRAD_NORM: Thinned()}
        self.sharded = False
        self.non_finite: NonFinite | None = None

    def close(self, step: Step, number: int, whole: bool) -> None:
        values = [loss for loss, _ in step.losses] + [norm for norm, _, _ in step.norms]
        here = all(not isinstance(value, Tensor) or value.is_cpu for value in values)
        if here:
            values = [float(value) for value in values]
        sound = (
            here
            and all(map(math.isfinite, values))
            and all(x >= 0 for x in values[len(step.losses) :])
        )
        seen, largest = self._births.take(sound or bool(self.non_finite)) or ([], [])
        self._readback.later(values + largest, partial(self.record, number, step, whole, seen))

    def record(
        self, number: int, step: Step, whole: bool, seen: list[Seen], values: list[float]
    ) -> None:
        losses, values = values[: len(step.losses)], values[len(step.losses) :]
        norms, values = values[: len(step.norms)], values[len(step.norms) :]
        loss = sum(x * weight for x, (_, weight) in zip(losses, step.losses, strict=True))
        squares = (x * x * count for x, (_, _, count) in zip(norms, step.norms, strict=True))
        norm = math.nan if any(x < 0 for x in norms) else math.sqrt(sum(squares))
        skipped = step.scaled and not math.isfinite(norm)
        self._skips_running = self._skips_running + 1 if skipped else 0
        unhandled = not math.isfinite(norm) and (not skipped or self._skips_running >= _MOST_SKIPS)
        if (math.isnan(loss) or unhandled) and not self.non_finite:
            self.non_finite = _born(number, step, losses, norms, seen, values)
        if whole:
            self.steps, self.skipped = number, self.skipped + skipped
            self.sharded |= any(count > 1 for _, _, count in step.norms)
            for name, value, parts in ((LOSS, loss, losses), (GRAD_NORM, norm, norms)):
                if parts and math.isfinite(value):
                    self.curves[name].add(number, value)


def _born(
    number: int,
    step: Step,
    losses: list[float],
    norms: list[float],
    seen: list[Seen],
    values: list[float],
) -> NonFinite:
    def word(value: float) -> str:
        return "inf" if math.isinf(value) else "NaN"

    bad = next((index for index, loss in enumerate(losses) if not math.isfinite(loss)), None)
    forward = birth(number, seen, values, _FORWARD) if bad is not None or not losses else None
    if bad is not None and not forward:
        forward = NonFinite(number, Role.LOSS, None, word(losses[bad]), bad)
    # Under a scaler, gradients overflow as a matter of course.
    backward = None if step.scaled and forward else birth(number, seen, values, _BACKWARD)
    if found := min(filter(None, (forward, backward)), key=lambda b: b.backwards, default=None):
        return found
    parts = reversed(list(zip(norms, step.norms, strict=True)))
    norm, module = next(((x, m) for x, (_, m, _) in parts if not 0 <= x < math.inf), (0.0, None))
    return NonFinite(number, Role.REDUCED, module, word(norm), 1 << 29)
