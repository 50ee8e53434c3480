"""What changed over many runs, and whether the latest stands in a regression."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.comparison.changes import STATUS
from harness.comparison.differences import Difference
from harness.comparison.history.latest import has_recovered, leap_of, with_leaps
from harness.comparison.history.outcomes import turns_of
from harness.comparison.history.segments import Floats
from harness.comparison.history.series import (
    Conditions,
    Night,
    Timings,
    read_nights,
    tallies_of,
    timings_of,
)
from harness.comparison.history.shifts import (
    FEWEST_FOR_MACHINE,
    FEWEST_RUNS,
    Fit,
    beyond,
    find_shifts,
)
from harness.comparison.measures import Kind, Measure
from harness.comparison.statistics import FEWEST_LAUNCHES
from harness.errors import unknown
from harness.model.vocabulary import Backend, CaseStatus, ChangeVerdict, ExitStatus
from harness.results import store
from harness.results.policy import is_tolerated, known_failure
from harness.selection import compile_selection, matches
from harness.text import plural

_TURNED = {
    CaseStatus.FAILED: ChangeVerdict.NEW_FAILURE,
    CaseStatus.FLAKY: ChangeVerdict.FLAKY,
    CaseStatus.PASSED: ChangeVerdict.FIXED,
}


@dataclass(frozen=True)
class Turn:
    """An entry of `changes` in `history --json`."""

    case: str
    stack: str
    verdict: ChangeVerdict  # slower, faster, new-failure, flaky or fixed
    run: str  # the first after the change
    metric: str = STATUS
    size: int | None = None  # bytes, in a sweep
    unit: str | None = None
    before: float | None = None
    after: float | None = None
    ratio: float | None = None  # after over before
    until: str | None = None  # for a creep, its last run so far
    standing: bool = False  # a regression that the latest run still has
    accepted: str | None = None  # why it is no failure
    differences: list[Difference] = field(default_factory=list)

    @property
    def measure(self) -> Measure | None:
        return None if self.unit is None else Measure(self.metric, self.unit, self.size)

    @property
    def fails(self) -> bool:
        return self.standing and self.accepted is None


@dataclass(frozen=True)
class Trend:
    """One measure of one case, or with no measure its failures, over some of the runs."""

    case: str
    stack: str
    conditions: Conditions | Backend
    measure: Measure | None
    runs: Sequence[int]  # places in the history
    values: Floats  # in the measure's unit, or the share of launches that failed; NaN for none
    levels: Floats | None  # as fitted
    turns: list[Turn]
    current: bool  # the latest run set out to add to it
    leap: float | None = None  # the latest cost over its level, if striking and still unjudged


@dataclass(frozen=True)
class Acceptance:
    run: int
    selection: str  # as for -k; empty for every case
    typed: str


class History:
    def __init__(
        self,
        sources: Iterable[str | os.PathLike[str]],
        *,
        threshold: float | None = None,
        accept: Iterable[str] = (),
    ) -> None:
        """Each of `accept` is a run's name, perhaps with a colon and a selection of cases."""
        self.nights, self.warnings = read_nights(sources)
        self.latest = self.nights[-1]
        self.policy = self.latest.found.manifest.policy
        if threshold is not None:
            self.policy = replace(self.policy, time_threshold=threshold, memory_threshold=threshold)
        self.places = {night.name: place for place, night in enumerate(self.nights)}
        self._acceptances = [found for typed in accept for found in self._acceptance(typed)]
        self._differences: dict[tuple[str, int, int], list[Difference]] = {}
        self._slow_night = 0.0
        timings = timings_of(self.nights)
        tests = sum(((~np.isnan(t.logs)).sum(axis=1) >= FEWEST_RUNS).sum() for t in timings)
        self.trends = [trend for item in timings for trend in self._of_timings(item, tests or 1)]
        self.trends += [self._of_tally(*k, *rows) for k, rows in tallies_of(self.nights).items()]
        self.warnings += self._doubts()

    @cached_property
    def changes(self) -> list[Turn]:
        """By run."""
        turns = (turn for trend in self.trends for turn in trend.turns)
        return sorted(turns, key=lambda turn: self.places[turn.run])

    @property
    def exit_status(self) -> ExitStatus:
        failing = any(turn.fails for turn in self.changes)
        return ExitStatus.FAILED if failing else ExitStatus.PASSED

    @property
    def summary(self) -> str:
        def cases(turns: Iterable[Turn]) -> int:
            return len({(turn.case, turn.stack) for turn in turns})

        v = ChangeVerdict
        words = {v.NEW_FAILURE: "failing", v.FLAKY: "flaky", v.SLOWER: "slower"}
        counts = {
            word: cases(turn for turn in self.changes if turn.fails and turn.verdict == verdict)
            for verdict, word in words.items()
        }
        found = ", ".join(f"{plural(n, 'case')} {word}" for word, n in counts.items() if n)
        accepted = cases(turn for turn in self.changes if turn.accepted)
        found = found or f"no {'unaccepted ' * bool(accepted)}regression"
        found += f" ({accepted:,} accepted)" * bool(accepted)
        changes, runs = plural(len(self.changes), "change"), plural(len(self.nights), "run")
        return f"{found} in {self.latest.name}; {changes} over {runs}"

    @cached_property
    def notes(self) -> list[str]:
        """What was not judged, or not yet."""
        current = [trend for trend in self.trends if trend.current]
        timed = [trend for trend in current if trend.measure]
        found = []
        if young := sum(np.count_nonzero(~np.isnan(t.values)) < FEWEST_RUNS for t in timed):
            found.append(
                f"Speed is judged from {FEWEST_RUNS} runs alike ({self.latest.conditions}); "
                f"{young:,} of {len(timed):,} series have fewer."
            )
        if self._slow_night > max(self.policy.time_threshold, 0):
            found.append(
                f"{self.latest.name} was {self._slow_night:.0%} slower in most cases at once. That "
                "is put down to the machine until it has lasted three runs."
            )
        if leaps := [(t.leap, t.case, t.measure.name) for t in timed if t.leap and t.measure]:
            leap, case, name = max(leaps)
            found.append(
                f"{self.latest.name} is far above its level in {len(leaps):,} series, most in "
                f"{name} of {case} ({leap - 1:+.0%}). One run can't tell a change from an outlier."
            )
        if never := {t.case for t in current if not (t.measure or t.turns) and t.values.any()}:
            cases = plural(len(never), "case")
            found.append(f"Failing or flaky since the first run, so no regression: {cases}.")
        return found

    def to_json(self) -> dict[str, Any]:
        def entry(turn: Turn) -> dict[str, Any]:
            more = {"path": str(self.nights[self.places[turn.run]].found.path), "fails": turn.fails}
            return vars(turn) | more | {"differences": [asdict(d) for d in turn.differences]}

        return {
            "exit_status": int(self.exit_status),
            "summary": self.summary,
            "runs": list(self.places),
            "time_threshold": self.policy.time_threshold,
            "memory_threshold": self.policy.memory_threshold,
            "changes": [entry(turn) for turn in self.changes],
            "warnings": self.warnings,
            "notes": self.notes,
        }

    def _of_timings(self, timings: Timings, tests: int) -> Iterator[Trend]:
        software = [self.nights[run].software(timings.stack) for run in timings.runs]
        upgrades = [n for n, (old, new) in enumerate(pairwise(software), 1) if old != new]
        # Series of one metric have like noise. Rare metrics are pooled with their kind.
        counts = Counter(measure.name for _, measure in timings.keys)
        alike = defaultdict(list)
        for row, (_, measure) in enumerate(timings.keys):
            common = counts[measure.name] >= FEWEST_FOR_MACHINE
            alike[measure.name * common, measure.kind is Kind.MEMORY].append(row)
        last = self.nights[timings.runs[-1]]
        launches = {c: n for s, c, _, n in last.digest.cases if s == last.stacks[timings.stack]}
        for (_, memory), rows in alike.items():
            fits, machine = find_shifts(table := timings.logs[rows], tests, upgrades)
            slow_night = max(machine[-1], 0)
            # On the night of an upgrade, the machine is the less likely cause.
            excuse = 0 if len(timings.runs) - 1 in upgrades else slow_night
            repeated = [launches.get(timings.keys[row][0], 0) >= FEWEST_LAUNCHES for row in rows]
            for row, fit in zip(rows, with_leaps(table, fits, repeated, excuse), strict=True):
                trend = self._of_fit(timings, row, fit, slow_night)
                if last is self.latest and not (memory or trend.turns):
                    self._slow_night = max(self._slow_night, math.expm1(slow_night))
                yield trend

    def _of_fit(self, timings: Timings, row: int, fit: Fit, slow_night: float) -> Trend:
        (case, measure), logs, stack = timings.keys[row], timings.logs[row], timings.stack
        policy, runs = self.policy, timings.runs
        threshold = (
            policy.memory_threshold if measure.kind is Kind.MEMORY else policy.time_threshold
        )
        limit, sign = math.log1p(threshold), -1 if measure.kind is Kind.RATE else 1
        current = self._is_current(stack, case) and self._is_like_latest(timings)
        turns = []
        for shift in beyond(fit.shifts, threshold):
            last = np.flatnonzero(~np.isnan(logs[: shift.start]))[-1]
            before, after = fit.levels[last], fit.levels[last] + shift.size
            lasting = np.nanmin(fit.levels[shift.end :]) - before > limit
            lasting &= not has_recovered(logs, fit, before + limit)
            standing = bool(current and shift.size > 0 and lasting)
            # What a creep adds after it was accepted is a regression again.
            near = shift.start + np.flatnonzero(after - fit.levels[shift.start :] <= limit)
            accepted = self._accepted(case, runs[min([*near[:1], shift.end])]) if standing else None
            turn = Turn(
                case=case,
                stack=stack,
                verdict=ChangeVerdict.SLOWER if shift.size > 0 else ChangeVerdict.FASTER,
                run=self.nights[runs[shift.start]].name,
                metric=measure.name,
                size=measure.size,
                unit=measure.unit,
                before=math.exp(sign * before),
                after=math.exp(sign * after),
                ratio=math.exp(sign * shift.size),
                until=self.nights[runs[shift.end]].name if shift.end > shift.start else None,
                standing=standing,
                accepted=accepted,
                differences=self._between(stack, runs[last], runs[shift.end]),
            )
            turns.append(turn)
        leap = math.exp(above) if (above := leap_of(logs, fit, slow_night)) > limit else None
        values, levels = np.exp(sign * logs), np.exp(sign * fit.levels)
        return Trend(
            case, stack, timings.conditions, measure, runs, values, levels, turns, current, leap
        )

    def _of_tally(
        self,
        stack: str,
        backend: Backend,
        case: str,
        runs: NDArray[np.int64],
        failed: NDArray[np.int64],
        passed: NDArray[np.int64],
    ) -> Trend:
        current = self._is_current(stack, case) and backend == self.latest.conditions.backend
        found = turns_of(failed, passed) if failed.any() else []
        turns = []
        for index, status in found:
            run = int(runs[index])
            if index:
                earlier = int(runs[index - 1])
            else:
                # A case that fails from its first launch is news, unless its stack is new too.
                earlier = max((n for n in range(run) if stack in self.nights[n].stacks), default=-1)
                if earlier < 0 or status == CaseStatus.PASSED:
                    continue
            standing = current and status != CaseStatus.PASSED and index == found[-1][0]
            accepted = None
            if standing:
                night = self.nights[runs[failed > 0][-1]]
                accepted = self._accepted(case, run) or self._known(stack, case, night, index > 0)
            turn = Turn(case, stack, _TURNED[status], self.nights[run].name)
            differences = self._between(stack, earlier, run)
            turns.append(
                replace(turn, standing=standing, accepted=accepted, differences=differences)
            )
        shares = failed / (failed + passed)
        return Trend(case, stack, backend, None, runs.tolist(), shares, None, turns, current)

    def _is_current(self, stack: str, case: str) -> bool:
        return stack in self.latest.stacks and case in self.latest.planned

    def _is_like_latest(self, timings: Timings) -> bool:
        """A run that timed nothing has shown no company, and clears no regression."""
        if timings.conditions[:2] != self.latest.conditions[:2]:
            return False
        return timings.conditions == self._last_timed.conditions

    @cached_property
    def _last_timed(self) -> Night:
        alike = (n for n in reversed(self.nights) if n.conditions[:2] == self.latest.conditions[:2])
        return next((night for night in alike if night.digest.logs), self.latest)

    def _between(self, stack: str, earlier: int, later: int) -> list[Difference]:
        if (key := (stack, earlier, later)) not in self._differences:
            self._differences[key] = self.nights[later].differences_from(
                self.nights[earlier], stack
            )
        return self._differences[key]

    def _acceptance(self, typed: str) -> Iterator[Acceptance]:
        # A run's name may hold colons too.
        cuts = [len(typed), *(index for index, letter in enumerate(typed) if letter == ":")]
        paths = {
            os.path.realpath(night.found.path): place for place, night in enumerate(self.nights)
        }
        for name, selection in ((typed[:cut], typed[cut + 1 :].strip()) for cut in cuts):
            place = self.places.get(name, paths.get(os.path.realpath(name)))
            if place is not None:
                if selection:
                    compile_selection(selection)
                yield Acceptance(place, selection, typed)
                return
        # No error, since old runs get deleted. What was not accepted still fails.
        self.warnings.append(f"--accept: {unknown('run', typed.partition(':')[0], self.places)}")

    def _accepted(self, case: str, since: int) -> str | None:
        suite = self.latest.planned[case]
        for item in self._acceptances:
            if item.run >= since and (not item.selection or matches(item.selection, case, suite)):
                return f"--accept {item.typed}"
        return None

    def _known(self, stack: str, case: str, night: Night, once_passed: bool) -> str | None:
        """Why the case's failures in that run are excused, by the latest run's rules."""
        own = self.latest.stacks[stack]
        failures = [replace(row, stack=own) for row in night.failures[night.stacks[stack], case]]
        entries = [known_failure(self.policy, row) for row in failures]
        if entries[0] and all(entries):
            return f"known failure: {entries[0].reason}"
        if all(is_tolerated(self.policy, row, once_passed) for row in failures):
            return f"known bug: {', '.join(failures[0].bugs)}"
        return None

    def _doubts(self) -> Iterator[str]:
        latest = self.latest
        if not (latest.found.path / store.VERDICT).exists():
            yield f"{latest.name} has no verdict: it is still going, or its driver was killed."
        planned = len(latest.planned) * len(latest.stacks)
        if (missing := planned - len(latest.digest.cases)) > 0:
            yield (
                f"{latest.name} lacks {missing:,} of its {planned:,} results. For those, the last "
                "run that has them stands."
            )
