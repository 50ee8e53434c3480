"""Finds steps and creep in series of timings. Values are logs of costs, one for each run.

Each series is cut into level stretches by penalised likelihood, under noise that is learnt from
the series themselves: so outliers weigh little where there are any, and cost no power where there
are none. Steps that a ramp explains better become one creep.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from harness.comparison.history.noise import (
    CELLS_PER_SIGMA,
    LEAST_SIGMA,
    USUAL_SHAPE,
    Shape,
    persistence_of,
    sigmas_of,
)
from harness.comparison.history.segments import Floats, best_segments

#: Half of the 5% that is promised; the rest is for what the noise model misses.
ALPHA = 0.025
#: How many runs make a level: one or two are outliers, unless they are the latest two.
SHORTEST, SHORTEST_LAST = 3, 2
FEWEST_RUNS = SHORTEST + SHORTEST_LAST
#: With this many series, what they share on one night is put down to the machine.
FEWEST_FOR_MACHINE = 8
# A whole machine has bad weeks, and takes longer to be believed.
_MACHINE_SHORTEST, _MACHINE_SHORTEST_LAST, _MACHINE_TESTS = 5, 3, 5
_SHORTEST_CREEP = 4
_LENIENCE = 0.6
# All upgrades together count as this many other series that changed.
_HINTS = 12
# Up to here, a creep can have too few runs to show as steps.
_SHORT_SERIES = 30


@dataclass(frozen=True)
class Shift:
    start: int  # the first run that differs
    end: int  # the first run at the new level; for a step, the same
    size: float


@dataclass(frozen=True)
class Fit:
    shifts: list[Shift]
    levels: Floats  # for each run; NaN where it has no value
    sigma: float = math.nan


def find_shifts(
    table: Floats, tests: int, upgrades: Sequence[int] = ()
) -> tuple[list[Fit], Floats]:
    """A fit for each row, and how much slower than its neighbours each run was as a whole.

    The rows are like series from one machine, with NaN where a run has no value. Among `tests`
    series in all, a shift in any that has none is a false alarm. `upgrades` are the runs at which
    the stack changed, where a shift is likelier.
    """
    hints = np.zeros(table.shape[1])
    hints[list(upgrades)] = _HINTS / max(len(upgrades), 3)
    nights = _machine(table, hints)
    steady = table - _sensitivity(table, nights)[:, None] * nights if nights.any() else table
    fits = _fit_all(steady, tests, hints, SHORTEST, SHORTEST_LAST)
    return [_as_measured(fit, row) for fit, row in zip(fits, table, strict=True)], nights


def _machine(table: Floats, hints: Floats) -> Floats:
    """What all series share and that doesn't last. What lasts is a change in every one."""
    seen = (~np.isnan(table)).sum(axis=0) >= FEWEST_FOR_MACHINE
    nights = np.zeros(table.shape[1])
    if seen.sum() < FEWEST_RUNS:
        return nights
    shown, shared = table[:, seen], np.zeros(seen.sum())
    # Again and again, since a case that came late has its level from other nights.
    for _ in range(3 if np.isnan(shown).any() else 1):
        shared = _middle((shown - _middle(shown - shared)[:, None]).T)
    (fit,) = _fit_all(
        shared[None], _MACHINE_TESTS, hints[seen], _MACHINE_SHORTEST, _MACHINE_SHORTEST_LAST
    )
    nights[seen] = shared - fit.levels
    return nights


