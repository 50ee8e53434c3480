"""Compares the stacks of one run, or two runs."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from harness.comparison import wording
from harness.comparison.changes import Change, divergence_change, find_changes
from harness.comparison.differences import Difference, find_differences
from harness.comparison.divergence import Divergence, Likeness, Tensors, compare_tensors
from harness.comparison.nccl_tests import load_nccl_tests
from harness.comparison.sides import Pair, Pairing, Side, between, within
from harness.comparison.slow_nodes import SlowNodes, Survey, survey
from harness.errors import UsageError
from harness.model.records import Policy
from harness.model.vocabulary import ChangeVerdict, ExitStatus, Status
from harness.results import store
from harness.results.tables import Run, load_run

RunLike = Run | str | os.PathLike[str]

_GRAVEST_FIRST = list(ChangeVerdict)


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
        changes = self.by_cell.get((case, pair.baseline.label, pair.candidate.label), [])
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
        return wording.summary_of(self)

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to doubt the comparison."""
        return wording.warnings_of(self)

    @cached_property
    def notes(self) -> list[str]:
        """What was left unsettled, and how to settle it."""
        return list(wording.notes_of(self)) if self.pairs else []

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
    def by_cell(self) -> dict[tuple[str, str, str], list[Change]]:
        """The changes by case, baseline and stack."""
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
