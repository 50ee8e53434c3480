"""What changed between a baseline and a candidate: outcomes, speed, memory and numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.comparison import statistics
from harness.comparison.curves import curves_of, gap_between, left_to_chance, unlike_starts
from harness.comparison.divergence import Divergence
from harness.comparison.measures import SETUP, Kind, Measure, is_derived
from harness.comparison.sides import Outcome, Pair
from harness.diagnosis.symptoms import fails_in_a_new_way
from harness.model.learning import GRAD_NORM, LOSS
from harness.model.records import Policy
from harness.model.vocabulary import CaseStatus, ChangeVerdict, Status
from harness.results.policy import is_tolerated

#: The `metric` of a change in how the case ended, and of one that --diverge found.
STATUS, TENSORS = "status", "tensors"
UNREMARKABLE = (ChangeVerdict.SAME, ChangeVerdict.INCONCLUSIVE)
DRIFT = 1e-3
#: How far a job's curve may leave the baseline's. Only `loss` fails by it.
CURVE_THRESHOLD = 0.02
ERROR_GROWTH = 4
# Errors below this are float32 rounding, whose growth means nothing.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Change:
    """A row of the `changes` table, and of `compare --json`. Each field is a column."""

    case: str
    stack: str  # the candidate, as its column is headed
    baseline: str
    metric: str = STATUS
    verdict: ChangeVerdict = ChangeVerdict.INCONCLUSIVE
    size: int | None = None  # bytes, in a sweep
    unit: str | None = None  # the baseline's; None for a change of status
    before: float | None = None  # medians over launches
    after: float | None = None
    ratio: float | None = None  # candidate over baseline
    interval: tuple[float, float] | None = None  # of the ratio, 95%
    p: float | None = None  # corrected for the number of comparisons
    launches: int | None = None
    more_repeats: int | None = None
    note: str = ""
    fails: bool = False  # makes the exit status 1
    untested: bool = False  # makes the exit status 3

    @property
    def measure(self) -> Measure | None:
        return None if self.unit is None else Measure(self.metric, self.unit, self.size)

    @property
    def not_finite(self) -> bool:
        return self.verdict == ChangeVerdict.DRIFT and self.fails and self.after != self.after

    @property
    def minor(self) -> bool:
        """Unsettled start-up times, which are noisy, and memory that barely moved in one launch."""
        if self.verdict not in UNREMARKABLE:
            return False
        memory = self.measure is not None and self.measure.kind is Kind.MEMORY
        barely = self.ratio is not None and not self.interval and 0.99 < self.ratio < 1.01
        return self.metric in SETUP or (memory and barely)


class _Cost(NamedTuple):
    """A time, rate or amount of memory, which is judged together with all the others."""

    change: Change
    kind: Kind
    estimate: statistics.Estimate
    evident: ChangeVerdict | None  # what its sweep shows without a test


def find_changes(pairs: list[Pair], policy: Policy) -> list[Change]:
    found = [item for pair in pairs for case in pair.cases for item in _of_case(pair, case, policy)]
    costs = [item for item in found if isinstance(item, _Cost)]
    thresholds = [
        policy.thresholds.get(cost.change.metric)
        or (policy.memory_threshold if cost.kind is Kind.MEMORY else policy.time_threshold)
        for cost in costs
    ]
    peeked = any(pair.alternated and pair.candidate.run.manifest.auto_repeat for pair in pairs)
    judgements = iter(statistics.judge([cost.estimate for cost in costs], thresholds, peeked))
    return [_judged(item, next(judgements)) if isinstance(item, _Cost) else item for item in found]


def divergence_change(found: Divergence) -> Change:
    change = Change(found.case, found.stack, found.baseline, TENSORS, ChangeVerdict.DRIFT)
    return replace(change, unit="", note=f"step {found.step}, {found.what}", fails=True)


def _of_case(pair: Pair, case: str, policy: Policy) -> Iterator[Change | _Cost]:
    old, new = pair.baseline.outcomes.get(case), pair.candidate.outcomes.get(case)
    blank = Change(case=case, stack=pair.candidate.label, baseline=pair.baseline.label)
    if new and new.failing:
        yield _failing(blank, old, new, policy)
    elif change := _not_failing(blank, old, new):
        yield change
    if not (old and new and old.launches and new.launches):
        return
    evident = _evident(old, new, policy.time_threshold) if old.imported and new.imported else {}
    for measure in old.measures:
        derived = is_derived(measure, old.measures)
        # nccl-tests rounds a small bandwidth to 0.
        if derived and (old.imported or new.imported):
            continue
        name, unit, size = measure
        before, after = old.typical(measure), new.typical(measure)
        change = replace(blank, metric=name, unit=unit, size=size, before=before, after=after)
        if after is None:
            if not (derived or pair.overlaid):
                yield replace(change, verdict=ChangeVerdict.MISSING, note="not recorded")
        elif collapse := _collapse(change, measure, old.values(measure), new.values(measure)):
            yield collapse
        elif measure.kind is Kind.NUMBER:
            yield from _of_number(change, measure, old, new, policy.thresholds.get(name))
        elif not derived:
            costs = old.fair_values(measure), new.fair_values(measure)
            if estimate := _estimate(measure, *costs, paired=pair.alternated):
                yield _Cost(change, measure.kind, estimate, evident.get(measure))
            elif measure.kind is not Kind.RATE:
                yield from _grown_from_nothing(change, *costs)


def _failing(blank: Change, old: Outcome | None, new: Outcome, policy: Policy) -> Change:
    was_failing = old is not None and old.failing
    tally = old.tally if old else (0, 0)
    new_way = bool(old and was_failing and fails_in_a_new_way(old.attempts, new.attempts))
    worse = new_way or statistics.more_often(tally, new.tally)
    notes = [new.origin] if new.imported else []
    if new.status == CaseStatus.FLAKY:
        verdict = ChangeVerdict.FLAKY
        notes.append("failed {} of {}".format(*new.tally))
    else:
        verdict = ChangeVerdict.NEW_FAILURE if worse else ChangeVerdict.STILL_FAILING
    before = old.status if old else CaseStatus.ABSENT
    if before == CaseStatus.FLAKY:
        notes.append("{} of {} failed on the baseline".format(*tally))
    elif before not in (CaseStatus.PASSED, CaseStatus.FAILED):
        notes.append(f"{before} on the baseline")
    if old and was_failing and old.telling.failure != new.telling.failure:
        notes.append(f"was {old.telling.failure}")
    elif new_way:
        notes.append("in another way than on the baseline")
    notes += [f"bug {bug}" for bug in new.telling.bugs]
    if new.known is not None:
        return replace(blank, verdict=verdict, note=f"known: {new.known}")
    failures = (attempt for attempt in new.attempts if attempt.status == Status.FAILED)
    baseline_passed = before == CaseStatus.PASSED
    fails = worse and not all(is_tolerated(policy, a, baseline_passed) for a in failures)
    return replace(blank, verdict=verdict, note="; ".join(filter(None, notes)), fails=fails)


def _not_failing(blank: Change, old: Outcome | None, new: Outcome | None) -> Change | None:
    before, after = (outcome.status if outcome else CaseStatus.ABSENT for outcome in (old, new))
    if after == CaseStatus.PASSED:
        if before == CaseStatus.FLAKY:
            return replace(blank, verdict=ChangeVerdict.FLAKY, note="on the baseline only")
        return replace(blank, verdict=ChangeVerdict.FIXED) if before == CaseStatus.FAILED else None
    cut_off = after == CaseStatus.INCOMPLETE
    if not cut_off and before in (CaseStatus.SKIPPED, CaseStatus.ABSENT):
        return None
    untested = cut_off or before != CaseStatus.FAILED
    return replace(blank, verdict=ChangeVerdict.MISSING, note=str(after), untested=untested)


def _collapse(
    change: Change, measure: Measure, old: list[float], new: list[float]
) -> Change | None:
    """A value that stops being finite, or a rate that stops altogether. Noise does neither."""

    def tally(values: list[float]) -> tuple[int, int]:
        stopped = sum(value <= 0 for value in values) if measure.kind is Kind.RATE else 0
        return sum(map(math.isnan, values)) + stopped, len(values)

    if not statistics.more_often(tally(old), tally(new)):
        return None
    finite = not any(map(math.isnan, new))
    verdict = ChangeVerdict.SLOWER if finite else ChangeVerdict.DRIFT
    note = "{} in {} of {}".format("zero" if finite else "not finite", *tally(new))
    return replace(change, verdict=verdict, ratio=_ratio(change), note=note, fails=True)


def _of_number(
    change: Change, measure: Measure, old: Outcome, new: Outcome, threshold: float | None
) -> Iterator[Change]:
    """`threshold` is the matrix file's for this metric."""
    curves = curves_of(old, measure.name), curves_of(new, measure.name)
    judged = threshold is not None or (measure.name == LOSS and all(curves))
    if chance := left_to_chance(old, new):
        yield from [replace(change, note=f"not seeded: {chance}")] * judged
        return
    if not all(curves):
        values = old.values(measure), new.values(measure)
        fails = threshold is not None and _drifted(measure, *values, threshold)
        if fails or _drifted(measure, *values):
            yield replace(change, verdict=ChangeVerdict.DRIFT, ratio=_ratio(change), fails=fails)
        return
    gap = gap_between(*curves, CURVE_THRESHOLD if threshold is None else threshold)
    if gap is None:
        yield replace(
            change, verdict=ChangeVerdict.MISSING, note="no step in common", untested=judged
        )
    elif gap.leaves and (judged or measure.name != GRAD_NORM):
        note = f"leaves the baseline's at step {gap.step}: {gap.after:.4g} against {gap.before:.4g}"
        if unlike := unlike_starts(old, new):
            note += f"; it starts from other {' and '.join(unlike)}"
        yield replace(
            change, verdict=ChangeVerdict.DRIFT, ratio=_ratio(change), note=note, fails=judged
        )
    elif judged:
        note = f"within {gap.share:.2%} at every step"
        yield replace(change, verdict=ChangeVerdict.SAME, ratio=_ratio(change), note=note)


