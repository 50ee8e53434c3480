"""A history as one HTML page that works offline."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from harness.comparison.history.history import History, Trend
from harness.comparison.history.segments import Floats
from harness.comparison.measures import SETUP, STEP, Kind
from harness.report.grid import TONES, Entry, Tone
from harness.report.history import (
    case_entry,
    difference_in_words,
    events_of,
    how_to_accept,
    turn_entry,
)
from harness.report.html import ROWS_AT_FIRST, render_page
from harness.report.text import measure_name, quantity

MOST_ROWS = 1500
MOST_EVENTS = 100
MOST_LINES = 30
#: Of a chart's own coordinates, in which a run is one unit wide.
HEIGHT = 999
# A chart spans at least this ratio, so that noise doesn't look like a change.
_LEAST_SPAN = 1.25


@dataclass(frozen=True)
class Row:
    """Drawn by hand: a chart library takes longer for 1,500 charts than the whole history may."""

    anchor: str
    trend: Trend
    metric: str
    latest: str
    changes: list[tuple[int, Entry]]  # each with its run's place
    values: str = ""  # SVG paths
    levels: str = ""
    failures: str = ""
    low: float = 0.0  # the values at the chart's edges
    high: float = 1.0

    @property
    def tone(self) -> Tone:
        return min((entry.tone for _, entry in self.changes), key=TONES.index, default=Tone.HEAD)


def render_trends(history: History) -> str:
    by_case = defaultdict(list)
    for trend in history.trends:
        by_case[trend.stack, trend.case].append(trend)
    shown = [trend for trends in by_case.values() for trend in _worth_a_row(trends)]
    shown.sort(key=lambda t: (not any(x.fails for x in t.turns), not t.turns, not t.current))
    failures = {
        (t.stack, t.case): "".join(
            f"M{t.runs[n]} 0v{HEIGHT}" for n in np.flatnonzero(t.values).tolist()
        )
        for t in history.trends
        if t.measure is None and t.values.any()
    }
    rows = [
        _row(f"trend-{number}", trend, history, failures.get((trend.stack, trend.case), ""))
        for number, trend in enumerate(shown[:MOST_ROWS], 1)
    ]
    return render_page(
        "trends.html",
        history=history,
        events=events_of(history),
        rows=rows,
        left_out=len(shown) - len(rows),
        anchors={id(turn): row.anchor for row in rows for turn in row.trend.turns},
        several_stacks=len({stack for stack, _ in by_case}) > 1,
        several_conditions=len({night.conditions for night in history.nights}) > 1,
        how_to_accept=how_to_accept(history),
        rows_at_first=ROWS_AT_FIRST,
        most_events=MOST_EVENTS,
        most_lines=MOST_LINES,
        height=HEIGHT,
        id=id,
        case_entry=case_entry,
        difference_in_words=difference_in_words,
        quantity=quantity,
    )


def _worth_a_row(trends: list[Trend]) -> list[Trend]:
    """Of one case: whatever changed, and its main measure under each set of conditions."""

    def importance(trend: Trend) -> tuple[bool, bool, bool, int]:
        assert trend.measure is not None
        name, _, size = measure = trend.measure
        return measure == STEP, name not in SETUP, measure.kind is not Kind.MEMORY, size or 0

    timed = sorted((trend for trend in reversed(trends) if trend.measure), key=importance)
    main = {trend.conditions: trend for trend in timed}
    return [t for t in trends if t.turns or not main or main.get(t.conditions) is t]


def _row(anchor: str, trend: Trend, history: History, failures: str) -> Row:
    changes = [(history.places[turn.run], turn_entry(turn)) for turn in trend.turns]
    known = np.flatnonzero(~np.isnan(trend.values))
    runs, values = np.array(trend.runs)[known], trend.values[known]
    if trend.measure is None or trend.levels is None:
        latest = "passed" if not values[-1] else "failed" if values[-1] == 1 else "flaky"
        passes = "".join(f"M{run - 0.5} {HEIGHT // 2}h1" for run in runs[values < 1].tolist())
        return Row(anchor, trend, "status", latest, changes, levels=passes, failures=failures)
    levels = trend.levels[known]
    # Outliers run off the chart, rather than flatten it.
    scatter = np.exp(2 * np.sort(np.abs(np.log(values / levels)))[len(values) * 4 // 5])
    low, high = levels.min() / scatter, levels.max() * scatter
    room = max(_LEAST_SPAN * low / high, 1.02) ** 0.5
    low, high = low / room, high * room

    def path(points: Floats, only: slice | np.ndarray = slice(None)) -> str:
        heights = np.rint(HEIGHT * (high - points) / (high - low)).clip(-9999, 9999).astype(int)
        pairs = np.column_stack([runs, heights])[only].ravel().tolist()
        return f"M{' '.join(map(str, pairs))}h0"

    corners = np.ones(len(levels), bool)
    corners[1:-1] = np.abs(np.diff(np.log(levels), 2)) > 1e-9
    metric, latest = measure_name(trend.measure), quantity(values[-1], trend.measure.unit)
    paths = path(values), path(levels, corners)
    return Row(anchor, trend, metric, latest, changes, *paths, failures, low, high)
