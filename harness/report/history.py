"""A history's changes in words: for the terminal, for JUnit, and for the page of trends."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from rich.text import Text

from harness.comparison.differences import Difference
from harness.comparison.history.history import History, Turn
from harness.comparison.history.series import Night
from harness.model.vocabulary import ChangeVerdict, ExitStatus
from harness.report.grid import Entry, Tone
from harness.report.junit import add_result, junit_text
from harness.report.progress import plain_console
from harness.report.text import measure_name, percent, quantity, short_commit, verdict_in_words
from harness.text import one_line, plural

MOST_EVENTS = 12
MOST_LINES = 10
MOST_DIFFERENCES = 8
_STYLES = {Tone.BAD: "bold red", Tone.WARN: "yellow", Tone.GOOD: "green", Tone.QUIET: "dim"}
_WELCOME = (ChangeVerdict.FASTER, ChangeVerdict.FIXED)


@dataclass(frozen=True)
class Event:
    """What changed on one stack at one run."""

    night: Night
    title: str
    cases: list[list[Turn]]  # the gravest first, within each case too

    @property
    def fails(self) -> bool:
        return self.cases[0][0].fails

    @property
    def differences(self) -> list[Difference]:
        return self.cases[0][0].differences


def events_of(history: History) -> list[Event]:
    """Those that make it fail, then the rest; each part the newest first."""
    grouped: dict[tuple[str, str, bool], dict[str, list[Turn]]]
    grouped = defaultdict(lambda: defaultdict(list))
    for turn in sorted(history.changes, key=_gravity):
        grouped[turn.run, turn.stack, turn.until is not None][turn.case].append(turn)
    several = len({trend.stack for trend in history.trends}) > 1
    events = [
        Event(
            history.nights[history.places[run]],
            one_line(f"{'From' if creep else 'At'} {run}" + f", on {stack}" * several),
            list(cases.values()),
        )
        for (run, stack, creep), cases in grouped.items()
    ]
    return sorted(events, key=lambda event: (not event.fails, -history.places[event.night.name]))


def _gravity(turn: Turn) -> tuple[bool, bool, float]:
    return (
        not turn.fails,
        not turn.standing,
        -abs(math.log(turn.ratio)) if turn.ratio else -math.inf,
    )


def turn_entry(turn: Turn) -> Entry:
    """As in "slower +12% in step, 239 ms to 268 ms"."""
    words = verdict_in_words(turn.verdict, turn.measure)
    if turn.measure and turn.ratio and turn.before and turn.after:
        before, after = (quantity(value, turn.measure.unit) for value in (turn.before, turn.after))
        words += f" {percent(turn.ratio)}% in {measure_name(turn.measure)}, {before} to {after}"
    if turn.until:
        words += f", creeping until {turn.until}"
    if turn.standing:
        words += f" ({turn.accepted})" if turn.accepted else ""
        return Entry(one_line(words), Tone.BAD if turn.fails else Tone.WARN)
    if turn.verdict in _WELCOME:
        return Entry(one_line(words), Tone.GOOD)
    return Entry(one_line(f"{words} (not in the latest run)"), Tone.QUIET)


def case_entry(turns: list[Turn]) -> Entry:
    entry = turn_entry(turns[0])
    more = f"; {plural(len(turns) - 1, 'more metric')}" * (len(turns) > 1)
    return Entry(entry.text + more, entry.tone)


def difference_in_words(item: Difference) -> str:
    def shown(value: str | None) -> str:
        if value and item.kind == "commit":
            return short_commit(value)
        return "none" if value is None else one_line(value, 70)

    return one_line(f"{item.title}: {shown(item.before)} to {shown(item.after)}")


def how_to_accept(history: History) -> str:
    name = history.latest.name
    return (
        f"To accept them, add --accept {shlex.quote(name)} from now on; "
        f"for only some, --accept {shlex.quote(f'{name}:EXPR')}, as for -k."
    )


def print_history(history: History, page: Path | None, *, everything: bool = False) -> None:
    console = plain_console()

    def say(text: str, tone: Tone = Tone.PLAIN, indent: int = 0) -> None:
        console.print(Text(" " * indent + one_line(text, 1000), _STYLES.get(tone, "")))

    def cut(count: int, limit: int, noun: str, indent: int = 0) -> None:
        if not everything and count > limit:
            say(
                f"... and {plural(count - limit, f'more {noun}')}; --all lists them",
                Tone.QUIET,
                indent,
            )

    def first(limit: int) -> slice:
        return slice(None if everything else limit)

    events = events_of(history)
    for event in events[first(MOST_EVENTS)]:
        console.print(Text(f"{event.title} ({event.night.found.started:%Y-%m-%d %H:%M})", "bold"))
        for turns in event.cases[first(MOST_LINES)]:
            entry = case_entry(turns)
            say(f"{turns[0].case}: {entry.text}", entry.tone, 2)
        cut(len(event.cases), MOST_LINES, "case", 2)
        say("what differs:" + " nothing that was recorded" * (not event.differences), Tone.QUIET, 2)
        for item in event.differences[first(MOST_DIFFERENCES)]:
            say(difference_in_words(item), indent=4)
        cut(len(event.differences), MOST_DIFFERENCES, "difference", 4)
        console.print()
    cut(len(events), MOST_EVENTS, "earlier change")
    for warning in history.warnings[first(MOST_LINES)]:
        say(f"warning: {warning}", Tone.WARN)
    cut(len(history.warnings), MOST_LINES, "warning")
    for note in history.notes:
        say(note, Tone.QUIET)
    if page:
        say(f"trends: {page}")
    failed = history.exit_status == ExitStatus.FAILED
    if failed:
        say(f"Regressions stand. {how_to_accept(history)}", Tone.QUIET)
    say(f"{history.exit_status.name}: {history.summary}", Tone.BAD if failed else Tone.GOOD)


def render_history_junit(history: History) -> str:
    """A test for each case of the latest run, red while it stands in a regression."""
    standing = defaultdict(list)
    for turn in sorted(history.changes, key=_gravity):
        if turn.standing:
            standing[turn.stack, turn.case].append(turn)
    root = Element("testsuites", name="rankcheck history")
    for stack in history.latest.stacks:
        suite = SubElement(root, "testsuite", name=one_line(f"history.{stack}"))
        for case, group in history.latest.planned.items():
            names = {
                "classname": one_line(f"history.{stack}.{group}"),
                "name": one_line(case, 1000),
            }
            test = SubElement(suite, "testcase", names, time="0")
            if turns := standing[stack, case]:
                lines = [f"since {turn.run}: {turn_entry(turn).text}" for turn in turns]
                lines += map(difference_in_words, turns[0].differences)
                tag = "failure" if turns[0].fails else "skipped"
                add_result(test, tag, "regression", lines[0], "\n".join(lines))
    return junit_text(root)
