"""The report's charts, as inline SVG that the page's style sheet colours."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from markupsafe import Markup

from harness.comparison.compare import Comparison
from harness.comparison.curves import Points, curve_of
from harness.comparison.measures import PEAK_MEMORY, STEP, Measure
from harness.comparison.sides import Outcome
from harness.model.learning import GRAD_NORM, LOSS
from harness.report.text import byte_size, number, quantity
from harness.text import one_line

MOST_CHARTS = 28
MOST_BARS = 24
_WIDTH = 440
_MOST_POINTS = 256
# A curve's title, and the unit in which it is drawn.
_CURVES = {
    LOSS: ("loss", 1.0),
    GRAD_NORM: ("gradient norm", 1.0),
    STEP.name: ("step time, ms", 1e-3),
    PEAK_MEMORY.name: ("peak memory, MiB", 2.0**20),
}
_SHARED = "Other cases shared these nodes, so take the times as a rough guide."


@dataclass(frozen=True)
class Chart:
    title: str
    draw: Callable[[], Markup]  # deferred, since a big run has more charts than a page holds
    caption: str = ""


def bandwidth_charts(comparison: Comparison) -> list[Chart]:
    """Bus bandwidth against message size: a chart for each sweep, a line for each stack."""
    charts = []
    for case in comparison.cases:
        outcomes = [side.outcomes.get(case) for side in comparison.sides]
        lines = [_sweep(outcome) if outcome else {} for outcome in outcomes]
        if any(len(line) > 1 for line in lines):
            labels = [side.label for side in comparison.sides]
            charts.append(Chart(case, partial(_draw_lines, labels, lines), _caption(outcomes)))
    return charts


def training_charts(comparison: Comparison) -> list[Chart]:
    """Jobs' curves; then step time and peak memory over each suite's parameters and ranks."""
    charts = []
    families: dict[tuple[str, int], list[list[Outcome | None]]] = defaultdict(list)
    for case in comparison.cases:
        outcomes = [side.outcomes.get(case) for side in comparison.sides]
        if curves := _curve_charts(case, outcomes, [side.label for side in comparison.sides]):
            charts += curves
        elif timed := next((item for item in outcomes if item and STEP in item.measures), None):
            families[case.partition("[")[0], timed.telling.ranks].append(outcomes)
    per_chart = max(MOST_BARS // len(comparison.sides), 1)
    stacks = [side.label for side in comparison.sides]
    for (name, ranks), family in families.items():
        labels = _varying([next(filter(None, outcomes)).telling.params for outcomes in family])
        for start in range(0, len(family), per_chart):
            part, names = family[start : start + per_chart], labels[start : start + per_chart]
            for what, measure in (("step time", STEP), ("peak memory", PEAK_MEMORY)):
                values = [[_value(outcome, measure) for outcome in row] for row in part]
                if any(map(any, values)):
                    draw = partial(_draw_bars, stacks, names, values, measure.unit)
                    caption = _caption([o for row in part for o in row]) if measure == STEP else ""
                    charts.append(Chart(f"{name}, ranks={ranks}: {what}", draw, caption))
    return charts


def _curve_charts(case: str, outcomes: list[Outcome | None], stacks: list[str]) -> list[Chart]:
    """A line for each stack, of one launch, which may have failed."""
    launches = [outcome.telling if outcome else None for outcome in outcomes]
    names = {m.name: None for launch in launches if launch for m in launch.metrics if m.steps}
    charts = []
    for name in [*filter(names.__contains__, _CURVES), *(n for n in names if n not in _CURVES)]:
        title, unit = _CURVES.get(name, (name, 1.0))
        curves = [curve_of(launch, name) if launch else {} for launch in launches]
        # The first step's time would flatten the rest.
        first = 2 if name == STEP.name and max(map(len, curves)) > 2 else 1
        lines = [
            {step: y / unit for step, y in curve.items() if step >= first and math.isfinite(y)}
            for curve in curves
        ]
        if any(lines):
            draw = partial(_draw_curves, stacks, lines, "step" if name in _CURVES else "match")
            charts.append(Chart(one_line(f"{case}: {title}"), draw))
    return charts


def _draw_curves(stacks: list[str], lines: list[Points], counted: str) -> Markup:
    longest = max(map(len, lines))
    chart = _new_chart("XY", height=220, x_title=counted, show_dots=longest <= 40, dots_size=2)
    last = max(step for line in lines for step in line)
    chart.x_labels = [*range(0, last + 1, max(_round_number(last / 6), 1))]
    chart.xrange = 0, last
    for stack, line in zip(stacks, lines, strict=True):
        kept = list(line.items())[:: -math.ceil(longest / _MOST_POINTS)][::-1]
        points = [
            {"value": (x, y), "tooltip": one_line(f"{stack}: {number(y)} at {counted} {x:,}")}
            for x, y in kept
        ]
        chart.add("", points)
    return _inline(chart)


def _round_number(least: float) -> int:
    power = 10 ** math.floor(math.log10(least))
    return int(next(n * power for n in (1, 2, 5, 10) if n * power >= least))


def _caption(outcomes: list[Outcome | None]) -> str:
    labels = {label for item in outcomes if item for label in item.telling.labels}
    shared = any(item and not item.undisturbed for item in outcomes)
    return " ".join(
        [*(f"Includes: {label}." for label in sorted(labels)), _SHARED * shared]
    ).strip()


def _value(outcome: Outcome | None, measure: Measure) -> float | None:
    value = outcome.typical(measure) if outcome else None
    return value if value is not None and value >= 0 else None


def _sweep(outcome: Outcome) -> dict[int, float]:
    points = {m.size: _value(outcome, m) for m in outcome.measures if m.name == "busbw"}
    return {size: value for size, value in points.items() if size and value is not None}


def _varying(points: list[dict[str, Any]]) -> list[str]:
    """A label for each point, naming only the parameters that tell them apart."""
    axes = list(dict.fromkeys(axis for point in points for axis in point))
    axes = [axis for axis in axes if len({str(point.get(axis)) for point in points}) > 1] or axes

    def label(point: dict[str, Any]) -> str:
        values = {axis: point[axis] for axis in axes if axis in point}
        words = [
            value if isinstance(value, str) and value[:1].isalpha() else f"{axis}={value}"
            for axis, value in values.items()
            if not isinstance(value, bool)
        ]
        flags = [axis for axis, value in values.items() if value is True]
        return " ".join(words + flags) or "plain"

    return [label(point) for point in points]


def _draw_lines(stacks: list[str], lines: list[dict[int, float]]) -> Markup:
    chart = _new_chart("XY", height=250, y_title="busbw, GB/s", include_x_axis=True, dots_size=2.5)
    powers = [math.log2(size) for line in lines for size in line]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    chart.x_labels = [
        {"value": power, "label": byte_size(2**power)}
        for power in range(high, low - 1, -math.ceil((high - low) / 5))
    ][::-1]
    chart.range = 0, 1.08 * max(busbw for line in lines for busbw in line.values()) or 1
    for stack, line in zip(stacks, lines, strict=True):
        points = [
            {
                "value": (math.log2(size), busbw),
                "tooltip": one_line(f"{stack}: {number(busbw)} GB/s at {byte_size(size)}"),
            }
            for size, busbw in sorted(line.items())
        ]
        chart.add("", points)
    return _inline(chart)


def _draw_bars(
    stacks: list[str], labels: list[str], values: list[list[float | None]], unit: str
) -> Markup:
    chart = _new_chart(
        "HorizontalBar",
        height=24 + len(labels) * (8 + 18 * len(stacks)),
        print_values=True,
        print_values_position="top",
        show_y_labels=True,
        show_x_labels=False,
        margin_right=55,
    )
    chart.value_formatter = lambda value: quantity(value, unit)
    # pygal stacks horizontal bars from the bottom up.
    chart.x_labels = [one_line(label, 42) for label in reversed(labels)]
    for index, stack in enumerate(stacks):
        bars = [
            {"value": row[index], "tooltip": one_line(f"{stack}: {label}")}
            for label, row in zip(labels, values, strict=True)
        ]
        chart.add("", bars[::-1])
    return _inline(chart)


def _new_chart(kind: str, **options: Any) -> Any:
    import pygal  # Most runs have nothing to draw.
    from pygal.style import Style

    style = Style(
        label_font_size=10, major_label_font_size=10, title_font_size=11, value_font_size=11
    )
    options = {"margin": 8, "margin_right": 24, "max_scale": 10, "truncate_label": -1, **options}
    chart = getattr(pygal, kind)(
        width=_WIDTH, style=style, show_legend=False, js=[], css=[], no_prefix=True, **options
    )
    chart.value_formatter = number
    return chart


def _inline(chart: Any) -> Markup:
    """Without pygal's scripts, styles and links."""
    from pygal.etree import etree

    root = chart.render_tree()
    for parent in list(root.iter()):
        for child in list(parent):
            title = parent is root and child.tag == "title"
            if title or child.tag in ("defs", "desc") or not isinstance(child.tag, str):
                parent.remove(child)
        classes = parent.get("class", "").split()
        if drawn := [int(name[6:]) for name in classes if name.startswith("serie-")]:
            parent.set("class", f"series stack-{drawn[0] % 8}")
    root.attrib.pop("id", None)
    root.set("role", "img")
    return Markup(etree.tostring(root, encoding="unicode"))
