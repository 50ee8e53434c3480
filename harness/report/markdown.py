"""The report as Markdown, short enough for a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterator

from harness.report.content import Content, Failure, Table
from harness.report.grid import Entry, Tone, cells, gravest, headings, status_entry
from harness.report.text import failure_text
from harness.text import one_line, plural, printable

MOST_ROWS = 50
MOST_FAILURES = 10
MOST_NOTES = 20
# GitHub refuses a comment of more than 65,536 characters.
LIMIT = 60_000
# Anything else could be read as markup, HTML, a link, a mention or a reference to an issue.
_PLAIN_WORD = re.compile(r"(?!(?i:\(*www\.))[(+-]*(?:[^\W_]|[.,;%()+'/-])*(?:[:=]\d*,?)?")


def render_markdown(content: Content) -> str:
    text = ""
    for block in _blocks(content):
        if len(text) + len(block) > LIMIT:
            return text + "The rest is in the HTML report.\n"
        text += block + "\n\n"
    return text.rstrip() + "\n"


def _blocks(content: Content) -> Iterator[str]:
    yield f"## rankcheck: {content.status.upper()}"
    counts = ", ".join(content.counts)
    yield f"**Verdict:** {_inline(content.summary)}"
    yield f"**Ran:** {_inline('; '.join(filter(None, [counts, content.setting])))}"
    yield from (f"- Why: {_inline(reason)}" for reason in content.reasons[:8])
    yield from (f"> **Note:** {_inline(note)}" for note in content.notes[:MOST_NOTES])
    if len(content.notes) > MOST_NOTES:
        yield _in_the_page(len(content.notes) - MOST_NOTES, "note")
    yield from (f"> **Warning:** {_inline(warning)}" for warning in content.warnings[:8])

    if rows := gravest(content.rows, MOST_ROWS):
        lines = [
            [_code(row.case), _inline(row.metric), *map(_cell, cells(content.comparison, row))]
            for row in rows
        ]
        yield _table(["case", "metric", *map(_inline, headings(content.comparison))], lines)
    if len(rows) < len(content.rows):
        yield _in_the_page(len(content.rows) - len(rows), "case")
    yield from (f"Note: {_inline(note)}" for note in content.comparison.notes)

    if content.failures:
        yield "### Failures"
    yield from map(_failure, content.failures[:MOST_FAILURES])
    if len(content.failures) > MOST_FAILURES:
        yield _in_the_page(len(content.failures) - MOST_FAILURES, "failure")
    yield from map(_section, content.skip_tables + content.stack_tables + content.benchmark_tables)


def _in_the_page(count: int, noun: str) -> str:
    return f"{plural(count, f'more {noun}')} {'is' if count == 1 else 'are'} in the HTML report."


def _failure(failure: Failure) -> str:
    text = printable(failure_text(failure.outcome))[:3000]
    fence = "`" * max(3, _longest_backticks(text) + 1)
    heading = f"{_entry(status_entry(failure.outcome))} {_inline(failure.title)}"
    return f"{heading}\n\n{fence}text\n{text}\n{fence}"


def _section(table: Table) -> str:
    lines = [[_inline(text) for text in row] for row in table.rows[:MOST_ROWS]]
    text = f"### {_inline(table.title)}\n\n{_table([_inline(n) for n in table.head], lines)}"
    more = len(table.rows) - MOST_ROWS
    return text + (f"\n\n{_in_the_page(more, 'row')}" if more > 0 else "")


def _table(head: list[str], rows: list[list[str]]) -> str:
    used = [index for index in range(len(head)) if any(row[index] for row in rows)]
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        "| " + " | ".join(line[index].replace("|", r"\|") for index in used) + " |"
        for line in lines
    )


def _cell(entries: list[Entry]) -> str:
    return "<br>".join(map(_entry, entries))


def _entry(entry: Entry) -> str:
    return f"**{_inline(entry.text)}**" if entry.tone == Tone.BAD else _inline(entry.text)


def _inline(text: str) -> str:
    words = one_line(text, 1000).split()
    return " ".join(word if _PLAIN_WORD.fullmatch(word) else _code(word) for word in words)


def _code(text: str) -> str:
    ticks = "`" * (_longest_backticks(text) + 1)
    return f"{ticks} {text} {ticks}" if len(ticks) > 1 else f"`{text}`"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
