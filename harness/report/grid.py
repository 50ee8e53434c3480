"""The case-by-stack table as words and tones, ready for any format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from harness.comparison.changes import UNREMARKABLE, Change
from harness.comparison.compare import Comparison, gravity
from harness.comparison.measures import Kind, Measure, is_derived
from harness.comparison.sides import Outcome
from harness.model.vocabulary import CaseStatus, ChangeVerdict, Word
from harness.report.text import change_in_words, measure_name, percent, quantity
from harness.text import one_line


class Tone(Word):
    """The gravest first. Each is a class in the style sheet."""

    BAD = "bad"
    WARN = "warn"
    GOOD = "good"
    PLAIN = "plain"
    QUIET = "quiet"
    HEAD = "head"


TONES = list(Tone)
_MOST_CHANGE_COLUMNS = 2
_VERDICT_TONES = {
    ChangeVerdict.FIXED: Tone.GOOD,
    ChangeVerdict.FASTER: Tone.GOOD,
    ChangeVerdict.SAME: Tone.PLAIN,
    ChangeVerdict.INCONCLUSIVE: Tone.QUIET,
}


@dataclass(frozen=True)
class Entry:
    text: str = ""
    tone: Tone = Tone.PLAIN
    hint: str = ""
    brief: str = ""  # for where `text` is too long


@dataclass(frozen=True)
class Row:
    case: str
    measure: Measure | None  # what the values are of
    results: list[Entry]  # one for each side
    changes: list[Entry]  # one for each pair

    @property
    def metric(self) -> str:
        return one_line(measure_name(self.measure)) if self.measure else ""

    @property
    def tone(self) -> Tone:
        return min((entry.tone for entry in self.results + self.changes), key=TONES.index)

    @property
    def notable(self) -> bool:
        return self.tone in (Tone.BAD, Tone.WARN, Tone.GOOD)


def is_wide(comparison: Comparison) -> bool:
    """Whether each change goes with its stack's result, since a column for each would not fit."""
    candidates = {id(pair.candidate) for pair in comparison.pairs}
    return len(candidates) == len(comparison.pairs) > _MOST_CHANGE_COLUMNS


def headings(comparison: Comparison) -> list[str]:
    """The columns after the case and the metric."""
    names = [side.label for side in comparison.sides]
    names += [] if is_wide(comparison) else map(comparison.heading, comparison.pairs)
    return [one_line(name) for name in names]


def cells(comparison: Comparison, row: Row) -> list[list[Entry]]:
    """What goes under each heading."""
    if not is_wide(comparison):
        return [[entry] for entry in row.results + row.changes]
    changes = {id(p.candidate): c for p, c in zip(comparison.pairs, row.changes, strict=True)}
    return [
        [result, change] if (change := changes.get(id(side))) and change.text else [result]
        for side, result in zip(comparison.sides, row.results, strict=True)
    ]


def case_rows(comparison: Comparison) -> list[Row]:
    """One row per case, showing its gravest change or else its main time."""
    return [_case_row(comparison, case) for case in comparison.cases]


def metric_rows(comparison: Comparison) -> list[Row]:
    """One row per case and metric, and per size of a sweep."""
    return [row for case in comparison.cases for row in rows_of_case(comparison, case)]


def gravest(rows: list[Row], limit: int) -> list[Row]:
    """All rows if they fit, and otherwise the notable ones that do."""
    if len(rows) <= limit:
        return rows
    return sorted((row for row in rows if row.notable), key=lambda r: TONES.index(r.tone))[:limit]


def status_entry(outcome: Outcome | None) -> Entry:
    if outcome is None:
        return Entry("-", Tone.QUIET)
    attempt, status = outcome.telling, outcome.status
    hint = one_line(attempt.message)
    if outcome.failing:
        text = (attempt.failure or CaseStatus.FAILED).replace("-", " ").upper()
        if status == CaseStatus.FLAKY:
            text += " in {} of {}".format(*outcome.tally)
        if outcome.known is not None:
            return Entry(f"{text} (known)", Tone.WARN, one_line(outcome.known))
        return Entry(one_line(text), Tone.BAD, hint)
    if status == CaseStatus.SKIPPED:
        if outcome.required:
            return Entry("skipped (required)", Tone.WARN, hint)
        return Entry("skipped", Tone.QUIET, hint)
    if outcome.passed and outcome.known is not None:
        return Entry("passed (listed as a known failure)", Tone.WARN, one_line(outcome.known))
    return Entry("passed") if outcome.passed else Entry(one_line(status), Tone.WARN, hint)


