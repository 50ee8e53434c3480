"""Runs the command as its scheduler would have, with a watcher and a judge beside it.

The main thread only waits and passes signals on. So neither a fault of ours nor a shared directory
that has stopped answering can harm the job.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from harness.errors import UsageError
from harness.plan.jobs import check_program
from harness.plan.request import Request
from harness.rank import linux
from harness.rank.tee import tee
from harness.redact import Redactor
from harness.results.storage import is_url
from harness.watching.board import Board
from harness.watching.judge import Judge
from harness.watching.node import STOPPING, Watcher

_TICK_SECONDS = 0.5
_STACKS_SECONDS = 2.0
_KILL_SECONDS = 5.0
_VERDICT_SECONDS = 90.0


def watch(request: Request, out: str, kill: bool) -> int:
    """Returns the command's exit status, as a shell would give it."""
    check_program(str(request.script))
    if is_url(out):
        raise UsageError("watch needs a directory that every node has mounted, and not a URL.")
    board = Board(Path(out).expanduser())
    scratch = Path(tempfile.mkdtemp(prefix="rankcheck-watch-"))
    job = _Job(request, board, scratch, kill)
    try:
        return job.run()
    finally:
        if not job.watcher.has_ranks():  # Any that the command left running still write there.
            shutil.rmtree(scratch, ignore_errors=True)


class _Job:
    def __init__(self, request: Request, board: Board, scratch: Path, kill: bool) -> None:
        self._request, self._board, self._kill = request, board, kill
        self._redactor = Redactor(commands=[request.arguments, sys.argv])
        self.watcher = Watcher(request, board, scratch, self._redactor)
        self._judge: Judge | None = None
        self._said: set[str] = set()
        self._news = board.orders().news
        self._killed = False

    def run(self) -> int:
        process = self.watcher.process
        linux.adopt_orphans()
        out, err = tee(self.watcher.log)
        words = [str(self._request.script), *self._request.arguments]
        try:
            # A launcher such as srun's PMI hands descriptors down.
            child = subprocess.Popen(
                words, env=self.watcher.environment, stdout=out, stderr=err, close_fds=False
            )
        except OSError as error:
            raise UsageError(f"can't run {words[0]}: {error.strerror}.") from error
        finally:
            os.close(out)
            os.close(err)
        process["pid"] = child.pid
        for number in (*STOPPING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_on)
        threads = [_started(self._repeat, step) for step in (self._watching, self._judging)]
        while (ended := os.wait())[0] != child.pid:
            pass  # An orphan. In a container, there is nobody else to reap it.
        code = child.returncode = os.waitstatus_to_exitcode(ended[1])
        process.update(exit_code=code, time=time.time())
        deadline = time.monotonic() + _VERDICT_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())
        # A job that we killed has failed, however politely it left.
        return 128 - code if code < 0 else code or int(self._killed)

    def _pass_on(self, number: int, _frame: object) -> None:
        if "exit_code" in self.watcher.process:
            return
        if number in STOPPING:
            _started(self._safely, self.watcher.stopping).join(_STACKS_SECONDS)
        with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
            if number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return  # Ctrl+C has reached the command too.
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.watcher.process["pid"], number)

    def _watching(self) -> bool:
        orders = self._board.orders()
        self.watcher.tick(orders)
        if orders.news != self._news:
            self._news = orders.news
            print(orders.news, end="", file=sys.stderr, flush=True)
        if orders.kill and not self._killed and not self.watcher.final:
            self._killed = True
            self._end_the_job()
        return self._board.name in orders.judged

    def _judging(self) -> bool:
        done = self._board.name in self._board.orders().judged
        if not self._board.is_judge():
            self._judge = None
        elif done:
            self._board.resign()
        else:
            self._judge = self._judge or Judge(
                self._request, self._board, self._redactor, self._kill
            )
            self._judge.tick()
        return done

    def _end_the_job(self) -> None:
        process = self.watcher.process
        with contextlib.suppress(ProcessLookupError):
            os.kill(process["pid"], signal.SIGTERM)
        deadline = time.monotonic() + _KILL_SECONDS
        while "exit_code" not in process and time.monotonic() < deadline:
            time.sleep(0.1)
        for pid in linux.descendants(os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _repeat(self, step: Callable[[], bool]) -> None:
        """Until it is done, or fails once the command has ended."""
        while True:
            over = "exit_code" in self.watcher.process
            if (done := self._safely(step)) or (over and done is None):
                return
            time.sleep(_TICK_SECONDS / 5 if over else _TICK_SECONDS)

    def _safely(self, step: Callable[[], bool | None]) -> bool | None:
        try:
            return step()
        except Exception as error:
            if (text := self._redactor.text(repr(error))) not in self._said:
                self._said.add(text)
                print(f"rankcheck: watching failed, and the job is let be: {text}", file=sys.stderr)
            return None


def _started(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