def _drifted(
    measure: Measure, old: list[float], new: list[float], threshold: float | None = None
) -> bool:
    """Whether every launch on one side lies clearly beyond every launch on the other."""
    if any(map(math.isnan, old)):
        return not any(map(math.isnan, new))
    if measure.is_error:
        growth = ERROR_GROWTH if threshold is None else 1 + threshold
        return min(new) > max(growth * max(old), ROUNDING)
    gap = max(min(new) - max(old), min(old) - max(new))
    return gap > (DRIFT if threshold is None else threshold) * max(map(abs, old))


def _ratio(change: Change) -> float | None:
    return change.after / change.before if change.before and change.after is not None else None


def _estimate(
    measure: Measure, before: dict[int, float], after: dict[int, float], *, paired: bool
) -> statistics.Estimate | None:
    # A rate's cost is its inverse.
    power = -1 if measure.kind is Kind.RATE else 1
    before, after = ({k: x**power for k, x in side.items() if x > 0} for side in (before, after))
    if paired:
        rounds = [key for key in before if key in after]
        if not rounds:
            return None
        return statistics.paired([before[key] for key in rounds], [after[key] for key in rounds])
    if not before or not after:
        return None
    return statistics.unpaired(list(before.values()), list(after.values()))


def _grown_from_nothing(
    change: Change, before: dict[int, float], after: dict[int, float]
) -> Iterator[Change]:
    """A cost that was 0, such as a leak, has no ratio to test."""
    if before and after and max(before.values()) <= 0 < min(after.values()):
        launches = min(len(before), len(after))
        sure = launches >= statistics.FEWEST_LAUNCHES
        verdict = ChangeVerdict.SLOWER if sure else ChangeVerdict.INCONCLUSIVE
        yield replace(change, verdict=verdict, launches=launches, note="was 0", fails=sure)


