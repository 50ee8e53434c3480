"""A run directory as pandas tables."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from harness.errors import UsageError
from harness.model.records import Attempt, Manifest, Metric, RankResult, StackOnNode, Verdict
from harness.model.vocabulary import Status, Word
from harness.results import store
from harness.results.folders import find_runs
from harness.results.verdict import reconciled, standing, verdict_of, with_gap
from harness.text import plural

_KEY = ["case", "stack", "attempt"]
# A record's fields are its table's columns, apart from these.
_NESTED = {"params", "rank_results", "metrics", "timeline"}
_CASE_COLUMNS = [item.name for item in fields(Attempt) if item.name not in _NESTED]
_RANK_COLUMNS = [item.name for item in fields(RankResult) if item.name not in {*_NESTED, *_KEY}]
_METRIC_COLUMNS = sorted((item.name for item in fields(Metric)), key="samples".__eq__)
_METRIC_CONTEXT = ["repeat", "status", "exclusive", "comparable"]
_VERSION_COLUMNS = ["python", "torch", "cuda", "nccl", "cudnn", "driver"]


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """A large run is a million small objects, which the collector would scan again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass
class Run:
    """One run. `cases`, `ranks`, `metrics` and `stacks` are DataFrames."""

    path: Path
    manifest: Manifest
    attempts: list[Attempt]  # planned launches that never ran are here too, as incomplete
    stacks_on_nodes: list[StackOnNode]
    verdict: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {len(self.attempts)} attempts)"

    @cached_property
    def standing(self) -> list[Attempt]:
        """One attempt for each planned launch."""
        return standing(self.attempts)

    @cached_property
    def cases(self) -> pd.DataFrame:
        columns = {name: _column(self.attempts, name) for name in _CASE_COLUMNS}
        table = pd.DataFrame(columns)
        names = dict.fromkeys(name for row in self.attempts for name in row.params)
        for offset, name in enumerate(names, table.columns.to_list().index("status")):
            values = pd.Series([row.params.get(name) for row in self.attempts], dtype=object)
            # Whole numbers stay whole where another suite leaves the column empty.
            whole = all(type(value) is int for value in values.dropna())
            column = f"param_{name}" if name in _CASE_COLUMNS else name
            table.insert(offset, column, values.convert_dtypes() if whole else values)
        return table

    @cached_property
    def ranks(self) -> pd.DataFrame:
        table = self._unnest("rank_results", _RANK_COLUMNS, [])
        table["log"] = [f"{self.path}/{log}" if isinstance(log, str) else None for log in table.log]
        return table.astype({"exit_code": "Int64"})

    @cached_property
    def metrics(self) -> pd.DataFrame:
        table = self._unnest("metrics", _METRIC_COLUMNS, _METRIC_CONTEXT)
        return table.astype({"size": "Int64", "value": float})

    @cached_property
    def stacks(self) -> pd.DataFrame:
        rows = [{**vars(row), **row.versions} for row in self.stacks_on_nodes]
        first = ["stack", "host", *_VERSION_COLUMNS]
        stored = [item.name for item in fields(StackOnNode)]
        libraries = [name for row in self.stacks_on_nodes for name in row.versions]
        return pd.DataFrame(rows, columns=list(dict.fromkeys([*first, *libraries, *stored])))

    @_uncollected()
    def _unnest(self, nested: str, inner: list[str], context: list[str]) -> pd.DataFrame:
        items = [item for row in self.attempts for item in getattr(row, nested)]
        outer = pd.DataFrame({name: _column(self.attempts, name) for name in (*_KEY, *context)})
        repeats = [len(getattr(row, nested)) for row in self.attempts]
        outer = outer.loc[outer.index.repeat(repeats)].reset_index(drop=True)
        own = pd.DataFrame({name: [getattr(item, name) for item in items] for name in inner})
        return pd.concat([outer[_KEY], own, outer[context]], axis=1)


@dataclass
class Runs:
    """Many runs, oldest first. Each table is theirs together, with `run` and `timestamp`."""

    runs: dict[str, Run]  # by name
    started: dict[str, datetime]

    def __repr__(self) -> str:
        return f"Runs({plural(len(self.runs), 'run')})"

    @cached_property
    def cases(self) -> pd.DataFrame:
        return self._joined("cases")

    @cached_property
    def ranks(self) -> pd.DataFrame:
        return self._joined("ranks")

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return self._joined("metrics")

    @cached_property
    def stacks(self) -> pd.DataFrame:
        return self._joined("stacks")

    def _joined(self, name: str) -> pd.DataFrame:
        tables = [getattr(run, name) for run in self.runs.values()]
        # An empty table's columns have no types, and would spoil the others'.
        joined = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
        joined = joined.rename(columns={"run": "param_run", "timestamp": "param_timestamp"})
        lengths = [len(table) for table in tables]
        times = pd.to_datetime([self.started[run] for run in self.runs], utc=True)
        joined.insert(0, "run", pd.Index(list(self.runs)).repeat(lengths))
        joined.insert(1, "timestamp", times.repeat(lengths))
        return joined


def _column(attempts: list[Attempt], name: str) -> list[Any]:
    """Plain strings, so that a table can be pickled or saved without this package."""
    values = (getattr(attempt, name) for attempt in attempts)
    return [str(value) if isinstance(value, Word) else value for value in values]


@_uncollected()
def load_run(directory: str | os.PathLike[str]) -> Run:
    path = Path(directory).expanduser().absolute()
    manifest = store.read_manifest(path)
    # The verdict first: the attempts that it counted were written before it.
    verdict = store.read_verdict(path)
    attempts = reconciled(manifest, store.read_attempts(path))
    if verdict and (lost := _results_lost(verdict, attempts)):
        gap = f"{store.ATTEMPTS} lacks {lost} of the results that the run had"
        verdict = with_gap(verdict_of(manifest, attempts), gap)
    saved = json.loads(json.dumps(asdict(verdict))) if verdict else None
    return Run(path, manifest, attempts, store.read_stacks(path), saved)


@_uncollected()
def load_runs(sources: Iterable[str | os.PathLike[str]]) -> Runs:
    """Run directories, and folders of them. One that can't be read is left out, with a warning."""
    found, left_out = find_runs(sources)
    runs = {}
    for run in found:
        try:
            runs[run.name] = load_run(run.path)
        except UsageError as error:
            left_out.append(f"Left out: {error}")
    if not runs:
        raise UsageError(f"no run can be read. {left_out[-1]}")
    for warning in left_out:
        warnings.warn(warning, stacklevel=4)
    return Runs(runs, {run.name: run.started for run in found})


def _results_lost(verdict: Verdict, attempts: list[Attempt]) -> int:
    """As when a copy of the directory was cut off."""
    counted = sum(number for name, number in verdict.counts.items() if name != Status.INCOMPLETE)
    return max(counted - sum(attempt.status != Status.INCOMPLETE for attempt in attempts), 0)
