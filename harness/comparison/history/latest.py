"""What the latest run says by itself, though one run is too few to make a level."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from harness.comparison.history.segments import Floats
from harness.comparison.history.shifts import Fit, Shift

# In sigmas from the level.
_STRIKING, _CLEARLY_BELOW = 6, 3
# A leap is believed at once if it is this many times as far as any outlier before it.
_UNHEARD_OF = 1.5


def leap_of(logs: Floats, fit: Fit, slow_night: float) -> float:
    """How far the latest value is above its level, if neither noise nor the machine explains it."""
    above = logs[-1] - fit.levels[-1]
    return above if above - 2 * slow_night > _STRIKING * fit.sigma else 0.0


def with_leaps(
    table: Floats, fits: Sequence[Fit], repeated: Sequence[bool], slow_night: float
) -> Iterator[Fit]:
    """With a step at the latest run, where several launches of it leapt as no outlier has."""
    deviations = [(logs - fit.levels) / fit.sigma for logs, fit in zip(table, fits, strict=True)]
    record = np.nan_to_num(deviations)[:, :-1].max(initial=0)
    for logs, fit, several in zip(table, fits, repeated, strict=True):
        if several and (leap := leap_of(logs, fit, slow_night)) > _UNHEARD_OF * record * fit.sigma:
            step = Shift(len(logs) - 1, len(logs) - 1, leap)
            fit = Fit([*fit.shifts, step], np.append(fit.levels[:-1], logs[-1]), fit.sigma)
        yield fit


def has_recovered(logs: Floats, fit: Fit, bound: float) -> bool:
    """Whether the latest value is back under `bound`, and not by chance."""
    return logs[-1] < min(bound, fit.levels[-1] - _CLEARLY_BELOW * fit.sigma)
