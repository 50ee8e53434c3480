"""A comparison in the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from harness.comparison.compare import Comparison
from harness.comparison.differences import Difference
from harness.comparison.insights import find_insights
from harness.comparison.slow_nodes import Fault
from harness.model.vocabulary import ExitStatus
from harness.report.grid import (
    TONES,
    Entry,
    Row,
    Tone,
    case_rows,
    cells,
    gravest,
    headings,
    is_wide,
    metric_rows,
)
from harness.text import one_line, plural

MOST_ROWS = 40
MOST_LINES = 12
FEWEST_LINES = 4
_NOTABLE = (Tone.BAD, Tone.WARN, Tone.GOOD)
_LEFT_OUT = {Tone.BAD: "failing or slower", Tone.WARN: "to look at", Tone.GOOD: "improved"}
_STYLES = {
    Tone.BAD: "bold red",
    Tone.WARN: "yellow",
    Tone.GOOD: "green",
    Tone.QUIET: "dim",
    Tone.HEAD: "bold",
}


def print_comparison(
    comparison: Comparison, console: Console, *, everything: bool = False, rest: str = "--all"
) -> None:
    """The case-by-stack table, what differs between the sides, and any warnings.

    `rest` is what to type to see the rows that are left out.
    """
    by_size = any(side.imported for side in comparison.sides)
    rows = metric_rows(comparison) if everything or by_size else case_rows(comparison)
    if everything:
        shown = rows
    elif comparison.surveyed:
        rows = shown = case_rows(comparison)
    elif by_size:
        shown = [
            row for row in rows if row.notable or not row.measure or row.measure.name == "time"
        ]
    else:
        shown = gravest(rows, MOST_ROWS)
    if shown:
        _print_columns(console, _grid(comparison, shown))
    if is_wide(comparison):
        for text, tone in _in_full(comparison, shown):
            _print_line(console, text, tone)
    if len(shown) < len(rows):
        left_out = _left_out(rows, shown, "metric" if by_size else "case")
        _print_line(console, f"{left_out}; `{rest}` lists them.", Tone.QUIET)

    limit = None if everything else MOST_LINES
    if comparison.differences:
        console.print()
        pairs = groupby(comparison.differences, lambda item: (item.baseline, item.stack))
        # Each stack gets its share, so that the first one's packages don't hide the others.
        share = limit and max(limit // len(comparison.pairs), FEWEST_LINES)
        listed = [item for _, items in pairs for item in list(items)[:share]]
        _print_columns(console, _differences(listed))
        if hidden := len(comparison.differences) - len(listed):
            _print_line(console, f"{hidden} more; `{rest}` lists them.", Tone.QUIET)

    if comparison.slow_nodes:
        console.print()
    faults = sorted(comparison.slow_nodes, key=lambda fault: fault.kind in (Fault.LINK, Fault.PAIR))
    for fault in faults[:limit]:
        _print_line(console, f"{fault.case}: {fault.message}", Tone.BAD)
    if hidden := len(faults) - len(faults[:limit]):
        _print_line(console, f"{hidden} more; `{rest}` lists them.", Tone.QUIET)

    slow = [item.sentence for item in find_insights(comparison.sides).slow_ranks][:limit]
    remarks = [(f"warning: {text}", Tone.WARN) for text in [*comparison.warnings, *slow]]
    remarks += [(text, Tone.QUIET) for text in comparison.notes]
    if remarks:
        console.print()
    for text, tone in remarks:
        _print_line(console, text, tone)


def print_conclusion(comparison: Comparison, console: Console) -> None:
    status = comparison.exit_status
    tone = {ExitStatus.PASSED: Tone.GOOD, ExitStatus.FAILED: Tone.BAD}.get(status, Tone.WARN)
    console.print()
    _print_line(console, f"{status.name}: {comparison.summary}", tone)


def _grid(comparison: Comparison, rows: list[Row]) -> list[list[Entry]]:
    lines = [[Entry(name, Tone.HEAD) for name in ("case", "metric", *headings(comparison))]]
    previous = None
    for row in rows:
        case = "" if row.case == previous else row.case
        entries = [_joined(*cell) for cell in cells(comparison, row)]
        lines.append([Entry(case), Entry(row.metric, Tone.QUIET), *entries])
        previous = row.case
    return lines


def _joined(result: Entry, change: Entry | None = None) -> Entry:
    if change is None or change.tone not in _NOTABLE:
        return result
    return Entry(
        f"{result.text} {change.brief}".strip(), min(result.tone, change.tone, key=TONES.index)
    )


def _in_full(comparison: Comparison, rows: list[Row]) -> Iterator[tuple[str, Tone]]:
    """The changes that a wide table has no room to spell out."""
    for row in rows:
        for pair, change in zip(comparison.pairs, row.changes, strict=True):
            if change.tone in _NOTABLE:
                yield f"{row.case} on {pair.candidate.label}: {change.text}", change.tone


def _differences(differences: list[Difference]) -> list[list[Entry]]:
    lines = []
    sides = None
    for item in differences:
        if sides != (item.baseline, item.stack):
            sides = item.baseline, item.stack
            lines.append([Entry(one_line(name), Tone.HEAD) for name in ("what differs", *sides)])
        values = [Entry("-" if v is None else one_line(v, 70)) for v in (item.before, item.after)]
        lines.append([Entry(one_line(item.title)), *values])
    return lines


def _left_out(rows: list[Row], shown: list[Row], noun: str) -> str:
    """As in "47 cases passed", or "60 more cases: 5 failing or slower, 55 passed"."""

    def word(row: Row) -> str:
        if all(entry.tone == Tone.QUIET for entry in row.results):
            return "skipped"
        return _LEFT_OUT.get(row.tone, "passed" if noun == "case" else "unremarkable")

    words = Counter(map(word, rows)) - Counter(map(word, shown))
    counted = plural(words.total(), "more " * bool(shown) + noun)
    if len(words) == 1:
        return f"{counted} {next(iter(words))}"
    return f"{counted}: {', '.join(f'{count:,} {text}' for text, count in words.most_common())}"


def _print_columns(console: Console, lines: list[list[Entry]]) -> None:
    # Not a rich Table, which would fold or cut the case ids that people copy into -k.
    used = [i for i in range(len(lines[0])) if any(line[i].text for line in lines[1:])]
    widths = {i: max(cell_len(line[i].text) for line in lines) for i in used}
    for line in lines:
        text = Text()
        for i in used:
            text.append(line[i].text, _STYLES.get(line[i].tone))
            text.append(" " * (widths[i] - cell_len(line[i].text) + 2))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _print_line(console: Console, text: str, tone: Tone) -> None:
    console.print(Text(one_line(text, 1000), _STYLES[tone]), soft_wrap=True)
