"""Tells a process that is working from one that is only there, or only talking.

Little is asked of the foreground: the main thread, and what evidently works for it. Any other
thread or child may be a logger or a monitor, so it must compute hard, or move data in bulk.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil

from harness.rank.capped_log import read_since

_WINDOW_SECONDS = 0.75
# Shares of a core. Threads that only poll stay well under the first.
_BUSY_SHARE = 0.04
_HARD_SHARE = 0.4
_HARD_WINDOWS = 3
# Bytes a call. Flags, log lines and the files of /proc are smaller.
_FOREGROUND_READ, _FOREGROUND_WRITE = 16, 256
_BULK_READ, _BULK_WRITE = 2048, 1024
# torch's own threads go on through any hang: every heartbeat polls the store that rank 0 serves.
_HOUSEKEEPING = (b"pt_tcpstore", b"pt_nccl_")
_WORKERS = (b"pt_data_", b"pt_autograd")
_OUTPUT_READ = 1 << 14
_LINES_REMEMBERED = 256
_TIMES = re.compile(
    rb"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\d{10}[\d.]*|\d[\d.]* ?(?:m?s|sec\w*|min\w*)\b"
)
_WAITING = re.compile(
    rb"\b(?:waiting|waited|wait for|retry(?:ing)?|polling|sleeping|not (?:yet|ready)|still|"
    rb"heartbeat|alive)\b",
    re.IGNORECASE,
)


class Usage(NamedTuple):
    """What one thread has done."""

    cpu: float = 0.0
    queued: float = 0.0  # seconds that it was kept from a core, as on a loaded machine
    turns: int = 0  # on a core
    read: int = 0
    reads: int = 0
    written: int = 0
    writes: int = 0
    fetched: int = 0  # bytes, from a disk

    def since(self, earlier: Usage) -> Usage:
        return Usage._make(now - then for now, then in zip(self, earlier, strict=True))


class Thread(NamedTuple):
    process: int
    name: bytes
    in_kernel: bool  # waiting for a disk or a file server
    usage: Usage


@dataclass(frozen=True)
class Sample:
    time: float
    main: int = 0  # the main thread's id
    waits_in: str = ""  # the kernel's function, for the main thread
    cpu: float = 0.0  # of every thread and child, those that have ended too
    threads: dict[int, Thread] = field(default_factory=dict)
    output: bytes = b""  # the end of what was logged since the last sample
    logged: int = 0  # bytes so far


class Activity:
    def __init__(self, log: Path | None = None) -> None:
        """`log` is the CappedLog of the process's output."""
        self._log = log
        self._last: Sample | None = None
        self._busy = True
        self._shares: deque[float] = deque(maxlen=_HARD_WINDOWS)
        self._said: deque[bytes] = deque(maxlen=_LINES_REMEMBERED)

    def busy(self, pid: int | None, own_cpu: float = 0.0, apart: Collection[int] = ()) -> bool:
        """Whether the process got on with something lately, itself or through others.

        `own_cpu` is the time that the harness has spent in it. Children `apart` don't count.
        """
        if pid is None:
            return False
        if self._last is None or time.monotonic() - self._last.time >= _WINDOW_SECONDS:
            logged = self._last.logged if self._last else 0
            self.add(_sample(pid, own_cpu, apart, self._log, logged))
        return self._busy

    def add(self, sample: Sample) -> bool:
        last, self._last = self._last, sample
        self._busy = last is None or self._worked(last, sample)
        return self._busy

    def reset(self) -> None:
        self._last, self._busy = None, True
        self._shares.clear()

    def _worked(self, last: Sample, now: Sample) -> bool:
        seconds, logged = now.time - last.time, now.logged - last.logged
        cpu = now.cpu - last.cpu
        front: list[Usage] = []
        behind: list[Usage] = []
        stored = asleep = False
        for number, thread in now.threads.items():
            if earlier := last.threads.get(number):
                used = thread.usage.since(earlier.usage)
            else:  # Even `sleep` reads its libraries as it starts.
                used = Usage(thread.usage.cpu, thread.usage.queued)
            if thread.name.startswith(_HOUSEKEEPING):
                cpu -= used.cpu
                continue
            awaited = now.waits_in == "do_wait" and thread.process != now.main
            if number == now.main or awaited or thread.name.startswith(_WORKERS):
                front.append(used)
                stored |= thread.in_kernel and used.turns > 0
            else:
                behind.append(used)
            stored |= used.fetched > 0
            asleep |= number == now.main and "nanosleep" in now.waits_in and not used.turns

        # Children that came and went were in the foreground if the main thread waits for children.
        if now.waits_in == "do_wait":
            rest = sum(used.cpu for used in behind)
        else:
            rest = cpu - sum(used.cpu for used in front)
        computing = rest > _BUSY_SHARE * seconds
        self._shares.append((rest + sum(used.queued for used in behind)) / seconds * computing)
        if computing and fmean(self._shares) >= _HARD_SHARE:
            return True
        if not asleep and (stored or _moved(behind, _BULK_READ, _BULK_WRITE, logged)):
            return True
        news, talk, waiting = self._listen(now.output)
        written = sum(used.written for used in front)
        if written and waiting and written <= logged and not (news and written > talk):
            return False
        return (
            cpu - rest > _BUSY_SHARE * seconds
            or _moved(front, _FOREGROUND_READ, _FOREGROUND_WRITE, logged)
            or bool(news and written > talk)
        )

    def _listen(self, output: bytes) -> tuple[int, int, bool]:
        """The bytes that say something new, the others, and whether it keeps saying it waits."""
        news, waiting = 0, False
        for line in output.splitlines(keepends=True):
            gist = _TIMES.sub(b"", line[-200:]).strip()
            if waits := _WAITING.search(line):
                gist = re.sub(rb"\d+", b"", gist)
            if gist in self._said:
                waiting |= bool(waits)
            elif gist:
                self._said.append(gist)
                news += 0 if waits else len(line)
        return news, len(output) - news, waiting