def _middle(table: Floats) -> Floats:
    """The mean of each row's middle half."""
    counts = (~np.isnan(table)).sum(axis=1, keepdims=True)
    places = np.arange(table.shape[1])
    kept = (places >= counts // 4) & (places < counts - counts // 4)
    return np.sort(table, axis=1).sum(axis=1, where=kept) / kept.sum(axis=1).clip(1)


def _sensitivity(table: Floats, nights: Floats) -> Floats:
    """How much of a slow night shows in each series: all of it, unless the series says not."""
    moves, shared = np.diff(table), np.diff(nights)
    known = ~np.isnan(moves)
    moves, slopes = np.nan_to_num(moves), np.ones(len(table))
    for _ in range(4):
        left = np.where(known, moves - slopes[:, None] * shared, np.nan)
        usual = (1.5 * _middle(np.abs(left))).clip(LEAST_SIGMA)[:, None]
        weights = np.nan_to_num(1 / (usual**2 + left**2 / 4))
        slopes = ((weights * moves) @ shared + 16) / (weights @ shared**2 + 16)
    return slopes.clip(0)


def _as_measured(fit: Fit, row: Floats) -> Fit:
    """Without shifts that only taking out the machine made, as when most other cases changed."""
    edges = [0, *(shift.start for shift in fit.shifts), len(row)]
    kept = []
    for shift, low, high in zip(fit.shifts, edges, edges[2:], strict=False):
        before, after = np.nanmedian(row[low : shift.start]), np.nanmedian(row[shift.end : high])
        if (after - before) / shift.size > 0.5:
            kept.append(shift)
    return Fit(kept, fit.levels, fit.sigma)


def _fit_all(
    table: Floats, tests: int, hints: Floats, shortest: int, shortest_last: int
) -> list[Fit]:
    known = ~np.isnan(table)
    levels = np.where(known, _middle(table)[:, None], np.nan)
    fits = [Fit([], row) for row in levels]
    rows = np.flatnonzero(known.sum(axis=1) >= max(shortest + shortest_last, FEWEST_RUNS))
    if not len(rows):
        return fits
    places = [np.flatnonzero(known[row]) for row in rows]
    series = [table[row, own] for row, own in zip(rows, places, strict=True)]
    counts = np.array([len(values) for values in series])
    # Neighbouring cuts are nearly the same test, so a long series has far fewer than its runs.
    chances = ALPHA / tests / np.minimum(counts - shortest - 1, 9 * np.log(counts))
    critical = -ndtri(chances / 2)
    # As in a t-test, a sigma that is known badly is taken wider.
    doubt = lambda freedoms: -stdtrit(freedoms, chances / 2) / critical  # noqa: E731

    # First with the noise from one run to the next, which no step or creep inflates. And
    # leniently: a step that is missed here would pass for noise, and so hide itself later.
    moves = [np.diff(values) / math.sqrt(2) for values in series]
    sigmas, _ = sigmas_of([move - np.sort(move)[len(move) // 2] for move in moves], 0.6 * counts)
    penalties = [np.full(count, z**2 / 2) for count, z in zip(counts, critical, strict=True)]
    found = [
        _fit(values, sigma, USUAL_SHAPE, _LENIENCE * penalty, shortest, shortest_last)
        for values, sigma, penalty in zip(series, sigmas, penalties, strict=True)
    ]

    residuals = [values - fit.levels for values, fit in zip(series, found, strict=True)]
    spent = np.array([1 + 1.5 * len(fit.shifts) for fit in found])
    sigmas, freedoms = sigmas_of(residuals, (counts - spent).clip(2))
    deviations = [left / sigma for left, sigma in zip(residuals, sigmas, strict=True)]
    shape = USUAL_SHAPE.learnt(np.concatenate(deviations))
    widened = sigmas * doubt(freedoms) * persistence_of(deviations)
    # Where many series changed, it is likelier that one more did.
    changed = hints.copy()
    for own, fit in zip(places, found, strict=True):
        changed[own[_steps(fit)]] += 1
    for index, (row, own, values) in enumerate(zip(rows, places, series, strict=True)):
        others = changed[own]
        others[_steps(found[index])] -= 1
        penalty = penalties[index] - np.minimum(0.7 * np.log1p(others), penalties[index] / 3)
        fit = _fit(values, widened[index], shape, penalty, shortest, shortest_last)
        if fit.shifts and len(rows) > 1:
            # One series may be much wilder than the rest.
            wilder = shape.learnt(deviations[index])
            fit = _fit(values, widened[index], wilder, penalty, shortest, shortest_last)
        levels[row, own] = fit.levels
        shifts = [Shift(int(own[s.start]), int(own[s.end]), s.size) for s in fit.shifts]
        fits[row] = Fit(shifts, levels[row], sigmas[index])
    return fits


def _steps(fit: Fit) -> list[int]:
    return [shift.start for shift in fit.shifts if shift.start == shift.end]


def _fit(
    values: Floats, sigma: float, shape: Shape, penalty: Floats, shortest: int, shortest_last: int
) -> Fit:
    """In cells. `penalty` is what a change at each run must gain."""
    cell = sigma / CELLS_PER_SIGMA
    cells = np.rint(values / cell).astype(int)
    a, b, c = cells[:-2], cells[1:-1], cells[2:]
    medians = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    grid = np.unique(np.concatenate([medians, (a + b + c) // 3, [(b[-1] + c[-1]) // 2]]))
    # A far level has many places to be, so a few outliers agree on one more easily than it seems.
    distance = np.abs(grid - np.sort(cells)[len(cells) // 2]) / (4 * CELLS_PER_SIGMA)
    penalties = penalty[:, None] + np.log(distance.clip(1))
    costs = shape.cost(cells[:, None] - grid)
    segments = best_segments(costs, penalties, shortest, shortest_last)

    levels = np.empty(len(values))
    starts = [start for start, _ in segments]
    for (start, level), end in zip(segments, [*starts[1:], len(values)], strict=True):
        left = values[start:end] / cell - grid[level]
        weights = 1 / (1 + (left / (3 * CELLS_PER_SIGMA)) ** 4)
        levels[start:end] = grid[level] + weights @ left / weights.sum()
    spans = [(start, start) for start in starts[1:]]
    if spans or len(values) <= _SHORT_SERIES:
        spans = _with_creep(cells, levels, spans, shape, penalty)
    levels *= cell
    return Fit([Shift(s, e, levels[e] - levels[s - 1]) for s, e in spans], levels)


def _with_creep(
    cells: NDArray[np.int64],
    levels: Floats,
    spans: list[tuple[int, int]],
    shape: Shape,
    penalty: Floats,
) -> list[tuple[int, int]]:
    """Put ramps, in `levels` too, in place of the changes that they explain better."""
    count = len(cells)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(cells, 2, "edge"), 5)
    smooth = np.sort(windows)[:, 2]
    cleaned = cells.clip(smooth - 3 * CELLS_PER_SIGMA, smooth + 3 * CELLS_PER_SIGMA)

    def cost(low: int, fitted: Floats) -> float:
        return shape.cost(cells[low : low + len(fitted)] - np.rint(fitted).astype(int)).sum()

    while True:
        rising = [levels[end] > levels[start - 1] for start, end in spans]
        groups = [
            (first, last)
            for first in range(len(spans))
            for last in range(first + 1, len(spans) + 1)
            if len(set(rising[first:last])) == 1
        ]
        best: tuple[float, int, int, int, Floats, tuple[int, int]] | None = None
        for first, last in groups or [(0, 0)]:
            low = spans[first - 1][1] if first else 0
            high = spans[last][0] if last < len(spans) else count
            if high - low <= _SHORTEST_CREEP:
                continue
            (start, end), fitted = _best_ramp(cleaned[low:high])
            # A ramp also chooses its length.
            price = penalty.max() + math.log(count / 3)
            saved = sum(penalty[s] if s == e else price for s, e in spans[first:last])
            gain = cost(low, levels[low:high]) + saved - cost(low, fitted) - price
            if gain > (best[0] if best else 1e-6):
                best = gain, first, last, low, fitted, (low + start, low + end)
        if best is None:
            return spans
        _, first, last, low, fitted, span = best
        levels[low : low + len(fitted)] = fitted
        spans = [*spans[:first], span, *spans[last:]]


def _best_ramp(values: NDArray[np.int64]) -> tuple[tuple[int, int], Floats]:
    """Level, then a straight line, then level again, by least squares."""
    count, mean = len(values), values.mean()
    feet, lengths, totals, spreads = _ramps(count)
    # A ramp is the mean of its steps, and a step's product with the values is the sum after it.
    after = np.cumsum(np.cumsum((values - mean)[::-1])[::-1])
    products = (after[feet + lengths] - after[feet]) / lengths
    best = np.argmax(products**2 / spreads)
    ramp = ((np.arange(count) - feet[best]) / lengths[best]).clip(0, 1) - totals[best] / count
    span = int(feet[best]) + 1, int(feet[best] + lengths[best])
    return span, mean + ramp * products[best] / spreads[best]


@lru_cache(maxsize=512)
def _ramps(count: int) -> tuple[NDArray[np.int64], NDArray[np.int64], Floats, Floats]:
    """The ramps to try, from 0 to 1: the last run at 0, the length, the sum and the variation."""
    usual = np.unique(np.geomspace(_SHORTEST_CREEP, count - 1, 24).round().astype(int))
    ongoing = np.arange(_SHORTEST_CREEP, count)
    feet = np.concatenate([*(np.arange(count - length) for length in usual), count - 1 - ongoing])
    lengths = np.concatenate([np.repeat(usual, count - usual), ongoing])
    beyond = count - 1 - feet - lengths
    totals = (lengths + 1) / 2 + beyond
    squares = (lengths + 1) * (2 * lengths + 1) / (6 * lengths) + beyond
    return feet, lengths, totals, squares - totals**2 / count


def beyond(shifts: list[Shift], threshold: float) -> list[Shift]:
    """Those that matter. Small shifts the same way are one creep, once together they do."""
    found = []
    small: list[Shift] = []
    for shift in shifts:
        if abs(shift.size) > math.log1p(threshold):
            found.append(shift)
            small = []
            continue
        small.append(shift)
        sums = np.cumsum([item.size for item in reversed(small)])
        if abs(sums[first := int(np.abs(sums).argmax())]) > math.log1p(threshold):
            found.append(Shift(small[-1 - first].start, shift.end, float(sums[first])))
            small = []
    return found