def _value_entry(outcome: Outcome | None, measure: Measure) -> Entry:
    value = outcome.typical(measure) if outcome else None
    if outcome is None or value is None:
        return Entry("-", Tone.QUIET)
    text = one_line(quantity(value, measure.unit))
    busbw = outcome.typical(Measure("busbw", "GB/s", measure.size))
    if busbw is not None and measure.name == "time":
        text += f", {busbw:.2f} GB/s"
    return Entry(text)


def _result_entry(outcome: Outcome | None, measure: Measure | None) -> Entry:
    entry = status_entry(outcome)
    if outcome is None:
        return entry
    text = entry.text
    if measure and outcome.values(measure):
        value = _value_entry(outcome, measure).text
        text = value if entry.tone == Tone.PLAIN else f"{text}, {value}"
    if outcome.telling.labels and not outcome.imported:
        text += f" ({one_line(', '.join(outcome.telling.labels), 60)})"
    return Entry(text, entry.tone, entry.hint)


def _change_entry(change: Change | None, suffix: str = "") -> Entry:
    if change is None:
        return Entry("", Tone.QUIET)
    tone = Tone.BAD if change.fails else _VERDICT_TONES.get(change.verdict, Tone.WARN)
    brief = f"{percent(change.ratio)}%" if change.ratio and math.isfinite(change.ratio) else ""
    return Entry(change_in_words(change) + suffix, tone, brief=brief)


def _case_row(comparison: Comparison, case: str) -> Row:
    outcomes = [side.outcomes.get(case) for side in comparison.sides]
    by_pair = [sorted(comparison.changes_of(case, pair), key=gravity) for pair in comparison.pairs]
    measured = [change for changes in by_pair for change in changes if change.measure]
    measure = next((item.headline for item in outcomes if item and item.headline), None)
    worst = min(measured, key=gravity, default=None)
    if worst and worst.verdict not in UNREMARKABLE:
        measure = worst.measure
    changes = [_pair_entry(changes, measure) for changes in by_pair]
    results = [_result_entry(outcome, measure) for outcome in outcomes]
    return Row(one_line(case), measure, results, changes)


def _pair_entry(changes: list[Change], measure: Measure | None) -> Entry:
    """The gravest of one pair's changes, and how many others are like it."""
    if not changes:
        return Entry("", Tone.QUIET)
    worst = changes[0]
    alike = sum(change.verdict == worst.verdict for change in changes)
    if worst.verdict not in UNREMARKABLE:
        suffix = f"; {alike - 1} more like it" if alike > 1 else ""
        if worst.measure and worst.measure != measure:
            suffix = f" in {one_line(measure_name(worst.measure))}{suffix}"
        return _change_entry(worst, suffix)
    shown = next((change for change in changes if change.measure == measure), None)
    if worst is shown or worst.verdict == ChangeVerdict.SAME or not worst.measure:
        return _change_entry(shown)
    if shown and shown.verdict == worst.verdict and worst.measure.kind is not Kind.MEMORY:
        return _change_entry(shown)
    # What is left unsettled elsewhere must not hide behind the main time.
    brief = change_in_words(replace(worst, interval=None))
    other = f"{one_line(measure_name(worst.measure))} {brief}"
    return _change_entry(shown, f"; {other}") if shown else Entry(other, Tone.QUIET)


def rows_of_case(comparison: Comparison, case: str) -> Iterator[Row]:
    outcomes = [side.outcomes.get(case) for side in comparison.sides]
    by_pair = [
        {change.measure: change for change in comparison.changes_of(case, pair, minor=True)}
        for pair in comparison.pairs
    ]
    recorded = {measure: None for item in outcomes if item for measure in item.measures}
    measures = [m for m in recorded if m.size is None or not is_derived(m, recorded)]
    names = list(dict.fromkeys(measure.name for measure in measures))
    measures.sort(key=lambda measure: (names.index(measure.name), measure.size or 0))
    statuses = [status_entry(outcome) for outcome in outcomes]
    if not measures or any(entry.tone != Tone.PLAIN for entry in statuses):
        yield Row(one_line(case), None, statuses, [_change_entry(c.get(None)) for c in by_pair])
    for measure in measures:
        results = [_value_entry(outcome, measure) for outcome in outcomes]
        changes = [_change_entry(changes.get(measure)) for changes in by_pair]
        yield Row(one_line(case), measure, results, changes)