def _moved(usages: list[Usage], a_read: int, a_write: int, logged: int) -> bool:
    """Whether these threads moved data, in pieces of these sizes, other than the output."""
    if any(used.read >= a_read * used.reads > 0 for used in usages):
        return True
    written = sum(used.written for used in usages if used.written >= a_write * used.writes)
    # Output that is on its way to the log must not pass for data either.
    return written >= 2 * logged + a_write


def _sample(pid: int, own_cpu: float, apart: Collection[int], log: Path | None, at: int) -> Sample:
    cpu, threads = -own_cpu, {}
    for process in _family(pid, apart):
        with contextlib.suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])
            for number, *times in process.threads():
                with contextlib.suppress(OSError, IndexError):
                    threads[number] = _thread(process.pid, number, sum(times))
    output, logged = read_since(log, at, _OUTPUT_READ) if log else (b"", 0)
    waits_in = _optional(Path(f"/proc/{pid}/wchan")).decode()
    return Sample(time.monotonic(), pid, waits_in, cpu, threads, output, logged)


def _family(pid: int, apart: Collection[int]) -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        root, left_out = psutil.Process(pid), set(apart)
        yield root
        for child in root.children(recursive=True):  # Parents come before their children.
            with contextlib.suppress(psutil.Error):
                if left_out and (child.pid in left_out or child.ppid() in left_out):
                    left_out.add(child.pid)
                else:
                    yield child


def _thread(pid: int, number: int, cpu: float) -> Thread:
    task = Path(f"/proc/{pid}/task/{number}")
    name, _, fields = (task / "stat").read_bytes().partition(b"(")[2].rpartition(b")")
    _, queued, turns = map(int, _optional(task / "schedstat").split() or (0, 0, 0))
    read, written, reads, writes, fetched = [*map(int, _optional(task / "io").split()[1:10:2])] or [
        0
    ] * 5
    usage = Usage(cpu, queued / 1e9, turns, read, reads, written, writes, fetched)
    return Thread(pid, name, fields.split()[0] == b"D", usage)


def _optional(path: Path) -> bytes:
    """Some kernels and containers keep no such account."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def state_of(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return ""
