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


def measure_name(measure: Measure) -> str:
    return measure.name if measure.size is None else f"{measure.name} at {byte_size(measure.size)}"


def change_in_words(change: Change) -> str:
    """As in "slower +19% (+16..+22)"."""
    words = change.verdict.replace("-", " ")
    if change.measure and change.measure.kind is Kind.MEMORY:
        words = _OF_MEMORY.get(change.verdict, words)
    if change.ratio is not None and math.isfinite(change.ratio):
        words += f" {_percent(change.ratio)}%"
    if change.interval:
        words += f" ({_percent(change.interval[0])}..{_percent(change.interval[1])})"
    if change.verdict == ChangeVerdict.INCONCLUSIVE and change.interval:
        more = change.more_repeats
        words += f", {plural(more, 'more repeat')}" if more else ", over 1,000 repeats"
    return f"{words} ({one_line(change.note, 80)})" if change.note else words


def _percent(ratio: float) -> str:
    percent = (ratio - 1) * 100
    if abs(percent) >= 1e5:
        return f"{percent:+.0e}"
    percent = round(percent, 1) + 0.0  # never -0.0
    return f"{percent:+.0f}" if abs(percent) >= 9.95 else f"{percent:+.1f}"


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
