"""Compares the stacks of one run, or two runs."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from harness.comparison.changes import TENSORS, Change, divergence_change, find_changes
from harness.comparison.curves import curves_of
from harness.comparison.differences import Difference, find_differences, unlike_conditions
from harness.comparison.divergence import Divergence, Likeness, Tensors, compare_tensors
from harness.comparison.measures import STEP, Kind
from harness.comparison.nccl_tests import load_nccl_tests
from harness.comparison.sides import Outcome, Pair, Pairing, Side, between, within
from harness.comparison.slow_nodes import Fault, SlowNodes, Survey, survey
from harness.errors import UsageError, unknown
from harness.model.records import Policy
from harness.model.vocabulary import CaseStatus, ChangeVerdict, ExitStatus, Status
from harness.results import store
from harness.results.tables import Run, load_run
from harness.text import plural

RunLike = Run | str | os.PathLike[str]

_GRAVEST_FIRST = list(ChangeVerdict)
_LIKENESSES = {
    Likeness.DIVERGED: "diverged",
    Likeness.UNKNOWN: "with no tensors to compare",
    Likeness.ROUNDING: "within rounding",
    Likeness.IDENTICAL: "bit-identical",
}


def _is_number(change: Change) -> bool:
    return change.measure is not None and change.measure.kind is Kind.NUMBER


def gravity(change: Change) -> tuple[bool, bool, int, float]:
    """A sort key that puts first what most needs attention."""
    size = abs(math.log(change.ratio)) if change.ratio and change.ratio > 0 else 0.0
    return not change.fails, not change.untested, _GRAVEST_FIRST.index(change.verdict), -size


@dataclass(repr=False)
class Comparison:
    pairing: Pairing
    policy: Policy
    changes: list[Change]
    differences: list[Difference]
    unfinished: list[str]  # the runs that ought to have a verdict, and have none
    tensors: list[Tensors] = field(default_factory=list)  # for runs made with --diverge

    def __repr__(self) -> str:
        return f"Comparison({self.summary!r})"

    @property
    def sides(self) -> list[Side]:
        return self.pairing.sides

    @property
    def pairs(self) -> list[Pair]:
        return self.pairing.pairs

    @cached_property
    def cases(self) -> list[str]:
        paired = [case for pair in self.pairs for case in pair.cases]
        if paired:
            return list(dict.fromkeys(paired))
        return list(dict.fromkeys(case for side in self.sides for case in side.outcomes))

    def changes_of(self, case: str, pair: Pair, *, minor: bool = False) -> list[Change]:
        changes = self._by_cell.get((case, pair.baseline.label, pair.candidate.label), [])
        return [change for change in changes if minor or not change.minor]

    def heading(self, pair: Pair) -> str:
        """The name of the column that holds a pair's verdicts."""
        if len(self.pairs) == 1:
            return "change"
        return f"{pair.candidate.label} vs {pair.baseline.label}"

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per case: its status on each stack, then its gravest verdict."""
        columns: list[tuple[str, list[str | None]]] = []
        for side in self.sides:
            outcomes = [side.outcomes.get(case) for case in self.cases]
            columns.append((side.label, [str(item.status) if item else None for item in outcomes]))
        for pair in self.pairs:
            worst = [min(self.changes_of(c, pair), key=gravity, default=None) for c in self.cases]
            columns.append((self.heading(pair), [str(c.verdict) if c else None for c in worst]))
        return pd.DataFrame(
            list(zip(*(values for _, values in columns), strict=True)),
            columns=[name for name, _ in columns],
            index=pd.Index(self.cases, name="case"),
        )

    @cached_property
    def compared(self) -> int:
        """How many times a case has a result on both sides."""
        return sum(
            all(
                (outcome := side.outcomes.get(case)) and (outcome.failing or outcome.launches)
                for side in (pair.baseline, pair.candidate)
            )
            and (not pair.overlaid or bool(self.changes_of(case, pair)))
            for pair in self.pairs
            for case in pair.cases
        )

    @property
    def damaged(self) -> bool:
        """Whether a file of nccl-tests output was cut off, or holds only an error."""
        return any((side.run.verdict or {}).get("damaged") for side in self.sides)

    @cached_property
    def slow_nodes(self) -> list[SlowNodes]:
        """Among nccl-tests launches on different nodes: those that the baseline didn't have."""
        found = [] if self.pairs else [f for s in self._surveys.values() for f in s.faults]
        for pair in self.pairs:
            old, new = (self._surveys[side.label] for side in (pair.baseline, pair.candidate))
            known = [(fault.case, fault.nodes) for fault in old.faults]
            found += [fault for fault in new.faults if (fault.case, fault.nodes) not in known]
        return found

    @property
    def surveyed(self) -> int:
        """How many nodes and pairs of nodes were compared, where there is only one stack."""
        return 0 if self.pairs else sum(item.places for item in self._surveys.values())

    @property
    def divergences(self) -> list[Divergence]:
        return [item.divergence for item in self.tensors if item.divergence]

    @cached_property
    def exit_status(self) -> ExitStatus:
        if self.slow_nodes or any(change.fails for change in self.changes):
            return ExitStatus.FAILED
        if self.surveyed:
            return ExitStatus[self._launch_status.name]
        untested = any(change.untested for change in self.changes)
        untested |= any(item.likeness == Likeness.UNKNOWN for item in self.tensors)
        gaps = self.unfinished or self.damaged or self.pairing.dropped
        if untested or gaps or not self.compared:
            return ExitStatus.INCOMPLETE
        return ExitStatus.PASSED

    @cached_property
    def summary(self) -> str:
        """Short phrases, as in "1 new failure, 1 regression". Each counts cases, not metrics."""
        if self.surveyed:
            return self._survey_summary()

        def count(verdict: ChangeVerdict, where: Callable[[Change], bool] = lambda _: True) -> int:
            return sum(
                any(change.verdict == verdict and where(change) for change in changes)
                for changes in self._by_cell.values()
            )

        v = ChangeVerdict
        counted = [
            (n := count(v.NEW_FAILURE, lambda c: c.fails), plural(n, "new failure")),
            (n := count(v.SLOWER), plural(n, "regression")),
            (n := count(v.DRIFT, lambda c: c.not_finite), f"{n:,} with values no longer finite"),
            (
                n := count(v.DRIFT, lambda c: c.fails and not c.not_finite and c.metric != TENSORS),
                f"{n:,} with {self._drifting()} beyond the threshold",
            ),
            *(
                (n := sum(item.likeness == word for item in self.tensors), f"{n:,} {phrase}")
                for word, phrase in _LIKENESSES.items()
            ),
            (len(self.slow_nodes), self._slow_nodes_named()),
            (n := count(v.FLAKY), f"{n:,} flaky"),
            (n := count(v.MISSING, lambda c: c.measure is None), f"{n:,} missing"),
            (n := len(self.pairing.dropped), f"{plural(n, 'stack')} missing"),
            (n := count(v.NEW_FAILURE, lambda c: not c.fails), plural(n, "known failure")),
            (n := count(v.STILL_FAILING), f"{n:,} still failing"),
            (n := count(v.MISSING, lambda c: bool(c.measure)), f"{n:,} with metrics missing"),
            (n := count(v.DRIFT, lambda c: not c.fails), f"{n:,} with numerical drift"),
            (n := count(v.FIXED), f"{n:,} fixed"),
            (n := count(v.FASTER), f"{n:,} improved"),
            (
                n := count(v.INCONCLUSIVE, lambda c: not (c.minor or _is_number(c))),
                f"{n:,} inconclusive in speed or memory",
            ),
            (n := count(v.INCONCLUSIVE, _is_number), f"{n:,} not seeded, so learning not judged"),
            (n := len(self._untimed), f"{n:,} with speed not judged"),
        ]
        phrases = [phrase for number, phrase in counted if number]
        if self.exit_status == ExitStatus.PASSED and not (count(v.NEW_FAILURE) or count(v.FLAKY)):
            phrases.insert(0, f"no new failure in {plural(self.compared, 'case')}")
        if self.unfinished:
            phrases.append(plural(len(self.unfinished), "unfinished run"))
        if self.damaged:
            phrases.append("not every file held its table")
        if not self.compared and self.exit_status != ExitStatus.FAILED:
            phrases.append("nothing could be compared")
        return ", ".join(phrases)

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to doubt the comparison."""
        found = [warning for pair in self.pairs for warning in unlike_conditions(pair)]
        found += [
            f"{path} has no verdict: it is still going, or its driver was killed."
            for path in self.unfinished
        ]
        found += [f"Stack {name} is only in the first run." for name in self.pairing.dropped]
        found += [f"Stack {name} is only in the second run." for name in self.pairing.added]
        for pair in self.pairs:
            if pair.overlaid and not any(self.changes_of(case, pair) for case in pair.cases):
                table = pair.baseline if pair.baseline.imported else pair.candidate
                found.append(
                    f"The run has no undisturbed sweep with the collective, ranks, dtype and sizes "
                    f"of {', '.join(table.outcomes)}. Make one with: rankcheck run collectives "
                    "--profile bench --ranks N"
                )
        found += self._doubts_about_jobs()
        for side in self.sides if self.pairs or self.surveyed else []:
            if side.imported:
                found += (side.run.verdict or {}).get("notes", [])
                for case, outcome in side.outcomes.items():
                    details = [label for attempt in outcome.attempts for label in attempt.labels]
                    if outcome.failing:
                        details.insert(0, outcome.telling.message)
                    found += [f"{side.label}: {case}: {detail}" for detail in details]
            elif cut := sum(o.status == CaseStatus.INCOMPLETE for o in side.outcomes.values()):
                found.append(f"{side.label} is unfinished: {plural(cut, 'case')} incomplete.")
        return list(dict.fromkeys(found))

    @cached_property
    def notes(self) -> list[str]:
        """What was left unsettled, and how to settle it."""
        return list(self._notes()) if self.pairs else []

    def to_json(self) -> dict[str, Any]:
        def strict(change: Change | Divergence) -> dict[str, Any]:
            return {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in vars(change).items()
            }

        return {
            "exit_status": int(self.exit_status),
            "summary": self.summary,
            "stacks": [side.label for side in self.sides],
            "time_threshold": self.policy.time_threshold,
            "memory_threshold": self.policy.memory_threshold,
            "thresholds": self.policy.thresholds,
            "changes": [strict(change) for change in self.changes],
            "divergences": [strict(item) for item in self.divergences],
            "slow_nodes": [asdict(fault) for fault in self.slow_nodes],
            "differences": [asdict(difference) for difference in self.differences],
            "warnings": self.warnings,
            "notes": self.notes,
        }

    @cached_property
    def _by_cell(self) -> dict[tuple[str, str, str], list[Change]]:
        cells = defaultdict(list)
        for change in self.changes:
            cells[change.case, change.baseline, change.stack].append(change)
        return dict(cells)

    @cached_property
    def _surveys(self) -> dict[str, Survey]:
        return {side.label: survey(side) for side in self.sides}

    @property
    def _launch_status(self) -> Status:
        return Status((self.sides[0].run.verdict or {}).get("status", Status.INCOMPLETE))

    def _slow_nodes_named(self) -> str:
        nodes = sorted({f.nodes[0] for f in self.slow_nodes if f.kind == Fault.NODE})
        others = {tuple(f.nodes) for f in self.slow_nodes if f.kind != Fault.NODE}
        named = [f"node {node}" for node in nodes] + [
            f"pair {' and '.join(hosts)}" if len(hosts) == 2 else "many links"
            for hosts in sorted(others, key=lambda hosts: (len(hosts) == 2, hosts))
        ]
        more = f" and {len(named) - 3} more" * (len(named) > 3)
        return f"slow or failing: {', '.join(named[:3])}{more}"

    def _survey_summary(self) -> str:
        found = self._slow_nodes_named() if self.slow_nodes else "no slow node or link"
        tables = (self.sides[0].run.verdict or {}).get("summary", "")
        return f"{found}, of {self.surveyed:,} pairs or nodes measured; {tables}"

    def _drifting(self) -> str:
        moved = (c.metric for c in self.changes if c.verdict == ChangeVerdict.DRIFT and c.fails)
        return " or ".join([name for name in dict.fromkeys(moved) if name != TENSORS][:3])

    @cached_property
    def _jobs(self) -> list[tuple[Pair, str, Outcome, Outcome]]:
        """Users' own jobs that passed on both sides."""
        both = [
            (pair, case, old, new)
            for pair in self.pairs
            for case, old in pair.baseline.outcomes.items()
            if old.launches and (new := pair.candidate.outcomes.get(case)) and new.launches
        ]
        cases = (case for side in self.sides for case in side.run.manifest.cases)
        scripts = {case["id"] for case in cases if case.get("function", "") is None}
        return [item for item in both if item[1] in scripts or item[2].telling.digests]

    @cached_property
    def _untimed(self) -> list[str]:
        """Jobs whose speed has no verdict, not even an inconclusive one."""
        return [
            case
            for pair, case, _, _ in self._jobs
            if not any(change.measure == STEP for change in self.changes_of(case, pair))
        ]

    def _doubts_about_jobs(self) -> Iterator[str]:
        for change in self.changes:
            if change.verdict == ChangeVerdict.INCONCLUSIVE and _is_number(change):
                yield (
                    f"{change.case} is {change.note}, so its {change.metric} can't be compared. "
                    "Seed it, or pass --diverge, which does."
                )
        for pair, case, old, new in self._jobs:
            before, after = (max(map(max, curves_of(o, STEP.name)), default=0) for o in (old, new))
            if not (before or after):
                yield f"{case} made no optimizer step, so its learning and speed weren't judged."
            elif before != after:
                yield (
                    f"{case} made {plural(after, 'step')} on {pair.candidate.label}, and "
                    f"{before:,} on {pair.baseline.label}."
                )
        recorded = {
            m.name for side in self.sides for o in side.outcomes.values() for m in o.measures
        }
        for name in self.policy.thresholds if self.pairs and recorded else ():
            if name not in recorded:
                known = sorted({*recorded, "time", "memory"})
                yield f"A threshold judged nothing: {unknown('metric', name, known)}"

    def _notes(self) -> Iterator[str]:
        yield from (item.sentence for item in self.tensors)
        if self.tensors and self._untimed:
            yield "Fingerprints slow a job, so speed and memory aren't judged under --diverge."
            return
        outcomes = [(case, side.outcomes.get(case)) for side in self.sides for case in self.cases]
        if shared := {case for case, o in outcomes if o and o.headline and not o.undisturbed}:
            yield (
                f"No speed verdict for launches that shared nodes or GPUs, or were profiled "
                f"({plural(len(shared), 'case')}). --repeat or --profile bench gives each case "
                "its nodes to itself."
            )
        unsettled = (change for change in self.changes if not change.minor)
        totals = sorted((c.launches or 0) + c.more_repeats for c in unsettled if c.more_repeats)
        if totals:
            total = totals[len(totals) * 3 // 4]
            how = f"--repeat {total}"
            if any(side.imported for side in self.sides):
                how = (
                    f"{total} launches a side (put their nccl-tests outputs in one file or folder)"
                )
            yield f"About {how} would settle most of what is inconclusive."
        if any(c.p is not None for c in self.changes) and not self.pairs[0].alternated:
            yield "These launches did not take turns, so drift in the cluster counts as a change."


def load(source: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Run:
    """A run directory, or the output of nccl-tests in any number of files and folders."""
    paths = [Path(item).expanduser().absolute() for item in (source, *more)]
    for path in paths:
        # A folder of runs, or a run that has lost a file, is for load_run to explain.
        marks = (store.MANIFEST, store.ATTEMPTS, f"*/{store.MANIFEST}")
        if not path.exists() or any(next(path.glob(mark), None) for mark in marks):
            run = load_run(path)
            if more:
                raise UsageError(f"{path} is a run directory. Compare at most two of those.")
            return run
    return load_nccl_tests(*paths)


def compare(
    run: RunLike, other: RunLike | None = None, *, threshold: float | None = None
) -> Comparison:
    """Set a run's stacks against its first, or `other` against `run`.

    `threshold` is the smallest change in time or memory that matters, as a fraction.
    """
    given = [run] if other is None else [run, other]
    runs = [item if isinstance(item, Run) else load(item) for item in given]
    pairing = within(runs[0]) if other is None else between(*runs)
    policy = runs[-1].manifest.policy
    if threshold is not None:
        if not 0 < threshold < math.inf:
            raise UsageError(f"the threshold must be above 0, as 0.05 is for 5%; got {threshold}.")
        policy = replace(policy, time_threshold=threshold, memory_threshold=threshold)
    differences = [item for pair in pairing.pairs for item in find_differences(pair)]
    # A run compares its own stacks on the way to its verdict, so it can't have one yet.
    own = other is None and isinstance(run, Run)
    unfinished = [str(item.path) for item in runs if item.verdict is None and not own]
    tensors = compare_tensors(pairing.pairs)
    changes = [divergence_change(item.divergence) for item in tensors if item.divergence]
    changes += find_changes(pairing.pairs, policy)
    return Comparison(pairing, policy, changes, differences, unfinished, tensors)
