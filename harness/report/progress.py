"""Shows a run as it goes: a live bar on a terminal, and plain appended lines in a job's log."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TimeElapsedColumn,
)
from rich.text import Text

from harness.model.records import Attempt
from harness.model.vocabulary import Status
from harness.redact import Redactor
from harness.text import printable

_REDRAW_SECONDS = 5.0
STYLES = {
    Status.PASSED: "green",
    Status.FAILED: "bold red",
    Status.SKIPPED: "yellow",
    Status.INCOMPLETE: "magenta",
}


def plain_console() -> Console:
    """Case ids hold brackets and logs hold anything, so nothing printed is markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def heading(attempt: Attempt) -> str:
    return attempt.failure.upper() if attempt.failure else attempt.status


class _Running(ProgressColumn):
    def __init__(self, running: Callable[[], list[str]]) -> None:
        super().__init__()
        self._running = running

    def render(self, task: Task) -> Text:
        first, *others = self._running() or ["starting stacks"]
        more = f" and {len(others)} more" if others else ""
        return Text(first + more, style="dim", no_wrap=True, overflow="ellipsis")


class Display:
    def __init__(self) -> None:
        self.console = plain_console()
        self.redactor = Redactor()
        self.live = False  # whether jobs' output is shown, which a search has no use for
        self._progress: Progress | None = None
        self._speaker: tuple[str, str] | None = None
        self._redrawn = 0.0
        self.total = self._done = 0
        self._name_stacks = False

    def say(self, text: str) -> None:
        self.console.out(printable(self.redactor.text(text)))

    def relay(self, case: str, stack: str, output: list[str]) -> str:
        """Show a job's output as it would appear under torchrun, and return it for the record."""
        text = "".join(self._as_lines(piece) for piece in output)
        if self.live and text:
            if self.total > 1 and self._speaker != (case, stack):
                self._speaker = case, stack
                self.say(f"--- {case}" + f" on {stack}" * self._name_stacks)
            self.say(text.removesuffix("\n"))
        return text

    def _as_lines(self, text: str) -> str:
        """A line that redraws itself, as a progress bar does, is shown now and then."""
        *lines, unfinished = text.split("\n")
        if unfinished.strip() and time.monotonic() - self._redrawn > _REDRAW_SECONDS:
            lines, self._redrawn = [*lines, unfinished], time.monotonic()
        return "".join(line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines)

    @contextlib.contextmanager
    def following(
        self, total: int, name_stacks: bool, running: Callable[[], list[str]]
    ) -> Iterator[None]:
        self.total, self._name_stacks = total, name_stacks
        if not self.console.is_terminal:
            yield
            return
        columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), _Running(running)
        self._progress = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2
        )
        self._progress.add_task("", total=total, completed=self._done)
        with self._progress:
            yield

    def finished(self, attempt: Attempt) -> None:
        self._done += not attempt.retried
        if self._progress is not None:
            self._progress.update(self._progress.task_ids[0], completed=self._done)
        line = Text(f"[{self._done:>{len(str(self.total))}}/{self.total}] ")
        line.append(f"{heading(attempt):<7}", STYLES[attempt.status])
        rest = f" {attempt.case}" + (f" on {attempt.stack}" if self._name_stacks else "")
        if attempt.labels:
            rest += f" ({', '.join(attempt.labels)})"
        if attempt.status == Status.PASSED:
            rest += f"  {attempt.seconds:.1f} s"
        else:
            rest += f": {attempt.message}" + ("; trying again" if attempt.retried else "")
        self.console.print(line.append(printable(rest)))
