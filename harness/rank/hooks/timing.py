"""Times each step, and in some of them tells a rank's own work from its waiting for others."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import Counter, deque
from functools import partial
from itertools import pairwise

import torch

from harness.model.learning import Stage, Timing
from harness.rank.frames import own_line
from harness.rank.hooks import tensors
from harness.rank.hooks.thinning import Thinned

_FIRST_STEPS, _THEN_EVERY = 128, 16
_MOST_TIMINGS = 128
_MOST_MARKS = 20_000
_SAMPLE_SECONDS = 0.023
_MOST_SAMPLES, _MOST_LINES = 4000, 12


class Clock:
    def __init__(self, readback: tensors.Readback) -> None:
        self._readback = readback
        self.device = torch.device("cpu")
        self._next_device = self.device
        self.seconds = Thinned()
        self.timings: deque[Timing] = deque(maxlen=_MOST_TIMINGS)
        self._stages: list[tuple[Stage, tensors.Mark, float]] = []
        self._waits: list[tuple[Stage, tensors.Mark, tensors.Mark, float]] = []
        self._waiting: tuple[tensors.Mark, float] | None = None
        self._detailed = False
        self._thread = 0
        self._schedule: int | None = None
        self._lines: Counter[str] = Counter()

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._stages = [(Stage.DATA, tensors.mark(self.device), 0.0)]

    def use(self, device: torch.device) -> None:
        """From the next step on, since one step's marks must be of one kind."""
        self._next_device = device

    def enter(self, stage: Stage) -> None:
        if self._detailed and len(self._stages) < _MOST_MARKS:
            self._stages.append((stage, *self._now()))

    def wait_begins(self, *_: object) -> bool | None:
        if not self._detailed or self._waiting or len(self._waits) > _MOST_MARKS:
            return None
        # Autograd has threads of its own. Any other, as a checkpoint's, holds no step up.
        ours = threading.get_ident() == self._thread or self._stages[-1][0] == Stage.BACKWARD
        if not (ours and tensors.ordinary()):
            return None
        self._waiting = self._now()
        return True

    def wait_ends(self, *_: object) -> None:
        if self._waiting:
            (start, queued), self._waiting = self._waiting, None
            end, by_then = self._now()
            self._waits.append((self._stages[-1][0], start, end, by_then - queued))

    def detailed(self) -> bool:
        return self._detailed

    def end_step(self, step: int, with_others: bool) -> None:
        end = Stage.DATA, *self._now()
        stages, waits = [*self._stages, end], self._waits
        record = partial(self.record, step, stages, waits if self._detailed else None)
        self._readback.later([], record, [item[2] for item in waits] + [s[1] for s in stages])
        if with_others and step == 1:
            threading.Thread(target=self.sample, name="rankcheck-lines", daemon=True).start()
            with contextlib.suppress(OSError):
                self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._detailed = with_others and (step < _FIRST_STEPS or step % _THEN_EVERY == 0)
        self.device, self._waits, self._waiting = self._next_device, [], None
        self._stages = [(Stage.DATA, *self._now())]

    def record(self, step: int, stages: list, waits: list | None, _values: list[float]) -> None:
        seconds = tensors.between(stages[0][1], stages[-1][1])
        self.seconds.add(step, seconds)
        if waits is None:
            return
        own, waited = dict.fromkeys(Stage, 0.0), 0.0
        for (stage, start, before), (_, end, after) in pairwise(stages):
            own[stage] += tensors.between(start, end) - (after - before)
        for stage, start, end, queued in waits:
            waited += (length := tensors.between(start, end))
            own[stage] -= length - queued
        rounded = {str(stage): round(max(spent, 0.0), 6) for stage, spent in own.items()}
        self.timings.append(
            Timing(step, round(seconds, 6), round(min(waited, seconds), 6), rounded)
        )

    def sample(self) -> None:
        """A thread's loop, which counts the job's own lines at which the rank is not waiting."""
        while True:
            time.sleep(_SAMPLE_SECONDS if self._detailed else 10 * _SAMPLE_SECONDS)
            if self._detailed:
                self._lines[""] += 1
                if not self._waiting:
                    self._lines[_line_of(self._thread)] += 1
                if self._lines[""] > _MOST_SAMPLES:
                    self._lines = +Counter({line: n // 2 for line, n in self._lines.items()})

    def lines(self) -> dict[str, float]:
        counts = Counter(dict(self._lines))
        total = counts.pop("", 1)
        return {line: round(count / total, 3) for line, count in counts.most_common(_MOST_LINES)}

    def _now(self) -> tuple[tensors.Mark, float]:
        """Both of one moment, though the thread may lose its core between the two."""
        before = self._queued()
        mark = tensors.mark(self.device)
        return (
            (mark, before) if (after := self._queued()) == before else (time.perf_counter(), after)
        )

    def _queued(self) -> float:
        """Seconds spent waiting for a core. Ranks on the CPU take turns, and that is not work."""
        if self._schedule is None or not self._detailed or self.device.type != "cpu":
            return 0.0
        return int(os.pread(self._schedule, 64, 0).split()[1]) / 1e9


def _line_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    frames = traceback.walk_stack(frame) if frame else ()
    return own_line((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
