"""The report as one HTML file that works offline."""

from __future__ import annotations

import base64
import hashlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path

import jinja2
from markupsafe import Markup

from harness.comparison.measures import HOW_RANKS_COMBINE
from harness.diagnosis.wording import exit_named, ranks_named
from harness.model.records import Attempt, RankResult
from harness.model.vocabulary import Phase
from harness.redact import Redactor
from harness.report import charts
from harness.report.content import Content, Failure
from harness.report.excerpts import Excerpt, culprits_first, logs_of, rank_label, stacks_of
from harness.report.grid import (
    TONES,
    Entry,
    Row,
    Tone,
    cells,
    headings,
    is_wide,
    rows_of_case,
    status_entry,
)
from harness.report.heat_map import read_heat_map
from harness.report.text import quantity
from harness.text import plural, printable

ROWS_AT_FIRST = 100
MOST_FAILURES = 200
EVIDENCE_BUDGET = 1_500_000  # characters of stacks, logs and timelines in one page
MOST_DETAILS = 2000
DETAILS_BUDGET = 2_000_000  # characters of passing cases' metrics and logs
MOST_METRICS = 200
MOST_TIMELINES = 16
MOST_SPANS = 40
_HARNESS_PHASES = (Phase.LAUNCH, Phase.IMPORT, Phase.INIT, Phase.TEARDOWN)

_SPAN_COST = 120
_CELL_COST = 40
_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Span:
    phase: str
    kind: str  # a phase of the harness's own, or "run" and "other" by turns
    start: float  # percent of the attempt
    width: float
    hint: str


@dataclass(frozen=True)
class Timeline:
    label: str
    culprit: bool
    spans: list[Span]
    ending: str


@dataclass
class FailureBlock:
    anchor: str
    failure: Failure
    badge: Entry
    timelines: list[Timeline] = field(default_factory=list)
    excerpts: list[Excerpt] = field(default_factory=list)


@dataclass(frozen=True)
class Details:
    """Of a case that passed on some stack."""

    anchor: str
    case: str
    rows: list[Row]
    warnings: list[str]
    logs: list[Excerpt]
    folders: list[str]


def render_html(content: Content) -> str:
    comparison = content.comparison
    blocks = list(_failure_blocks(content.failures[:MOST_FAILURES]))
    details = list(islice(_details(content), MOST_DETAILS))
    return render_page(
        "report.html",
        content=content,
        comparison=comparison,
        command=Redactor().text(shlex.join(content.run.manifest.command)),
        headings=headings(comparison),
        rows=sorted(
            content.rows, key=lambda row: TONES.index(row.tone if row.notable else Tone.PLAIN)
        ),
        rows_at_first=ROWS_AT_FIRST,
        cells=partial(cells, comparison),
        wide=is_wide(comparison),
        blocks=blocks,
        details=details,
        details_of={item.case: item.anchor for item in details},
        passing=sum(_passes(content, case) for case in comparison.cases),
        most_metrics=MOST_METRICS,
        anchors={(b.failure.outcome.telling.case, b.failure.side.label): b.anchor for b in blocks},
        bandwidth=charts.bandwidth_charts(comparison),
        training=charts.training_charts(comparison),
        most_charts=charts.MOST_CHARTS,
        heat_map=read_heat_map(content.run.path),
        how_ranks_combine=HOW_RANKS_COMBINE,
        ranks_named=ranks_named,
    )


def render_page(template: str, **values: object) -> str:
    """With the style sheet and the script inside it."""
    script = (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    page = (
        _environment()
        .get_template(template)
        .render(
            values,
            plural=plural,
            style=Markup((_TEMPLATES / "report.css").read_text(encoding="utf-8")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
    return printable(page)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["wrappable"] = _wrappable
    return environment


def _wrappable(text: str) -> Markup:
    """Lets a long case id wrap between its parameters."""
    return Markup(",<wbr>").join(re.split(r",(?=\w+=)", text))


def _failure_blocks(failures: list[Failure]) -> Iterator[FailureBlock]:
    redactor, budget = Redactor(), EVIDENCE_BUDGET
    for index, failure in enumerate(failures, 1):
        block = FailureBlock(f"failure-{index}", failure, status_entry(failure.outcome))
        if budget > 0:
            attempt = failure.outcome.telling
            block.timelines = _timelines(attempt)
            block.excerpts = stacks_of(attempt, redactor)
            block.excerpts += logs_of(attempt, failure.side.run.path, redactor)
            budget -= sum(len(excerpt.text) for excerpt in block.excerpts)
            budget -= _SPAN_COST * sum(len(line.spans) + 2 for line in block.timelines)
        yield block


def _passes(content: Content, case: str) -> bool:
    return any(case in side.outcomes and side.outcomes[case].launches for side in content.own_sides)


def _details(content: Content) -> Iterator[Details]:
    """The cases that most need attention first, since a large run's don't all fit."""
    redactor, budget, comparison = Redactor(), DETAILS_BUDGET, content.comparison
    sides = content.own_sides
    rows = sorted(zip(content.rows, comparison.cases, strict=True), key=lambda r: not r[0].notable)
    for index, (row, case) in enumerate(rows, 1):
        if budget <= 0:
            return
        if not _passes(content, case):
            continue
        metrics = [item for item in rows_of_case(comparison, case) if item.measure]
        details = Details(f"case-{index}", row.case, metrics, [], [], [])
        for side in sides:
            if (outcome := side.outcomes.get(case)) and outcome.launches:
                attempt, where = outcome.launches[0][0], f", on {side.label}" * (len(sides) > 1)
                warnings = dict.fromkeys(text for a in outcome.attempts for text in a.warnings)
                details.warnings.extend(text + where for text in warnings)
                details.folders.extend(filter(None, [attempt.evidence]))
                logs = logs_of(attempt, side.run.path, redactor, brief=True)
                details.logs.extend(Excerpt(log.title + where, log.text) for log in logs)
        budget -= sum(len(log.text) + _CELL_COST for log in details.logs)
        budget -= _CELL_COST * len(metrics[:MOST_METRICS]) * (len(row.results + row.changes) + 1)
        yield details


def _timelines(attempt: Attempt) -> list[Timeline]:
    results = sorted(culprits_first(attempt)[:MOST_TIMELINES], key=lambda result: result.rank)
    starts = [start for result in results for _, start in result.timeline]
    total = max([attempt.seconds, *starts]) * 1.02 or 1.0
    return [
        Timeline(rank_label(row), row.rank in attempt.culprits, _spans(row, total), _ending(row))
        for row in results
    ]


def _ending(result: RankResult) -> str:
    code = result.exit_code
    if code is None:
        return f"stopped in {result.phase}"
    return exit_named(code) + (f" in {result.phase}" if code else "")


def _spans(result: RankResult, total: float) -> list[Span]:
    marks = [(phase, max(start, 0.0)) for phase, start in result.timeline]
    if len(marks) > MOST_SPANS:
        half = MOST_SPANS // 2
        marks = [*marks[:half], ("...", marks[half][1]), *marks[-half:]]
    ends = [start for _, start in marks[1:]] + [total]
    spans = []
    for index, ((phase, start), end) in enumerate(zip(marks, ends, strict=False)):
        kind = phase if phase in _HARNESS_PHASES else ("run", "other")[index % 2]
        hint = f"{phase}, from {quantity(start, 's')}"
        spans.append(Span(phase, kind, 100 * start / total, 100 * (end - start) / total, hint))
    return spans
