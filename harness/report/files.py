"""Writes a run's reports, and its tables as CSV and Parquet."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path

import pandas as pd

from harness.comparison.changes import Change
from harness.comparison.compare import compare
from harness.comparison.sides import NCCL_TESTS
from harness.errors import UsageError, unknown
from harness.report.content import Content
from harness.report.html import render_html
from harness.report.junit import render_junit
from harness.report.markdown import render_markdown
from harness.results.policy import known_failure
from harness.results.tables import Run
from harness.text import printable

_DOCUMENTS = {
    "html": ("report.html", render_html),
    "junit": ("junit.xml", render_junit),
    "markdown": ("report.md", render_markdown),
}
FORMATS = (*_DOCUMENTS, "csv", "parquet")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_reports(
    run: Run,
    formats: Iterable[str] = tuple(_DOCUMENTS),
    directory: str | os.PathLike[str] | None = None,
    *,
    baseline: Run | None = None,
    threshold: float | None = None,
) -> list[Path]:
    """Write into `directory`, or else the run's own, and return the files."""
    wanted = list(dict.fromkeys(formats))
    for name in wanted:
        if name not in FORMATS:
            raise UsageError(unknown("format", name, FORMATS))
    runs = (run,) if baseline is None else (baseline, run)
    content = Content(run, compare(*runs, threshold=threshold), baseline is not None)
    folder = _default_directory(run) if directory is None else Path(directory)
    return [write_whole(folder / name, write) for name, write in _files(content, wanted)]


def write_whole(path: Path, content: str | Callable[[Path], object]) -> Path:
    """At once, since someone may be reading the last report while this one is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_file = path.with_name(f".{path.name}.partial")
    if isinstance(content, str):
        partial_file.write_bytes(content.encode())
    else:
        content(partial_file)
    return partial_file.replace(path)


def _default_directory(run: Run) -> Path:
    if run.manifest.profile != NCCL_TESTS:
        return run.path
    return run.path.with_name(f"{run.path.name if run.path.is_dir() else run.path.stem}-report")


def _files(
    content: Content, formats: list[str]
) -> Iterator[tuple[str, str | Callable[[Path], object]]]:
    for kind in formats:
        if kind in _DOCUMENTS:
            name, render = _DOCUMENTS[kind]
            yield name, render(content)
        else:
            write = _write_csv if kind == "csv" else _write_parquet
            for name, table in _tables(content):
                yield f"{name}.{kind}", partial(write, table)


def _tables(content: Content) -> Iterator[tuple[str, pd.DataFrame]]:
    run = content.run
    known = [known_failure(run.manifest.policy, attempt) for attempt in run.attempts]
    reasons = pd.Series([entry.reason if entry else None for entry in known], dtype=object)
    yield "cases", run.cases.assign(known_failure=reasons)
    yield "ranks", run.ranks
    yield "metrics", run.metrics
    yield "stacks", run.stacks
    if content.comparison.pairs:
        rows = [vars(change) for change in content.comparison.changes]
        changes = pd.DataFrame(rows, columns=[item.name for item in fields(Change)])
        whole = {item.name: "Int64" for item in fields(Change) if item.type == "int | None"}
        yield "changes", changes.astype(whole)


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    safe = table.rename(columns=_inert)
    for name, column in safe.items():
        if not pd.api.types.is_numeric_dtype(column):
            safe[name] = pd.Series([_inert(value) for value in column], dtype=object)
    safe.to_csv(path, index=False)


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    import pyarrow

    def storable(column: pd.Series) -> bool:
        try:
            kind = pyarrow.array(column, from_pandas=True).type
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            return False
        # A struct would give every row every other row's keys.
        return "struct" not in str(kind)

    uniform = table.copy()
    for name, column in table.items():
        if column.dtype == object and not storable(column):
            uniform[name] = [None if value is None else _as_text(value) for value in column]
    uniform.to_parquet(path, index=False)


def _as_text(value: object) -> str:
    return printable(value) if isinstance(value, str) else json.dumps(value, default=str)


def _inert(value: object) -> object:
    """Text that a spreadsheet shows rather than evaluates."""
    if not isinstance(value, (str, list, tuple, dict)):
        return value
    text = _as_text(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
