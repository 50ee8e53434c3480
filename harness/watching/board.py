"""The files through which a job's watchers talk. Each has one writer, and is replaced whole.

It asks nothing of the file system but exclusive creation and renaming, and compares no clocks.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, TypeAdapter

from harness.errors import UsageError
from harness.model.evidence import NodePulse, NodeReport
from harness.results import store

#: A watcher whose post has not changed for this long is taken for dead.
SILENT_SECONDS = 30.0
_FOLDER = ".watch"
_ORDERS, _CLOSED, _NOBODY = "orders.json", "closed", "nobody"

Message = TypeVar("Message")


@dataclass(frozen=True)
class Post:
    """A watcher's state, once a second."""

    beat: int
    host: str
    pulse: NodePulse
    answered: int = 0  # the last request that its report is for
    stopped: bool = False  # a signal from outside ended its command
    final: bool = False  # the command has ended, and its last report is there


@dataclass(frozen=True)
class Orders:
    """From the judge. It is also all that the next judge needs to know."""

    attempt: int = 0  # the number of the one that a verdict now goes to
    asked: int = 0  # requests for reports so far
    brief: bool = False  # they are to leave out the logs
    hung: bool = False
    kill: bool = False
    stalls: list[str] = field(default_factory=list)  # that the job got over
    judged: list[str] = field(default_factory=list)  # watchers whose end the verdict covers
    news: str = ""  # for every watcher to print


class Board:
    def __init__(self, out: Path) -> None:
        """Join the job that is being watched in `out`, or begin the next, as after a requeue."""
        self.out = out
        self.host = socket.gethostname()
        # Containers may share a name and a pid.
        self.name = f"{store.slug(self.host)}-{os.urandom(3).hex()}"
        self._term = 0
        self._beats: dict[str, tuple[int, float]] = {}
        if (out / store.MANIFEST).exists() and not (out / _FOLDER).is_dir():
            raise UsageError(f"{out} holds a run of another command. Choose another --out.")
        try:
            self._folder = _current(out / _FOLDER)
        except OSError as error:
            raise UsageError(f"can't write to {out}: {error.strerror}.") from error

    def post(self, post: Post) -> None:
        self._write(f"{self.name}.post", post)

    def posts(self) -> dict[str, Post]:
        names = sorted(file.stem for file in self._folder.glob("*.post"))
        return {name: post for name in names if (post := self._post_of(name))}

    def silence(self, name: str) -> float:
        """For how long the reads of a watcher's post have shown no change."""
        return time.monotonic() - self._beats.setdefault(name, (-1, time.monotonic()))[1]

    def hand_in(self, report: NodeReport) -> None:
        self._write(f"{self.name}.report", report)

    def report(self, name: str) -> NodeReport | None:
        return self._read(f"{name}.report", NodeReport)

    def order(self, orders: Orders) -> None:
        self._write(_ORDERS, orders)

    def orders(self) -> Orders:
        return self._read(_ORDERS, Orders) or Orders()

    def is_judge(self) -> bool:
        """Whether this watcher is the judge. It becomes that if the place is free."""
        while self._lease(self._term + 1).exists():
            self._term += 1
        holder = self._lease(self._term).read_text() if self._term else _NOBODY
        if holder == self.name:
            return True
        self._post_of(holder)
        return (holder == _NOBODY or self.silence(holder) > SILENT_SECONDS) and self._pass(
            self.name
        )

    def resign(self) -> None:
        self._pass(_NOBODY)

    def close(self) -> None:
        """The job is over on every node."""
        (self._folder / _CLOSED).touch()
        for report in self._folder.glob("*.report"):
            report.unlink(missing_ok=True)

    def _pass(self, holder: str) -> bool:
        with contextlib.suppress(FileExistsError), open(self._lease(self._term + 1), "x") as file:
            return bool(file.write(holder))
        return False

    def _lease(self, term: int) -> Path:
        return self._folder / f"judge-{term}"

    def _post_of(self, name: str) -> Post | None:
        post = self._read(f"{name}.post", Post)
        if post and self._beats.get(name, (None,))[0] != post.beat:
            self._beats[name] = post.beat, time.monotonic()
        return post

    def _write(self, name: str, message: object) -> None:
        partial = self._folder / f".{self.name}-{name}.partial"
        kind: type = type(message)
        partial.write_bytes(_adapter(kind).dump_json([message], warnings=False))
        partial.replace(self._folder / name)

    def _read(self, name: str, kind: type[Message]) -> Message | None:
        try:
            data = (self._folder / name).read_bytes()
        except OSError:  # On NFS, also one that has just been replaced.
            return None
        return _adapter(kind).validate_json(data)[0]  # type: ignore[arg-type]


@cache
def _adapter(kind: type) -> TypeAdapter:
    """Of a list of one, since a bare dataclass takes no settings."""
    return TypeAdapter(list[kind], config=ConfigDict(ser_json_inf_nan="constants"))  # type: ignore[valid-type]


def _current(boards: Path) -> Path:
    boards.mkdir(parents=True, exist_ok=True)
    (clock := boards / "clock").touch()
    number = max((int(folder.name) for folder in boards.glob("[0-9]*")), default=0)
    last = boards / str(number)
    # Every post renames a file, which changes the folder's time.
    abandoned = not number or clock.stat().st_mtime - last.stat().st_mtime > 2 * SILENT_SECONDS
    if abandoned or (last / _CLOSED).exists():
        last = boards / str(number + 1)
        last.mkdir(exist_ok=True)
    return last