def _evident(old: Outcome, new: Outcome, threshold: float) -> dict[Measure, ChangeVerdict]:
    """The sizes of nccl-tests tables that differ by more than any two launches do."""
    sweeps: dict[str, dict[Measure, tuple[float, float]]] = defaultdict(dict)
    for measure in sorted(old.measures):  # by name, then size
        before, after = (list(side.fair_values(measure).values()) for side in (old, new))
        if measure.kind is Kind.TIME and before and after and min(before + after) > 0:
            sweeps[measure.name][measure] = min(after) / max(before), min(before) / max(after)
    verdicts: dict[Measure, ChangeVerdict] = {}
    for sweep in sweeps.values():
        for index, verdict in enumerate((ChangeVerdict.SLOWER, ChangeVerdict.FASTER)):
            factors = [both[index] for both in sweep.values()]
            sizes = statistics.beyond_noise(factors, 1 + threshold)
            verdicts |= dict.fromkeys(list(sweep)[len(sweep) - sizes :], verdict)
    return verdicts


def _judged(cost: _Cost, judgement: statistics.Judgement) -> Change:
    power = -1 if cost.kind is Kind.RATE else 1
    verdict, more_repeats = judgement.verdict, judgement.more_repeats
    if cost.evident:
        verdict, more_repeats = cost.evident, None
    interval = None
    if judgement.interval:
        low, high = sorted(bound**power for bound in judgement.interval)
        interval = low, high
    return replace(
        cost.change,
        verdict=verdict,
        ratio=judgement.ratio**power,
        interval=interval,
        p=judgement.p,
        launches=cost.estimate.launches,
        more_repeats=more_repeats,
        fails=verdict == ChangeVerdict.SLOWER,
    )
