"""The parent of every process that we start. It logs it, reaps it, and ends all it leaves.

A keeper watches a lifeline: a socket whose other end only the node's agent holds. Whether the
agent closes it or is killed, the keeper kills every descendant before it exits. The agent in turn
sees the lifeline close once nothing is left.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from harness.rank import linux
from harness.rank.capped_log import CappedLog
from harness.rank.journal import LOG_FILE, PROCESS_FILE, replace_json

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_DRAIN_SECONDS = 1.0


def fork_kept(
    directory: Path, lifeline: int | None, unused: tuple[int, ...] = (), drain: bool = False
) -> None:
    """Fork, and return in the child only. `unused` are descriptors that are the child's alone.

    Under a launcher there is no lifeline, and the keeper exits the way its child did. With `drain`,
    output that is on its way through other processes gets a moment to arrive.
    """
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output, child_output = os.pipe()
    keeper = os.getpid()
    child = os.fork()
    if child == 0:
        linux.die_with(keeper)
        os.setpgid(0, 0)
        os.dup2(child_output, 1)
        os.dup2(child_output, 2)
        _close(output, child_output, lifeline)
        return
    try:
        _close(child_output, *unused)
        exit_code = _Keeper(directory, child, output, lifeline).supervise(drain)
        if lifeline is None:
            _exit_like(exit_code)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def read_process(directory: Path) -> dict[str, Any]:
    """`pid`, and once the process has ended by itself `exit_code`, `time` and `signalled`."""
    try:
        return json.loads((directory / PROCESS_FILE).read_bytes())
    except (OSError, ValueError):
        return {}


class _Keeper:
    def __init__(self, directory: Path, child: int, output: int, lifeline: int | None) -> None:
        self._directory = directory
        self._child = child
        self._output = output
        self._lifeline = lifeline
        self._log = CappedLog(directory / LOG_FILE)
        self._signalled: int | None = None
        self._exit_code: int | None = None

    def supervise(self, drain: bool) -> int:
        try:
            self._watch()
            if drain and self._exit_code is not None:
                self._drain()
        finally:
            self._end_descendants()
        while self._copy_output():
            pass
        return -signal.SIGKILL if self._exit_code is None else self._exit_code

    def _watch(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK)
        os.set_blocking(self._output, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _FORWARDED:
            signal.signal(number, self._forward)
        self._publish()
        poller = select.poll()
        for fd in (wake, self._output, self._lifeline):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        while self._reap() and self._exit_code is None:
            for fd, _ in poller.poll():
                if fd == self._lifeline:
                    return
                if fd == wake:
                    os.read(wake, 4096)
                elif not self._copy_output():
                    poller.unregister(fd)
        # Its last words must be in the log before anyone learns that it has ended.
        self._copy_output()
        self._publish(exit_code=self._exit_code, time=time.time(), signalled=self._signalled)

    def _drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            if not (select.select([self._output], [], [], left)[0] and self._copy_output()):
                return

    def _forward(self, number: int, _frame: object) -> None:
        self._signalled = number
        if self._exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child, number)

    def _copy_output(self) -> bool:
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return False
        self._log.write(data)
        return bool(data)

    def _reap(self) -> bool:
        """Collect children that have ended, and say whether any remain."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._child:
                self._exit_code = os.waitstatus_to_exitcode(status)

    def _end_descendants(self) -> None:
        pause = 0.005
        while self._reap():
            for pid in linux.descendants(os.getpid()):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(pause)
            pause = min(pause * 2, 0.5)

    def _publish(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            replace_json(self._directory / PROCESS_FILE, pid=self._child, **fields)


def _close(*descriptors: int | None) -> None:
    for fd in descriptors:
        if fd is not None:
            os.close(fd)


def _exit_like(exit_code: int) -> NoReturn:
    if exit_code < 0:
        import resource

        # The child's core dump is the useful one.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code & 0xFF)
