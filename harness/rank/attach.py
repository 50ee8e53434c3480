"""Runs at the start of every Python under a command, and finds out which of them are ranks.

A process becomes one when a launcher or `mp.spawn` starts it as one, or when it makes a process
group. One that only imports torch may be, and the node decides. Each takes a folder in the
command's directory. No keeper stands between it and its parent, so a parent that is a Python
records its signals and its exit.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.model.vocabulary import Phase
from harness.rank.imports import after_import
from harness.rank.journal import LOG_FILE, PROCESS_FILE, Journal, replace_json

DIRECTORY_VARIABLE = "RANKCHECK_COMMAND"
#: `launched_as` where the command starts. Kubernetes gives the launcher itself a RANK.
GIVEN_VARIABLE = "RANKCHECK_GIVEN_RANK"
#: The pids of the nearest ancestor that has a folder, and of the nearest that is surely a rank.
_ABOVE_VARIABLE, _SURE_VARIABLE = "RANKCHECK_ABOVE", "RANKCHECK_RANK_PID"
RANKS_FOLDER = "ranks"
SIGNALLED_FILE = "signalled"
STATUS_FILE = "status"  # Its last byte is the exit status, which a shell would keep to itself.

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_ENDING = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_LAUNCHER = re.compile(
    r"(?:.*/)?(?:torchrun|accelerate|deepspeed|ds)|torch\.distributed\..*|"
    r"(?:accelerate\.commands|deepspeed\.launcher)\..*"
)


def launched_as(environment: Any = os.environ) -> str:
    return ",".join(environment.get(n, "") for n in ("RANK", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"))


def attach() -> None:
    process = _Process(Path(os.environ[DIRECTORY_VARIABLE], RANKS_FOLDER))
    _observe(os, "waitpid", after=process.reaped)
    _observe(os, "kill", before=process.signalling)
    _observe(os, "killpg", before=process.signalling)
    after_import("multiprocessing.process", _harmless(process.follow_multiprocessing))
    after_import("torch", _harmless(process.follow_torch))
    launched = "RANK" in os.environ and "LOCAL_RANK" in os.environ
    if launched and launched_as() != os.environ.get(GIVEN_VARIABLE):
        process.claim_if_first(int(os.environ["RANK"]), launched=True)


class _Process:
    def __init__(self, ranks: Path) -> None:
        self._ranks = ranks
        self._journal: Journal | None = None
        self._pid: int | None = None  # that the journal belongs to; a fork inherits it
        self._alone = False  # nothing started it as a rank
        self._failure_noted = False

    @property
    def journal(self) -> Journal | None:
        return self._journal if self._pid == os.getpid() else None

    def claim_if_first(self, rank: int, launched: bool) -> None:
        """What a rank starts is its helper, unless that makes a process group."""
        above = os.environ.get(_SURE_VARIABLE if launched else _ABOVE_VARIABLE)
        if above in (None, str(os.getpid())) and not self.journal:
            self._claim(rank, launched)

    def follow_torch(self) -> None:
        from harness.rank.script import follow_groups

        def optimizing(*_: object) -> None:
            if (journal := self.journal) and journal.phase == Phase.IMPORT and self._alone:
                journal.enter(Phase.RUN)

        follow_groups(self._joining)
        _observe(sys.modules["torch"].optim.Optimizer, "__init__", before=optimizing)
        program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
        if not _LAUNCHER.fullmatch(program):
            numbers = (os.environ.get(name) for name in _RANK_VARIABLES)
            self.claim_if_first(int(next(filter(None, numbers), 0)), launched=False)

    def follow_multiprocessing(self) -> None:
        base = sys.modules["multiprocessing.process"].BaseProcess
        original = base.run

        @functools.wraps(original)
        def run(child: Any) -> None:
            with contextlib.suppress(Exception):
                if child._target.__module__ == "torch.multiprocessing.spawn":
                    self.claim_if_first(child._args[1], launched=True)
            try:
                original(child)
            except SystemExit as leaving:
                # `mp.spawn` hands its parent the exception, and exits.
                self._leave(leaving.__context__ if leaving.code else None)
                raise
            except BaseException as error:
                self._leave(error)
                raise
            self._leave(None)

        base.run = run

    def reaped(self, result: tuple[int, int]) -> None:
        pid, status = result
        if pid and not os.WIFSTOPPED(status) and (folder := self._ranks / str(pid)).is_dir():
            code = os.waitstatus_to_exitcode(status)
            replace_json(folder / PROCESS_FILE, pid=pid, exit_code=code, time=time.time())

    def signalling(self, pid: int, number: int, *_: object) -> None:
        """A launcher's kill is not the fault. It may be of a shell, with the rank below it."""
        if number in _ENDING and pid not in (0, os.getpid()) and (self._alone or not self.journal):
            for folder in self._ranks.iterdir():
                with contextlib.suppress(OSError, ValueError):
                    rank = int(folder.name)
                    state = Path(f"/proc/{rank}/stat").read_bytes().rpartition(b")")[2].split()[0]
                    if abs(pid) in (rank, os.getpgid(rank)) and state != b"Z":
                        (folder / SIGNALLED_FILE).touch()

    def _joining(self, rank: int) -> Journal | None:
        # A group of a rank's helper, such as a checkpoint writer's, is not the job's.
        if not self.journal and DIRECTORY_VARIABLE in os.environ:
            self._claim(rank, launched=True)
        if self.journal:
            os.environ[_SURE_VARIABLE], self._alone = str(os.getpid()), False
        os.environ.pop(DIRECTORY_VARIABLE, None)
        return self.journal

    def _claim(self, rank: int, launched: bool) -> None:
        from harness.rank.entry import begin
        from harness.rank.linux import record_exit_status
        from harness.rank.script import follow_job, read_spec
        from harness.rank.tee import tee

        pid, above = os.getpid(), os.environ.get(_ABOVE_VARIABLE)
        os.environ.update(dict.fromkeys([_ABOVE_VARIABLE, *[_SURE_VARIABLE] * launched], str(pid)))
        spec, directory = read_spec(self._ranks.parent), self._ranks / str(pid)
        directory.mkdir(exist_ok=True)  # It may have claimed it before an exec.
        journal = Journal(directory, quiet=True)
        journal.rank, self._alone = rank, not launched
        replace_json(directory / PROCESS_FILE, pid=pid)
        log = directory / LOG_FILE
        for descriptor, replacement in enumerate(() if log.exists() else tee(log), 1):
            os.dup2(replacement, descriptor)
            os.close(replacement)
        restarts = (os.environ.get(f"TORCHELASTIC_{n}") for n in ("RESTART_COUNT", "MAX_RESTARTS"))
        used, allowed = (int(number or 0) for number in restarts)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        begin(
            journal,
            spec,
            above=above and int(above),
            restartable=used < allowed,
            visible=visible,
            launched=launched,
        )
        if used:
            journal.write("label", text=f"restart {used}")
        record_exit_status(directory / STATUS_FILE)
        _observe(os, "_exit", before=self._exiting)
        self._journal, self._pid = journal, pid
        _observe(sys, "excepthook", before=lambda _kind, error, *_: self._failed(error))
        atexit.register(lambda: self._leave(getattr(sys, "last_value", None)))
        follow_job(journal, spec)

    def _failed(self, error: BaseException | None) -> None:
        journal = self.journal
        if journal and isinstance(error, Exception) and not self._failure_noted:
            from harness.rank.frames import describe_error

            self._failure_noted = True
            journal.write("error", **describe_error(error, journal.phase))
            for update in journal.at_failure:
                update()

    def _leave(self, error: BaseException | None) -> None:
        with contextlib.suppress(Exception):
            from harness.rank.script import leave

            self._failed(error)
            if (journal := self.journal) and not self._failure_noted:
                leave(journal)

    def _exiting(self, status: int) -> None:
        if journal := self.journal:
            (journal.directory / STATUS_FILE).write_bytes(bytes([status & 0xFF]))


def _harmless(function: Callable[..., None]) -> Callable[..., None]:
    def attempt(*arguments: Any) -> None:
        with contextlib.suppress(Exception):
            function(*arguments)

    return attempt


def _observe(
    owner: Any,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[[Any], None] | None = None,
) -> None:
    original, suppress = getattr(owner, name), contextlib.suppress

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if before:
            with suppress(Exception):
                before(*args)
        result = original(*args, **kwargs)
        if after:
            with suppress(Exception):
                after(result)
        return result

    setattr(owner, name, observed)
