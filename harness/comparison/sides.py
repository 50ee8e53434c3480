"""The sides of a comparison: each stack's outcomes, and which are set against which."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median

from harness.comparison.measures import SETUP, STEP, Kind, Measure, combine_ranks
from harness.errors import UsageError
from harness.model.causes import Cause
from harness.model.records import Attempt, StackOnNode
from harness.model.vocabulary import CaseStatus, Status
from harness.results.policy import is_required, known_failure
from harness.results.tables import Run

#: The `profile` of a run that was read from nccl-tests output.
NCCL_TESTS = "nccl-tests"
#: In a case's id, for a launch of nccl-tests that died before it showed its collective.
UNNAMED = "nccl_tests"


@dataclass
class Outcome:
    attempts: list[Attempt]  # those that stand
    known: str | None = None  # the reason, if the matrix lists this as a known failure
    required: bool = False
    imported: bool = False  # from nccl-tests output

    @cached_property
    def status(self) -> CaseStatus:
        seen = {attempt.status for attempt in self.attempts}
        if Status.FAILED in seen:
            return CaseStatus.FLAKY if Status.PASSED in seen else CaseStatus.FAILED
        return CaseStatus(seen.pop()) if len(seen) == 1 else CaseStatus.INCOMPLETE

    @property
    def passed(self) -> bool:
        return self.status == CaseStatus.PASSED

    @property
    def failing(self) -> bool:
        return self.status in (CaseStatus.FAILED, CaseStatus.FLAKY)

    @property
    def tally(self) -> tuple[int, int]:
        """How many launches failed, of those that passed or failed."""
        statuses = [attempt.status for attempt in self.attempts]
        failed = statuses.count(Status.FAILED)
        return failed, failed + statuses.count(Status.PASSED)

    @cached_property
    def telling(self) -> Attempt:
        """The attempt that best explains the status."""
        return min(
            self.attempts, key=lambda a: (a.status != Status.FAILED, a.status == Status.PASSED)
        )

    @property
    def origin(self) -> str:
        """As in "gpu-hardware on node-b"."""
        attempt = self.telling
        hosts = sorted({row.host for row in attempt.rank_results if row.rank in attempt.culprits})
        cause = attempt.cause if attempt.cause != Cause.UNKNOWN else None
        return " ".join(filter(None, [cause, f"on {', '.join(hosts)}" * bool(hosts)]))

    @cached_property
    def launches(self) -> list[tuple[Attempt, dict[Measure, float]]]:
        """The launches whose values can be believed."""
        # Each row of a cut-off nccl-tests table was finished and checked.
        good = (Status.PASSED, Status.INCOMPLETE) if self.imported else (Status.PASSED,)
        return [(row, combine_ranks(row.metrics)) for row in self.attempts if row.status in good]

    @cached_property
    def measures(self) -> dict[Measure, None]:
        """An ordered set."""
        return dict.fromkeys(measure for _, values in self.launches for measure in values)

    @property
    def undisturbed(self) -> bool:
        return all(attempt.exclusive and attempt.comparable for attempt, _ in self.launches)

    @cached_property
    def headline(self) -> Measure | None:
        """The one measure that stands for the case."""
        if STEP in self.measures:
            return STEP
        own = [item for item in self.measures if item.name not in SETUP]
        for kind in (Kind.TIME, Kind.RATE):
            if alike := [item for item in own if item.kind is kind]:
                return max(alike, key=lambda item: item.size or 0)
        return None

    def values(self, measure: Measure) -> list[float]:
        found = (measure.value_in(values) for _, values in self.launches)
        return [value for value in found if value is not None]

    def typical(self, measure: Measure) -> float | None:
        """The median over launches."""
        values = self.values(measure)
        if not values:
            return None
        return math.nan if any(map(math.isnan, values)) else median(values)

    def fair_values(self, measure: Measure) -> dict[int, float]:
        """By round, the values that a verdict may rest on. Neighbours don't disturb memory."""
        return {
            attempt.repeat: value
            for attempt, values in self.launches
            if attempt.comparable
            and (attempt.exclusive or measure.kind is Kind.MEMORY)
            and (value := measure.value_in(values)) is not None
            and not math.isnan(value)
        }


@dataclass
class Side:
    """One stack of one run: a column of the case-by-stack table."""

    label: str
    stack: str
    run: Run
    outcomes: dict[str, Outcome]  # by case, in the plan's order

    @property
    def nodes(self) -> list[StackOnNode]:
        return [node for node in self.run.stacks_on_nodes if node.stack == self.stack]

    @property
    def imported(self) -> bool:
        return self.run.manifest.profile == NCCL_TESTS


