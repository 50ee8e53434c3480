"""One run, boiled down to a tally for each case and a cost for each measure.

A year of full runs is a gigabyte of JSON, so this reads only the columns that it needs, with Arrow.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from harness.comparison.measures import Kind, read_unit
from harness.errors import UsageError
from harness.model.launchers import Launcher
from harness.model.vocabulary import Status
from harness.results import store

#: In a large run's directory, so that it is read only once. It may be deleted.
CACHE = "for-history.json"
_CACHE_FORMAT = 1
_WORTH_CACHING = 1_000_000  # bytes
_TEXT, _WHOLE, _FLAG = pa.string(), pa.int64(), pa.bool_()
_METRIC = {"rank": _WHOLE, "name": _TEXT, "unit": _TEXT, "value": pa.float64(), "size": _WHOLE}
_COLUMNS = pa.schema(
    dict.fromkeys(("case", "stack", "status", "start"), _TEXT)
    | dict.fromkeys(("exclusive", "comparable"), _FLAG)
    | {"labels": pa.list_(_TEXT), "metrics": pa.list_(pa.struct(_METRIC))}
)
_BASE_UNITS = {Kind.TIME: "s", Kind.MEMORY: "bytes"}


@dataclass(frozen=True)
class Digest:
    cases: list[tuple[str, str, int, int]]  # stack, case, launches that failed, and that passed
    measures: list[tuple[str, str, int | None]]  # name, unit, size
    # Three columns: a place in `cases`, one in `measures`, and the log of the median cost.
    case_places: list[int]
    measure_places: list[int]
    logs: list[float]
    alone: bool  # every timed launch had its nodes to itself
    reused: bool  # some ran one after another in the same ranks


def digest_of(run: Path) -> Digest:
    journal, cache = run / store.ATTEMPTS, run / CACHE
    if not journal.exists():
        return _digest(_COLUMNS.empty_table())
    status = journal.stat()
    stamp = [status.st_size, status.st_mtime_ns]
    saved = {}
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        if (found := json.loads(cache.read_bytes()))["format"] == _CACHE_FORMAT:
            saved = found
    if saved.get("stamp") == stamp:
        return Digest(**saved["digest"])
    # A copy, as from a CI's artifacts, has another time and the same content.
    checksum = zlib.crc32(data := journal.read_bytes())
    same = saved.get("checksum") == checksum
    digest = Digest(**saved["digest"]) if same else _digest(_read(journal, data))
    if status.st_size > _WORTH_CACHING:
        saved = {"format": _CACHE_FORMAT, "stamp": stamp, "checksum": checksum}
        with contextlib.suppress(OSError):
            partial = cache.with_name(f".{CACHE}.{os.getpid()}")
            partial.write_text(json.dumps(saved | {"digest": vars(digest)}, separators=(",", ":")))
            partial.replace(cache)
    return digest


def leave_digest(run: Path) -> None:
    """As a run ends, so that even the first look at a year of them is quick."""
    with contextlib.suppress(OSError, UsageError):
        if (run / store.ATTEMPTS).stat().st_size > _WORTH_CACHING:
            digest_of(run)


def _read(journal: Path, data: bytes) -> pa.Table:
    # A last line without its end is a write in progress, or one that was cut off.
    whole = pa.py_buffer(data)[: data.rfind(b"\n") + 1]
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(whole),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(whole) + 1),
            pyarrow.json.ParseOptions(explicit_schema=_COLUMNS, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
        return table
    except pa.ArrowInvalid:
        pass
    # Arrow takes neither an empty file nor text that is no Unicode, and names no line.
    attempts = store.read_attempts(journal.parent)
    lines = [json.dumps(row, default=vars, ensure_ascii=False) for row in attempts]
    try:
        return pa.Table.from_pylist(
            [json.loads(line.encode(errors="replace")) for line in lines], _COLUMNS
        )
    except (pa.ArrowException, OverflowError) as error:
        raise UsageError(f"{journal} is damaged: {error}.") from error


def _digest(table: pa.Table) -> Digest:
    column = {name: table[name].to_pylist() for name in _COLUMNS.names if name != "metrics"}
    tallies: dict[tuple[str, str], list[int]] = {}
    keys = list(zip(column["stack"], column["case"], strict=True))
    for key, status in zip(keys, column["status"], strict=True):
        tally = tallies.setdefault(key, [len(tallies), 0, 0])
        tally[1] += status == Status.FAILED
        tally[2] += status == Status.PASSED
    cases = [(*key, failed, passed) for key, (_, failed, passed) in tallies.items()]
    places = np.array([tallies[key][0] for key in keys], int)
    reused = np.array([start == Launcher.REUSE for start in column["start"]], bool)
    shared_gpu = np.array(["shared GPU" in (labels or ()) for labels in column["labels"]], bool)
    # Reuse spoils a timing for a comparison, but is the same every night.
    fair = np.array([value is not False for value in column["comparable"]], bool)
    fair |= reused & ~shared_gpu
    fair &= np.array([status == Status.PASSED for status in column["status"]], bool)
    alone = all(np.array(column["exclusive"], bool)[fair] & ~reused[fair])

    metrics = table["metrics"].combine_chunks()
    launch = pc.list_parent_indices(metrics).to_numpy()
    timed = fair[launch]
    measures, launch, measure, costs = _costs(launch[timed], metrics.flatten().filter(timed))
    # Ranks that are reused carry the memory of the cases before.
    is_memory = np.array([unit == "bytes" for _, unit, _ in measures], bool)
    kept = ~(reused[launch] & is_memory[measure])
    series, logs = (places[launch] * len(measures) + measure)[kept], np.log(costs[kept])
    order = np.lexsort((logs, series))
    series, first, count = np.unique(series[order], return_index=True, return_counts=True)
    medians = (logs[order][first + (count - 1) // 2] + logs[order][first + count // 2]) / 2
    case_places, measure_places = np.divmod(series, len(measures) or 1)
    columns = case_places.tolist(), measure_places.tolist(), medians.round(6).tolist()
    return Digest(cases, measures, *columns, alone=bool(alone), reused=bool(reused.any()))


def _costs(
    launch: NDArray[np.int64], metrics: pa.StructArray
) -> tuple[list[tuple[str, str, int | None]], NDArray[np.int64], NDArray[np.int64], Any]:
    """`combine_ranks` for many launches: the measures, and columns of launch, measure and cost.

    A rate's cost is its inverse. Numbers that are no cost, and costs not above 0, are left out.
    """
    fields = [metrics.field(name) for name in ("name", "unit", "size")]
    codes = [pc.dictionary_encode(field, "encode").indices.to_numpy() for field in fields]
    examples, written = _groups(*codes)
    # Seconds that became milliseconds are the same measure.
    measures: dict[tuple[str, str, int | None], int] = {}
    places, factors, kinds, swept = [], [], [], []
    for name, text, size in zip(
        *(field.take(examples).to_pylist() for field in fields), strict=True
    ):
        unit = read_unit(text or "")
        key = name, _BASE_UNITS.get(unit.kind, text), size
        places.append(0 if unit.kind is Kind.NUMBER else measures.setdefault(key, len(measures)))
        factors.append(unit.scale if unit.kind in _BASE_UNITS else 1)
        kinds.append(unit.kind.value)
        swept.append(size is not None)
    rate, memory, number = (
        np.isin(kinds, [k.value]) for k in (Kind.RATE, Kind.MEMORY, Kind.NUMBER)
    )
    values = metrics.field("value").to_numpy(zero_copy_only=False) * np.array(factors)[written]
    values[number[written] | ~np.isfinite(values)] = np.nan

    ranks = metrics.field("rank").fill_null(0).to_numpy().clip(0)
    first, group = _groups(launch, written, ranks)
    launch, written = launch[first], written[first]
    with np.errstate(all="ignore"):
        values = _reduced(values, group, memory[written])
        values = np.where(rate[written], 1 / values, values)
        first, group = _groups(launch, written)
        launch, written = launch[first], written[first]
        values = _reduced(values, group, memory[written] | ~np.array(swept, bool)[written])
    kept = np.isfinite(values) & (values > 0)
    return list(measures), launch[kept], np.array(places, int)[written[kept]], values[kept]


def _groups(*columns: NDArray[Any]) -> tuple[Any, Any]:
    """Of rows that agree in every column: each group's first row, and each row's group."""
    codes = np.ravel_multi_index(columns, [column.max(initial=0) + 1 for column in columns])
    return np.unique(codes, return_index=True, return_inverse=True)[1:]


def _reduced(values: Any, group: NDArray[np.int64], highest: NDArray[np.bool_]) -> Any:
    """For each group, its highest value or its mean."""
    peaks = np.full(len(highest), -np.inf)
    np.maximum.at(peaks, group, values)
    return np.where(highest, peaks, np.bincount(group, values) / np.bincount(group))
