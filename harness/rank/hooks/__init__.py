"""Looks inside a user's unchanged training job. Importing this package imports no torch."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness.model.learning import Hooks, Learning
from harness.rank.hooks.chance import GENERATORS, Chance
from harness.rank.hooks.guard import Guard
from harness.rank.hooks.printed import Printed
from harness.rank.hooks.saved import write_learning
from harness.rank.imports import after_import

if TYPE_CHECKING:
    from harness.rank.hooks.job import Job

# The file is written again after this many times as long as the last write took.
_PAUSE = 400
_LAST_STEP_SECONDS = 2.0


def install(directory: Path, hooks: Hooks) -> None:
    """Call it once in a rank's process, before the job starts."""
    guard = Guard()
    guard.part(Installation(guard, directory, hooks)).begin()


class Installation:
    def __init__(self, guard: Guard, directory: Path, hooks: Hooks) -> None:
        self._guard, self._directory, self._hooks = guard, directory, hooks
        self._chance = guard.part(Chance(guard, hooks.seed if hooks.diverge else None))
        self._printed = guard.part(Printed(hooks.metrics, self._changed))
        self._job: Job | None = None
        self._due = 0.0

    def begin(self) -> None:
        guard = self._guard
        after_import("torch", guard.safe(self._follow_torch, "torch"))
        for name in GENERATORS:
            after_import(name, partial(self._chance.follow, name))
        for name in ("stdout", "stderr") if self._hooks.metrics else ():
            guard.safe(self._follow_stream, name)(name)
        atexit.register(guard.hook(self.finish))
        # As a failed rank and the children of multiprocessing leave.
        guard.around(os, "_exit", self.finish)

    def finish(self, *_: object) -> None:
        self._printed.end()
        if self._job:
            self._job.finish(_LAST_STEP_SECONDS)
        self._changed(now=True)

    def _follow_stream(self, name: str) -> None:
        stream = getattr(sys, name)
        write, read = stream.write, self._guard.hook(partial(self._printed.written, name))

        def writing(text: str) -> int:
            count = write(text)
            read(text)
            return count

        stream.write = writing

    def _follow_torch(self) -> None:
        from harness.rank.hooks.job import Job
        from harness.rank.hooks.libraries import DeepSpeed, Torch

        guard = self._guard
        guard.know_compiler()
        job = self._job = guard.part(Job(guard, self._hooks, self._changed))
        in_torch = guard.part(Torch(guard, job))
        in_torch.attach()
        after_import("deepspeed.runtime.engine", guard.part(DeepSpeed(guard, job, in_torch)).attach)

    def _changed(self, now: bool = False) -> None:
        if not now and time.monotonic() < self._due:
            return
        start = time.thread_time()
        seen = (self._job and self._job.seen()) or {}
        if seen.get("steps"):
            self._chance.settle()
        printed = self._printed.curves() or {}
        learning = Learning(
            **seen | {"curves": seen.get("curves", {}) | printed},
            unseeded=sorted(self._chance.unseeded),
            unmatched=[name for name in self._hooks.metrics if name not in printed],
            errors=list(self._guard.errors.values()),
        )
        with contextlib.suppress(OSError):  # A full disk may have room again later.
            write_learning(self._directory, learning)
        self._due = time.monotonic() + _PAUSE * (time.thread_time() - start)
