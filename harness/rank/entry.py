"""The start and the end of a rank's process, for a suite's case and a user's script alike."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.model.vocabulary import Phase
from harness.rank import linux
from harness.rank.frames import concerns_the_job, describe_error, print_error
from harness.rank.imports import after_import
from harness.rank.journal import NCCL_LOG_FILE, SPEC_FILE, STACKS_FILE, Journal
from harness.rank.outcome import Skipped

# Training scripts use SIGUSR1 and SIGUSR2 for checkpoints.
STACK_SIGNAL = signal.SIGRTMIN + 5
STACKS_BELL = "stacks-wanted"

# A failed rank keeps its connections for a moment, so that its peers can reach failures of their
# own instead of reporting a lost connection.
_LINGER_SECONDS = 0.5


def main() -> None:
    directory, *descriptor = sys.argv[1:]
    run_rank(Path(directory), int(descriptor[0]) if descriptor else None)


def run_rank(directory: Path, listener: int | None, launcher_arguments: Sequence[str] = ()) -> None:
    spec = json.loads((directory.parent / SPEC_FILE).read_bytes())
    journal = Journal(directory)
    begin(journal, spec)
    rank_pid = os.getpid()
    try:
        if spec["function"] is None:
            from harness.rank.script import run_script

            run_script(spec, [*launcher_arguments, *spec["arguments"]], journal)
        else:
            from harness.rank.body import run_body

            run_body(spec, listener, journal)
    except SystemExit:
        raise
    except BaseException as error:
        if os.getpid() != rank_pid:
            raise
        with contextlib.suppress(OSError):
            journal.write("error", **describe_error(error, journal.phase))
        print_error(error)
        for update in journal.at_failure:
            with contextlib.suppress(OSError):
                update()
        time.sleep(_LINGER_SECONDS)
        # A real exit with collectives in flight would only add a second, misleading failure.
        sys.stdout.flush()
        os._exit(1)


def begin(journal: Journal, spec: dict[str, Any], **facts: object) -> None:
    """Make this process one whose crash, threads and stack can be seen from outside."""
    directory = journal.directory
    linux.allow_inspection_by(spec["agent"])
    faulthandler.enable(2)
    if spec.get("watched"):
        _answer_for_stacks(directory)
    else:
        stacks = os.open(directory / STACKS_FILE, os.O_WRONLY | os.O_CREAT)
        faulthandler.register(STACK_SIGNAL, stacks)
        os.environ.setdefault("NCCL_DEBUG_FILE", str(directory / NCCL_LOG_FILE))
    journal.write("started", rank=journal.rank, local=os.environ.get("LOCAL_RANK"), **facts)
    _follow_threads(journal, script=spec["function"] is None)
    after_import("torch.utils.file_baton", lambda: _follow_jit_locks(journal))
    journal.enter(Phase.IMPORT)


def _answer_for_stacks(directory: Path) -> None:
    """For a job that must go on. A signal would cut its waits short, and dump without the GIL."""
    if not (bell := directory / STACKS_BELL).exists():
        os.mkfifo(bell)
    rung = os.open(bell, os.O_RDWR)

    def answer() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError):
            while os.read(rung, 64):
                with contextlib.suppress(OSError), open(directory / STACKS_FILE, "w") as file:
                    faulthandler.dump_traceback(file)

    # Not one of `threading`'s, which jobs count and join.
    _thread.start_new_thread(answer, ())


def _follow_jit_locks(journal: Journal) -> None:
    """The lock of torch's and DeepSpeed's JIT builds is a file, which a killed build leaves."""
    baton = sys.modules["torch.utils.file_baton"].FileBaton
    original = baton.wait

    def wait(self: Any) -> None:
        journal.write("lock", path=os.path.abspath(self.lock_file_path))
        try:
            original(self)
        finally:
            journal.write("lock", path="")

    baton.wait = wait


def _follow_threads(journal: Journal, script: bool) -> None:
    """Python only prints an exception that ends a thread, and the process may still exit 0."""
    show, rank_pid = threading.excepthook, os.getpid()

    def failed(ended: threading.ExceptHookArgs) -> None:
        show(ended)
        error = ended.exc_value
        if error is None or isinstance(error, SystemExit) or os.getpid() != rank_pid:
            return
        if isinstance(error, Skipped):
            journal.write("skipped", reason=str(error))
        elif script and not concerns_the_job(error):
            journal.write("label", text=f"a library's thread raised {type(error).__name__}")
        else:
            journal.write("error", **describe_error(error, journal.phase))

    threading.excepthook = failed
