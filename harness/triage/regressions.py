"""Cases that pass and are yet worse than on another stack: slower, larger, or off their numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from statistics import median

from harness.comparison import statistics
from harness.comparison.changes import TENSORS, Change
from harness.comparison.compare import Comparison, compare, gravity
from harness.comparison.divergence import Likeness
from harness.comparison.measures import STEP, Kind, Measure, combine_ranks
from harness.model.records import Attempt
from harness.model.vocabulary import ChangeVerdict, Status
from harness.results.tables import Run
from harness.triage.variant import Outcome, Variant

Launch = Callable[[Variant], Attempt]

_PAIRS_TO_SEE_IT = (4, 8, 12)
_MOST_PAIRS_A_TRIAL = 6
# A trial ends at odds of 100 to 1. One pair gives at most 20 to 1, as any launch may be disturbed.
_SURE, _MOST_FROM_A_PAIR = math.log(100), math.log(20)


def worsenings(run: Run, case: str, good: str, bad: str) -> list[Change]:
    """How the case is worse on one stack than on the other.

    A cost need only look worse: triage launches it again until that is settled.
    """

    def is_worse(change: Change) -> bool:
        if change.verdict == ChangeVerdict.INCONCLUSIVE and change.measure and change.ratio:
            cost = 1 / change.ratio if change.measure.kind is Kind.RATE else change.ratio
            return not change.minor and cost > 1 + run.manifest.policy.time_threshold
        return change.verdict in (ChangeVerdict.SLOWER, ChangeVerdict.DRIFT)

    return list(filter(is_worse, _compared(run, case, good, bad).changes))


def to_follow(changes: list[Change]) -> Change:
    """The gravest. Among equals, the first tensor and the whole step tell the most."""
    return min(
        changes, key=lambda c: (gravity(c)[:-1], c.metric not in (TENSORS, STEP.name), gravity(c))
    )


def _compared(run: Run, case: str, good: str, bad: str) -> Comparison:
    manifest = replace(
        run.manifest,
        stacks=[{"name": good}, {"name": bad}],
        cases=[row for row in run.manifest.cases if row["id"] == case],
    )
    attempts = [a for a in run.attempts if a.case == case and a.stack in (good, bad)]
    # Launches that had neighbours give no verdict, but do give a hint.
    attempts = [replace(attempt, exclusive=True, comparable=True) for attempt in attempts]
    return compare(Run(run.path, manifest, attempts, []))


class _Unmeasured(Exception):
    def __init__(self, attempt: Attempt) -> None:
        self.outcome = Outcome.OTHER if attempt.status == Status.FAILED else Outcome.UNTESTED


class Slowdown:
    """Says whether a variant costs what the good stack does, or what the bad one does.

    Each launch takes turns with one of the good stack, so that drift in the cluster cancels.
    """

    def __init__(self, measure: Measure, good: Variant, bad: Variant, launch: Launch) -> None:
        self._measure, self._good, self._bad, self._launch = measure, good, bad, launch
        self._logs: dict[Hashable, list[float]] = defaultdict(list)  # of cost over the good's
        self._seen: bool | None = None

    @property
    def complaint(self) -> str:
        noun = "uses more memory" if self._measure.kind is Kind.MEMORY else "is slower"
        return f"{noun} than on {self._good.stack.name}{self.figure(self._bad)}"

    def figure(self, variant: Variant) -> str:
        name, _, size = self._measure
        if not (logs := self._logs[variant.key]):
            return ""
        at = "" if size is None else f" at {size:,} bytes"
        cost = -median(logs) if self._measure.kind is Kind.RATE else median(logs)
        return f" ({name}{at} {math.expm1(cost):+.0%})"

    def outcome(self, variant: Variant) -> Outcome:
        try:
            if self._seen is None:
                self._seen = self._shows()
                return Outcome.SAME if self._seen else Outcome.PASSED
            return self._trial(variant)
        except _Unmeasured as unmeasured:
            return unmeasured.outcome

    def _shows(self) -> bool:
        logs = self._logs[self._bad.key]
        for pairs in _PAIRS_TO_SEE_IT:
            while len(logs) < pairs:
                self._pair(self._bad)
            estimate = statistics.paired([1.0] * pairs, list(map(math.exp, logs)))
            if estimate.effect > estimate.margin(statistics.ALPHA / len(_PAIRS_TO_SEE_IT)):
                return True
        return False

    def _trial(self, variant: Variant) -> Outcome:
        """Wald's sequential test, between no slowdown and the whole of it."""
        gap = median(self._logs[self._bad.key])
        deviations = [abs(x - median(logs)) for logs in self._logs.values() for x in logs]
        noise = max(1.5 * median(deviations), 0.001)
        odds = 0.0
        for _ in range(_MOST_PAIRS_A_TRIAL):
            evidence = gap * (self._pair(variant) - gap / 2) / noise**2
            odds += max(-_MOST_FROM_A_PAIR, min(evidence, _MOST_FROM_A_PAIR))
            if abs(odds) > _SURE:
                break
        return Outcome.SAME if odds > 0 else Outcome.PASSED

    def _pair(self, variant: Variant) -> float:
        logs = self._logs[variant.key]
        if len(logs) % 2:
            own, good = self._cost(variant), self._cost(self._good)
        else:
            good, own = self._cost(self._good), self._cost(variant)
        logs.append(own - good)
        return logs[-1]

    def _cost(self, variant: Variant) -> float:
        attempt = self._launch(variant)
        value = self._measure.value_in(combine_ranks(attempt.metrics))
        if attempt.status != Status.PASSED or value is None or not value > 0:
            raise _Unmeasured(attempt)
        return -math.log(value) if self._measure.kind is Kind.RATE else math.log(value)


@dataclass
class Divergence:
    """Says whether a variant's numbers leave the good stack's, as `compare` judges that."""

    metric: str
    good: Variant
    launch: Launch
    run_of: Callable[[list[Attempt]], Run]  # the directory that the launches are saved in
    _reference: Attempt | None = None

    @property
    def complaint(self) -> str:
        return f"diverges from {self.good.stack.name} in {self.metric}"

    def figure(self, variant: Variant) -> str:
        return ""

    def outcome(self, variant: Variant) -> Outcome:
        reference = self._reference = self._reference or self.launch(self.good)
        attempt = self.launch(variant) if reference.status == Status.PASSED else reference
        if attempt.status != Status.PASSED:
            return _Unmeasured(attempt).outcome
        # The variant may be the good stack itself: a job that differs from itself has no remedy.
        sides = [replace(reference, stack="good"), replace(attempt, stack="tried")]
        comparison = _compared(self.run_of(sides), attempt.case, "good", "tried")
        verdicts = {change.verdict for change in comparison.changes if change.metric == self.metric}
        if ChangeVerdict.DRIFT in verdicts:
            return Outcome.SAME
        unjudged = verdicts - {ChangeVerdict.SAME}
        unknown = any(item.likeness == Likeness.UNKNOWN for item in comparison.tensors)
        return Outcome.UNTESTED if unjudged or unknown else Outcome.PASSED
