"""The report as one HTML file that works offline."""

from __future__ import annotations

import base64
import hashlib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from harness.report.grid import TONES, Entry, Tone, headings, status_entry
from harness.report.heat_map import read_heat_map
from harness.report.text import byte_size, quantity
from harness.text import plural, printable

ROWS_AT_FIRST = 100
MOST_FAILURES = 200
EVIDENCE_BUDGET = 1_500_000  # characters of stacks, logs and timelines in one page
MOST_TIMELINES = 16
MOST_SPANS = 40
MOST_STACKS = 6
MOST_LOGS = 4
LOG_HEAD, LOG_TAIL = 2_000, 10_000
STACK_LIMIT = 6_000
_HARNESS_PHASES = (Phase.LAUNCH, Phase.IMPORT, Phase.INIT, Phase.TEARDOWN)

_SPAN_COST = 120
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


@dataclass(frozen=True)
class Excerpt:
    title: str
    text: str


@dataclass
class FailureBlock:
    anchor: str
    failure: Failure
    badge: Entry
    timelines: list[Timeline] = field(default_factory=list)
    excerpts: list[Excerpt] = field(default_factory=list)


def render_html(content: Content) -> str:
    comparison = content.comparison
    blocks = list(_failure_blocks(content.failures[:MOST_FAILURES]))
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
        blocks=blocks,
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
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["wrappable"] = _wrappable
    script = (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    page = environment.get_template(template).render(
        values,
        plural=plural,
        style=Markup((_TEMPLATES / "report.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return printable(page)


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
            block.excerpts = _stacks(attempt, redactor)
            block.excerpts += _logs(attempt, failure.side.run.path, redactor)
            budget -= sum(len(excerpt.text) for excerpt in block.excerpts)
            budget -= _SPAN_COST * sum(len(line.spans) + 2 for line in block.timelines)
        yield block


def _timelines(attempt: Attempt) -> list[Timeline]:
    results = sorted(_culprits_first(attempt)[:MOST_TIMELINES], key=lambda result: result.rank)
    starts = [start for result in results for _, start in result.timeline]
    total = max([attempt.seconds, *starts]) * 1.02 or 1.0
    return [
        Timeline(_label(row), row.rank in attempt.culprits, _spans(row, total), _ending(row))
        for row in results
    ]


def _stacks(attempt: Attempt, redactor: Redactor) -> list[Excerpt]:
    """Ranks that were at the same place share one."""
    places = defaultdict(list)
    for result in _culprits_first(attempt):
        if result.stack:
            places[result.stack].append(result.rank)
    return [
        Excerpt(f"Stack of {ranks_named(ranks)}", _clipped(redactor.text(printable(stack))))
        for stack, ranks in list(places.items())[:MOST_STACKS]
    ]


def _logs(attempt: Attempt, run: Path, redactor: Redactor) -> list[Excerpt]:
    found: list[Excerpt] = []
    for result in _culprits_first(attempt):
        if len(found) < MOST_LOGS and result.log and (text := _read_ends(run, result.log)):
            found.append(Excerpt(f"Log of {_label(result)}", redactor.text(printable(text))))
    # When no rank is to blame, a launcher's log may be the only one that tells what happened.
    if attempt.evidence and not attempt.culprits:
        launchers = sorted((run / attempt.evidence).glob("launcher-*.log"))
        for log in launchers[: MOST_LOGS - len(found)]:
            if text := _read_ends(run, f"{attempt.evidence}/{log.name}"):
                title = f"Log of rank {log.stem.removeprefix('launcher-of-rank')}'s launcher"
                found.append(Excerpt(title, redactor.text(printable(text))))
    return found


def _culprits_first(attempt: Attempt) -> list[RankResult]:
    culprits = set(attempt.culprits)
    return sorted(attempt.rank_results, key=lambda row: (row.rank not in culprits, row.rank))


def _label(result: RankResult) -> str:
    gpu = "" if result.gpu is None else f", GPU {result.gpu}"
    return f"rank {result.rank} ({result.host}{gpu})"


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


def _clipped(text: str) -> str:
    half = STACK_LIMIT // 2
    return text if len(text) <= STACK_LIMIT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _read_ends(run: Path, relative: str) -> str:
    # A run directory may come from someone else, and must not pull other files into a report.
    path = (run / relative).resolve()
    if not path.is_relative_to(run.resolve()) or not path.is_file():
        return ""
    size = path.stat().st_size
    with open(path, "rb") as log:
        if size <= LOG_HEAD + LOG_TAIL:
            return log.read().decode(errors="replace").strip()
        head = log.read(LOG_HEAD)
        log.seek(size - LOG_TAIL)
        tail = log.read(LOG_TAIL)
    # Whole lines only, where there are lines: half a secret would escape redaction.
    head, tail = head.rpartition(b"\n")[0], tail.partition(b"\n")[2] or tail
    gap = f"\n[{byte_size(size - len(head) - len(tail))} left out; the whole log is {relative}]\n"
    return head.decode(errors="replace") + gap + tail.decode(errors="replace")
