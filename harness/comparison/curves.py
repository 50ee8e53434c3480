"""Whether a job learns the same on two stacks: its curves, step by step."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median

from harness.comparison.sides import Outcome
from harness.model.records import Attempt

Points = dict[int, float]  # by step

# Of the curve's start. A loss that falls toward 0 is held to no share of less.
_FLOOR = 0.01
# A longer curve is compared by the means of about this many runs of steps.
_MOST_WINDOWS = 100


@dataclass(frozen=True)
class Gap:
    """Between two stacks' curves, at the first step that leaves the baseline's, or the widest."""

    step: int
    before: float
    after: float
    share: float
    leaves: bool


def curve_of(attempt: Attempt, name: str) -> Points:
    """The mean over ranks."""
    values = defaultdict(list)
    for metric in attempt.metrics:
        if metric.name == name and metric.steps:
            for step, value in zip(metric.steps, metric.samples, strict=True):
                values[step].append(value)
    return {step: sum(ranks) / len(ranks) for step, ranks in sorted(values.items())}


def curves_of(outcome: Outcome, name: str) -> list[Points]:
    """One for each launch that passed."""
    return [curve for attempt, _ in outcome.launches if (curve := curve_of(attempt, name))]


def gap_between(old: list[Points], new: list[Points], threshold: float) -> Gap | None:
    """None if they have no step in common."""
    steps = sorted(set.intersection(*map(set, [*old, *new])))
    if not steps:
        return None
    width = math.ceil(len(steps) / _MOST_WINDOWS)
    windows = [steps[start : start + width] for start in range(0, len(steps), width)]
    floor = _FLOOR * abs(old[0][steps[0]])
    gaps, spread = [], 0.0
    for window in windows:
        ours, theirs = ([fmean(c[step] for step in window) for c in side] for side in (old, new))
        if any(map(math.isnan, ours)):
            continue
        before, after = median(ours), math.nan if any(map(math.isnan, theirs)) else median(theirs)
        scale = max(abs(before), floor if floor > 0 else 0.0, math.ulp(0.0))
        spread = max(spread, (max(ours) - min(ours)) / scale)
        share = math.inf if math.isnan(after) else abs(after - before) / scale
        outside = math.inf if math.isnan(after) else max(min(ours) - after, after - max(ours))
        gaps.append((Gap(window[0], before, after, share, leaves=True), outside / scale))
    for gap, outside in gaps:
        if gap.share > threshold and outside > spread:
            return gap
    widest = max((gap for gap, _ in gaps), key=lambda gap: gap.share, default=None)
    return widest and Gap(widest.step, widest.before, widest.after, widest.share, leaves=False)


def left_to_chance(old: Outcome, new: Outcome) -> str | None:
    """Why the launches could not have learned alike, if chance gave them different starts.

    Seeded launches that start differently on two stacks are not excused: the stack did that.
    """
    baseline, launches = _trained(old), _trained(old) + _trained(new)

    def differ(attempts: list[Attempt], *names: str) -> bool:
        return any(len({attempt.digests.get(name) for attempt in attempts}) > 1 for name in names)

    if not differ(launches, "weights", "batches", "draws"):
        return None
    if baseline[1:] and not differ(baseline, "weights", "batches", "draws"):
        return None
    if libraries := sorted({name for attempt in launches for name in attempt.unseeded}):
        return f"it draws from {' and '.join(libraries)} with no seed"
    if differ(launches, "seed"):
        return "torch's seed differs from launch to launch"
    if differ(baseline, "weights", "batches"):
        return "the baseline's own launches start differently"
    return None


def unlike_starts(old: Outcome, new: Outcome) -> list[str]:
    """Which of "weights" and "batches" the stacks began with differently."""
    sides = [_trained(old)[:1], _trained(new)[:1]]
    pairs = [(a.digests, b.digests) for a, b in zip(*sides, strict=False)]
    return [name for a, b in pairs for name in ("weights", "batches") if a[name] != b[name]]


def _trained(outcome: Outcome) -> list[Attempt]:
    return [attempt for attempt, _ in outcome.launches if attempt.digests]
