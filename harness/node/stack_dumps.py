"""Takes the Python stacks of running ranks."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Sequence

from harness.node.monitor import RankMonitor
from harness.rank.entry import STACK_SIGNAL, STACKS_BELL
from harness.rank.frames import Frame
from harness.rank.journal import STACKS_FILE

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x", re.MULTILINE)
_ANSWER_SECONDS = 0.4


def take_stacks(monitors: Sequence[RankMonitor], gently: bool) -> dict[RankMonitor, list[Frame]]:
    """Each main thread's frames, innermost first. Unless `gently`, it disturbs the ranks."""
    running = [monitor for monitor in monitors if monitor.pid and "started" in monitor.events]
    stacks = _ask(running, None if gently else STACK_SIGNAL)
    for monitor in running:
        if monitor not in stacks and (frames := _py_spy(monitor)):
            stacks[monitor] = frames
    if gently:
        return stacks
    # A stopped rank answers the pending signal as soon as it goes on.
    return stacks | _ask([m for m in running if m not in stacks], signal.SIGCONT)


def crash_frames(log: str) -> list[Frame]:
    """Where faulthandler says that a process was when it crashed."""
    _, found, dump = log.rpartition("Fatal Python error")
    threads = _THREAD.split(dump)[1:] if found else []
    marks = _THREAD.findall(dump)
    current = [text for mark, text in zip(marks, threads, strict=False) if "Current" in mark]
    return _frames((current or threads)[-1]) if threads else []


def _frames(thread: str) -> list[Frame]:
    return [(file, int(line), function) for file, line, function in _FRAME.findall(thread)]


def _ask(monitors: Sequence[RankMonitor], number: int | None) -> dict[RankMonitor, list[Frame]]:
    for monitor in monitors:
        with contextlib.suppress(OSError):
            if number is None:
                (monitor.directory / STACKS_FILE).unlink(missing_ok=True)
                bell = os.open(monitor.directory / STACKS_BELL, os.O_WRONLY | os.O_NONBLOCK)
                with open(bell, "wb", buffering=0) as file:
                    file.write(b"?")
            else:
                os.kill(monitor.process["pid"], number)
    deadline = time.monotonic() + _ANSWER_SECONDS
    dumps: list[str] = []
    while monitors and time.monotonic() < deadline:
        time.sleep(0.03)
        before, dumps = dumps, [_dump(monitor) for monitor in monitors]
        if all(dumps) and dumps == before:
            break
    # faulthandler lists the main thread last.
    return {
        monitor: _frames(_THREAD.split(dump)[-1])
        for monitor, dump in zip(monitors, dumps, strict=True)
        if dump
    }


def _dump(monitor: RankMonitor) -> str:
    path = monitor.directory / STACKS_FILE
    return path.read_text(errors="replace") if path.exists() else ""


def _py_spy(monitor: RankMonitor) -> list[Frame]:
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if program is None:
        return []
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(monitor.pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=2).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []  # Not permitted here, or a Python that it doesn't know.
    main = [thread for thread in threads if thread.get("thread_name") == "MainThread"] or threads
    frames = main[-1]["frames"] if main else []
    return [(frame["filename"], frame["line"], frame["name"]) for frame in frames]