def sides_of(run: Run) -> list[Side]:
    """The run's stacks, baseline first."""
    manifest = run.manifest
    grouped: dict[str, dict[str, list[Attempt]]] = {
        stack["name"]: defaultdict(list) for stack in manifest.stacks
    }
    for attempt in run.standing:
        grouped.setdefault(attempt.stack, defaultdict(list))[attempt.case].append(attempt)
    position = {case["id"]: index for index, case in enumerate(manifest.cases)}

    def outcome(attempts: list[Attempt]) -> Outcome:
        failures = [attempt for attempt in attempts if attempt.status == Status.FAILED]
        entries = [known_failure(manifest.policy, attempt) for attempt in failures or attempts[:1]]
        known = entries[0] if all(entries) else None
        required = is_required(manifest.policy, attempts[0])
        imported = manifest.profile == NCCL_TESTS
        return Outcome(attempts, known.reason if known else None, required, imported)

    sides = []
    for stack, cases in grouped.items():
        ordered = sorted(cases, key=lambda case: position.get(case, len(position)))
        sides.append(Side(stack, stack, run, {case: outcome(cases[case]) for case in ordered}))
    return sides


@dataclass
class Pair:
    baseline: Side
    candidate: Side

    @property
    def alternated(self) -> bool:
        """Whether the two took turns on the same GPUs, round by round."""
        return self.baseline.run is self.candidate.run and not self.baseline.imported

    @property
    def overlaid(self) -> bool:
        """Whether one of our sweeps is laid over one from nccl-tests."""
        return self.baseline.imported != self.candidate.imported

    @property
    def cases(self) -> list[str]:
        if self.overlaid:
            return [case for case in self.baseline.outcomes if case in self.candidate.outcomes]
        return list({**self.baseline.outcomes, **self.candidate.outcomes})


@dataclass
class Pairing:
    sides: list[Side]
    pairs: list[Pair]
    dropped: list[str] = field(default_factory=list)  # stacks that only the first run has
    added: list[str] = field(default_factory=list)  # stacks that only the second run has


def within(run: Run) -> Pairing:
    sides = sides_of(run)
    return Pairing(sides, [Pair(sides[0], side) for side in sides[1:]])


def between(first: Run, second: Run) -> Pairing:
    old, new = sides_of(first), sides_of(second)
    for name, sides in zip(_run_names(first, second), (old, new), strict=True):
        for side in sides:
            side.label = name if len(old) == len(new) == 1 else f"{name}:{side.stack}"
    pairs = [Pair(a, b) for a in old for b in new if a.stack == b.stack]
    if not pairs and 1 in (len(old), len(new)):
        pairs = [Pair(a, b) for a in old for b in new]
    if not pairs:
        raise UsageError(
            f"{first.path} ({', '.join(side.stack for side in old)}) and {second.path} "
            f"({', '.join(side.stack for side in new)}) have no stack name in common. "
            "Give the stacks the same names in both matrices, or compare each run on its own."
        )
    for pair in pairs:
        if pair.overlaid:
            theirs, ours = sorted((pair.baseline, pair.candidate), key=lambda s: not s.imported)
            _adopt_case_ids(theirs, ours)
        elif pair.baseline.imported:
            _adopt_case_ids(pair.candidate, pair.baseline)
            _adopt_case_ids(pair.baseline, pair.candidate)
    used = {id(side): side for pair in pairs for side in (pair.baseline, pair.candidate)}
    dropped, added = ([s.stack for s in sides if id(s) not in used] for sides in (old, new))
    return Pairing(list(used.values()), pairs, dropped, added)


def _run_names(first: Run, second: Run) -> tuple[str, str]:
    for depth in (1, 2):
        a, b = ("/".join(run.path.parts[-depth:]) for run in (first, second))
        if a != b:
            return a, b
    return "before", "after"


def _adopt_case_ids(theirs: Side, other: Side) -> None:
    """File each nccl-tests table under the other side's ids for what it measured."""
    renamed = {}
    for case, table in theirs.outcomes.items():
        if other.imported:
            free = [
                o.attempts[0] for name, o in other.outcomes.items() if name not in theirs.outcomes
            ]
            twins = [attempt.case for attempt in stands_for(table.attempts[0], free)]
        else:
            twins = [name for name, sweep in other.outcomes.items() if _same_sweep(table, sweep)]
        renamed.update({name: replace(table) for name in twins or [case]})
    theirs.outcomes = renamed


def stands_for(launch: Attempt, tables: list[Attempt]) -> list[Attempt]:
    """The tables that a launch of nccl-tests was to measure, if it died before its first row."""
    alike = [
        table
        for table in ([] if launch.params else tables)
        if table.params
        and _collective(launch) in (_collective(table), UNNAMED)
        and launch.ranks in (table.ranks, 0)
    ]
    return alike if len({(_collective(table), table.ranks) for table in alike}) == 1 else []


def _collective(attempt: Attempt) -> str:
    return attempt.case.partition("[")[0]


def _same_sweep(table: Outcome, sweep: Outcome) -> bool:
    def identity(outcome: Outcome) -> tuple[object, ...]:
        attempt = outcome.attempts[0]
        dtype, op = attempt.params.get("dtype", "float32"), attempt.params.get("op", "sum")
        return _collective(attempt), attempt.ranks, dtype, op

    # A passing case without sizes checks the same collective, but is no sweep.
    swept = not sweep.launches or any(measure.size for measure in sweep.measures)
    return swept and identity(table) == identity(sweep)
