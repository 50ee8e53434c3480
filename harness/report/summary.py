"""The closing summary of a run: what it ran on, what broke and why, and the verdict last."""

from __future__ import annotations

import shlex
from collections import defaultdict
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.comparison.compare import Comparison
from harness.model.records import Attempt, Verdict
from harness.model.vocabulary import Status
from harness.report.comparison import print_comparison
from harness.report.progress import STYLES, Display, heading
from harness.results.policy import known_failure
from harness.results.tables import Run
from harness.text import printable

_MOST_FAILURES = 20
_LIBRARIES = (
    "python",
    "torch",
    "cuda",
    "nccl",
    "deepspeed",
    "torchao",
    "transformers",
    "accelerate",
    "transformer_engine",
)


def print_summary(
    run: Run, path: Path, comparison: Comparison, verdict: Verdict, report: str, display: Display
) -> None:
    """`path` is the run directory as the user typed it."""
    console = display.console
    console.print()
    for line in _stack_lines(run):
        console.print(printable(line))
    console.print()
    print_comparison(comparison, console, rest=f"rankcheck compare --all {shlex.quote(str(path))}")

    alike = defaultdict(list)
    for attempt in run.standing:
        broke = attempt.status == Status.FAILED and not known_failure(run.manifest.policy, attempt)
        if broke or (attempt.status == Status.INCOMPLETE and (attempt.cause or attempt.details)):
            way = attempt.bugs or (attempt.phase, attempt.message, *attempt.details)
            alike[(attempt.stack, *way)].append(attempt)
    # A known bug that fails many cases must not bury a new failure.
    for attempts in sorted(alike.values(), key=lambda same: bool(same[0].bugs))[:_MOST_FAILURES]:
        console.print()
        _print_failure(attempts, path, console)
    if len(alike) > _MOST_FAILURES:
        console.print(
            f"\n... and {len(alike) - _MOST_FAILURES} more kinds of failure, in the report"
        )

    console.print()
    for note in verdict.notes:
        display.say(f"note: {note}")
    display.say(report)
    closing = f": {verdict.summary}."
    if verdict.not_tested:
        suites = (
            f"{suite} ({reason.removeprefix(f'{suite} is ')})"
            for suite, reason in sorted(verdict.not_tested.items())
        )
        closing += f" Not tested: {', '.join(suites)}"
    console.print(
        Text.assemble(
            (verdict.status.upper(), STYLES[verdict.status]),
            printable(display.redactor.text(closing)),
        )
    )


def _stack_lines(run: Run) -> list[str]:
    hosts = defaultdict(list)
    for row in run.stacks_on_nodes:
        loaded = [f"{name} {row.versions[name]}" for name in _LIBRARIES if name in row.versions]
        loaded += [*dict.fromkeys(row.gpus), *(f"over {name}" for name in row.transports)]
        hosts[row.stack, ", ".join(loaded) or "could not be used"].append(row.host)
    return [
        f"stack {stack}: {loaded}" + (f" (on {len(on)} nodes)" if len(on) > 1 else f" (on {on[0]})")
        for (stack, loaded), on in hosts.items()
    ]


def _print_failure(attempts: list[Attempt], path: Path, console: Console) -> None:
    first = attempts[0]
    place = f", in {first.phase}" if first.phase else ""
    title = f" {first.case} on {first.stack}{place}" + f": {first.cause}" * bool(first.cause)
    console.print(Text.assemble((heading(first).upper(), STYLES[first.status]), printable(title)))
    lines = [first.message, *first.details]
    if others := [case for case in dict.fromkeys(a.case for a in attempts) if case != first.case]:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        lines.append(f"likewise: {', '.join(others[:3])}{more}")
    lines += [f"try:      {step}" for step in first.next[:4]]
    if first.evidence:
        lines.append(f"evidence: {path / first.evidence}/")
    lines.append(f"rerun:    {first.rerun}")
    for line in lines:
        console.print(f"  {printable(line)}")
