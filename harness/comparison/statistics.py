"""Tells a change in cost from noise. One sample is one fresh launch; all sums are on logs."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from harness.model.vocabulary import ChangeVerdict

ALPHA = 0.05
FEWEST_LAUNCHES = 3
MOST_LAUNCHES = 1000
#: The rounds after which `--repeat auto` may stop. Each gets an equal share of ALPHA. A run that
#: stops between two, for want of time, takes the share of the next.
LOOKS = (4, 8, 12, 20, 32, 50, 80, 128, 200)
# Rounded or deterministic values can agree exactly, which is not infinite precision.
_LEAST_NOISE = 0.001
# Only for suggesting a number of repeats, when there are too few launches to measure noise.
_ASSUMED_NOISE = 0.03
# On a busy fabric, one size of a sweep can take many times as long as in the launch before, and
# its largest sizes four times. A whole sweep hardly moves.
_ONE_SIZE, _EVERY_SIZE = 9, 1.5
_LARGEST_SIZES, _LARGEST_BY = 3, 5


@dataclass(frozen=True)
class Estimate:
    """The log of candidate cost over baseline cost."""

    effect: float  # trimmed, so that one disturbed launch doesn't decide
    untrimmed: float
    error: float
    freedom: float
    launches: int

    @property
    def testable(self) -> bool:
        return self.launches >= FEWEST_LAUNCHES

    def margin(self, alpha: float = ALPHA) -> float:
        return _critical(alpha, self.freedom) * self.error


@dataclass(frozen=True)
class Judgement:
    verdict: ChangeVerdict  # slower, faster, same or inconclusive
    ratio: float
    interval: tuple[float, float] | None  # 95%, for this comparison alone
    p: float | None  # corrected for the number of comparisons
    more_repeats: int | None  # None if settled, or if no feasible number would settle it


def paired(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """For launches that took turns: drift that is common to a round cancels."""
    logs = [math.log(new / old) for old, new in zip(baseline, candidate, strict=True)]
    mean, variance, freedom = _trimmed(logs)
    return Estimate(mean, _mean(logs), math.sqrt(variance), freedom, len(logs))


def unpaired(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Yuen's form of Welch's test, for launches from separate runs."""
    old, new = [math.log(x) for x in baseline], [math.log(x) for x in candidate]
    old_mean, old_variance, old_freedom = _trimmed(old)
    new_mean, new_variance, new_freedom = _trimmed(new)
    variance = old_variance + new_variance
    freedom = variance**2 / (old_variance**2 / old_freedom + new_variance**2 / new_freedom)
    untrimmed = _mean(new) - _mean(old)
    launches = min(len(old), len(new))
    return Estimate(new_mean - old_mean, untrimmed, math.sqrt(variance), freedom, launches)


def judge(
    estimates: Sequence[Estimate], thresholds: Sequence[float], peeked: bool = False
) -> list[Judgement]:
    """Verdicts for a family of comparisons, with one false alarm in 20 families at most.

    `peeked` says that the number of launches was chosen by looking at these verdicts.
    """
    looks = len(LOOKS) if peeked else 1
    raw = {index: looks * _p_value(item) for index, item in enumerate(estimates) if item.testable}
    corrected = dict(zip(raw, holm(list(raw.values())), strict=True))
    return [
        _judge_one(estimate, math.log1p(threshold), corrected.get(index), len(estimates), looks)
        for index, (estimate, threshold) in enumerate(zip(estimates, thresholds, strict=True))
    ]


def more_often(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Whether something goes wrong more often than it did. Each is (bad launches, all launches)."""
    (old_bad, old), (new_bad, new) = before, after
    if not old_bad:
        return new_bad > 0
    if new_bad == new and 2 * old_bad <= old:
        return True
    # Fisher's exact test, one-sided. scipy.stats would take longer to import than a comparison.
    bad = old_bad + new_bad
    ways = sum(math.comb(new, k) * math.comb(old, bad - k) for k in range(new_bad, bad + 1))
    return ways / math.comb(old + new, bad) < ALPHA


def beyond_noise(factors: Sequence[float], least: float) -> int:
    """How many of a sweep's largest sizes grew by more than noise does, even in one launch.

    `factors` are by size, from the smallest. None counts unless it exceeds `least`.
    """
    if min(factors) > max(least, _EVERY_SIZE, _ONE_SIZE / len(factors)):
        return len(factors)
    largest = list(takewhile(lambda factor: factor > max(least, _LARGEST_BY), reversed(factors)))
    return len(largest) if len(largest) >= _LARGEST_SIZES else 0


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, which holds however the comparisons depend on each other."""
    corrected = [1.0] * len(p_values)
    highest = 0.0
    for position, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - position) * p_values[index]))
        corrected[index] = highest
    return corrected


def _judge_one(
    estimate: Estimate, limit: float, p: float | None, family: int, looks: int
) -> Judgement:
    effect = estimate.effect
    interval = None
    if p is not None:
        margin = estimate.margin(ALPHA / looks)
        interval = _exp(effect - margin), _exp(effect + margin)
        if p < ALPHA and abs(effect) > limit:
            verdict = ChangeVerdict.SLOWER if effect > 0 else ChangeVerdict.FASTER
            return Judgement(verdict, _exp(effect), interval, p, None)
        # Trimming must not hide a stack that is much slower now and then.
        if abs(effect) + margin <= limit and abs(estimate.untrimmed) <= limit:
            return Judgement(ChangeVerdict.SAME, _exp(effect), interval, p, None)
    more = _more_repeats(estimate, limit, family, looks)
    return Judgement(ChangeVerdict.INCONCLUSIVE, _exp(effect), interval, p, more)


def _more_repeats(estimate: Estimate, limit: float, family: int, looks: int) -> int | None:
    """How many more launches would settle it, if the ratio and the noise stay as they are."""
    done, size = estimate.launches, abs(estimate.effect)
    noise = estimate.error * math.sqrt(done)
    if not estimate.testable:
        noise = max(noise, _ASSUMED_NOISE * math.sqrt(2))
    alpha, room = (ALPHA / family, size) if size > limit else (ALPHA, limit - size)
    outliers = abs(estimate.untrimmed - estimate.effect) * done if size <= limit else 0.0

    def settles(launches: int) -> bool:
        freedom = launches - 2 * _cut(launches) - 1
        margin = _critical(alpha / looks, freedom) * noise / math.sqrt(launches)
        return max(margin, outliers / launches) < room

    totals = range(max(done + 1, FEWEST_LAUNCHES), MOST_LAUNCHES + 1)
    position = bisect_left(totals, True, key=settles)
    return totals[position] - done if position < len(totals) else None


def _cut(count: int) -> int:
    """How many values are trimmed from each end. Trimming fewer than 8 costs too much power."""
    return count // 8


def _trimmed(values: Sequence[float]) -> tuple[float, float, int]:
    """The trimmed mean, its variance and its degrees of freedom."""
    count, cut = len(values), _cut(len(values))
    kept = sorted(values)[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre, freedom = _mean(winsorized), max(len(kept) - 1, 1)
    variance = sum((value - centre) ** 2 for value in winsorized) / (len(kept) * freedom)
    return _mean(kept), max(variance, _LEAST_NOISE**2 / count), freedom


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _exp(log: float) -> float:
    return math.exp(min(log, 700))


def _p_value(estimate: Estimate) -> float:
    from scipy.special import stdtr  # Slow to import, and most runs compare nothing.

    return 2 * float(stdtr(estimate.freedom, -abs(estimate.effect) / estimate.error))


def _critical(alpha: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, alpha / 2))
