"""An attempt's stacks and logs, cut to a size that can be shown."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from harness.diagnosis.wording import ranks_named
from harness.model.records import Attempt, RankResult
from harness.redact import Redactor
from harness.report.text import byte_size
from harness.text import printable

MOST_STACKS = 6
MOST_LOGS = 4
LOG_HEAD, LOG_TAIL = 2_000, 10_000
BRIEF_LOGS, BRIEF_TAIL = 2, 3_000
STACK_LIMIT = 6_000


@dataclass(frozen=True)
class Excerpt:
    title: str
    text: str


def stacks_of(attempt: Attempt, redactor: Redactor | None = None) -> list[Excerpt]:
    """Ranks that were at the same place share one."""
    redactor, places = redactor or Redactor(), defaultdict(list)
    for result in culprits_first(attempt):
        if result.stack:
            places[result.stack].append(result.rank)
    return [
        Excerpt(f"Stack of {ranks_named(ranks)}", _clipped(redactor.text(printable(stack))))
        for stack, ranks in list(places.items())[:MOST_STACKS]
    ]


def logs_of(
    attempt: Attempt, run: Path, redactor: Redactor | None = None, *, brief: bool = False
) -> list[Excerpt]:
    """`brief` is for an attempt that passed."""
    redactor = redactor or Redactor()
    most, tail = (BRIEF_LOGS, BRIEF_TAIL) if brief else (MOST_LOGS, LOG_TAIL)
    found: list[Excerpt] = []
    for result in culprits_first(attempt):
        if len(found) < most and result.log and (text := _read_ends(run, result.log, tail)):
            found.append(Excerpt(f"Log of {rank_label(result)}", redactor.text(printable(text))))
    # When no rank is to blame, a launcher's log may be the only one that tells what happened.
    if attempt.evidence and not attempt.culprits:
        launchers = sorted((run / attempt.evidence).glob("launcher-*.log"))
        for log in launchers[: most - len(found)]:
            if text := _read_ends(run, f"{attempt.evidence}/{log.name}", tail):
                title = f"Log of rank {log.stem.removeprefix('launcher-of-rank')}'s launcher"
                found.append(Excerpt(title, redactor.text(printable(text))))
    return found


def culprits_first(attempt: Attempt) -> list[RankResult]:
    culprits = set(attempt.culprits)
    return sorted(attempt.rank_results, key=lambda row: (row.rank not in culprits, row.rank))


def rank_label(result: RankResult) -> str:
    gpu = "" if result.gpu is None else f", GPU {result.gpu}"
    return f"rank {result.rank} ({result.host}{gpu})"


def _clipped(text: str) -> str:
    half = STACK_LIMIT // 2
    return text if len(text) <= STACK_LIMIT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _read_ends(run: Path, relative: str, last: int) -> str:
    # A run directory may come from someone else, and must not pull other files into a report.
    path = (run / relative).resolve()
    if not path.is_relative_to(run.resolve()) or not path.is_file():
        return ""
    size = path.stat().st_size
    with open(path, "rb") as log:
        if size <= LOG_HEAD + last:
            return log.read().decode(errors="replace").strip()
        head = log.read(LOG_HEAD)
        log.seek(size - last)
        tail = log.read(last)
    # Whole lines only, where there are lines: half a secret would escape redaction.
    head, tail = head.rpartition(b"\n")[0], tail.partition(b"\n")[2] or tail
    gap = f"\n[{byte_size(size - len(head) - len(tail))} left out; the whole log is {relative}]\n"
    return head.decode(errors="replace") + gap + tail.decode(errors="replace")
