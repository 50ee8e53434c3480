"""Values and verdicts in words, shared by every format."""

from __future__ import annotations

import math

from harness.comparison.changes import Change
from harness.comparison.measures import Kind, Measure
from harness.comparison.sides import Outcome
from harness.diagnosis.wording import ranks_named
from harness.model.vocabulary import CaseStatus, ChangeVerdict
from harness.text import one_line, plural
from harness.text import printable as printable

_SECONDS_PER = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_OF_MEMORY = {ChangeVerdict.SLOWER: "more memory", ChangeVerdict.FASTER: "less memory"}


def number(value: float) -> str:
    """Three significant digits, without an exponent for everyday sizes."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def byte_size(size: float) -> str:
    power = min(int(math.log2(size)) // 10, 4) if size >= 1 else 0
    return f"{number(size / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def quantity(value: float, unit: str) -> str:
    if not math.isfinite(value):
        return "not finite"
    if unit == "bytes":
        return byte_size(value)
    if unit in _SECONDS_PER:
        seconds = value * _SECONDS_PER[unit]
        unit = "s" if seconds >= 0.9995 else "ms" if seconds >= 0.9995e-3 else "us"
        return f"{number(seconds / _SECONDS_PER[unit])} {unit}"
    return f"{number(value)} {unit}" if unit else f"{value:.5g}"


def short_commit(commit: str) -> str:
    return commit[:12] + "-dirty" * commit.endswith("-dirty")


def measure_name(measure: Measure) -> str:
    return measure.name if measure.size is None else f"{measure.name} at {byte_size(measure.size)}"


def verdict_in_words(verdict: ChangeVerdict, measure: Measure | None) -> str:
    words = verdict.replace("-", " ")
    return _OF_MEMORY.get(verdict, words) if measure and measure.kind is Kind.MEMORY else words


def change_in_words(change: Change) -> str:
    """As in "slower +19% (+16..+22)"."""
    words = verdict_in_words(change.verdict, change.measure)
    if change.ratio is not None and math.isfinite(change.ratio):
        words += f" {percent(change.ratio)}%"
    if change.interval:
        words += f" ({percent(change.interval[0])}..{percent(change.interval[1])})"
    if change.verdict == ChangeVerdict.INCONCLUSIVE and change.interval:
        more = change.more_repeats
        words += f", {plural(more, 'more repeat')}" if more else ", over 1,000 repeats"
    return f"{words} ({one_line(change.note, 80)})" if change.note else words


def percent(ratio: float) -> str:
    change = (ratio - 1) * 100
    if abs(change) >= 1e5:
        return f"{change:+.0e}"
    change = round(change, 1) + 0.0  # never -0.0
    return f"{change:+.0f}" if abs(change) >= 9.95 else f"{change:+.1f}"


def failure_text(outcome: Outcome) -> str:
    """The diagnosis as plain lines."""
    attempt = outcome.telling
    lines = [] if outcome.known is None else [f"known failure: {outcome.known}"]
    lines += [attempt.message, *attempt.details]
    if outcome.status == CaseStatus.FLAKY:
        lines.append("flaky: failed {} of {} launches".format(*outcome.tally))
    facts = [
        ("cause", attempt.cause),
        ("caused by", ranks_named(attempt.culprits) if attempt.culprits else None),
        *(("try", step) for step in attempt.next),
        ("evidence", attempt.evidence),
        ("rerun", attempt.rerun),
    ]
    return "\n".join(lines + [f"{name}: {value}" for name, value in facts if value])
