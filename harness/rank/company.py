"""Runs several cases one after another in the same rank, and agrees with its peers between them."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from harness.model.orders import CASE_HEADING, LAST_START_SECONDS
from harness.model.vocabulary import Phase
from harness.rank.device import barrier, release_memory
from harness.rank.journal import Journal
from harness.rank.outcome import UNSETTLED, Skipped

# Libraries cache groups, so none can be destroyed before the exit; and each holds GPU memory.
_MOST_GROUPS = 32
_SKIP_WAIT_SECONDS = 2.0


def run_in_company(
    cases: Sequence[Callable[[], None]], store: dist.Store, journal: Journal, device: torch.device
) -> None:
    """Any rank may end it early, so that what a case leaves running is judged with that case."""
    started, world, threads = time.monotonic(), id(dist.group.WORLD), _lasting_threads()
    thread_failed = _follow_threads()
    for number, case in enumerate(cases):
        sys.stdout.flush()
        os.write(1, CASE_HEADING.format(number).encode())
        journal.write("case")
        try:
            case()
        except Skipped as skip:
            if not all_skip(store, number):
                journal.write("skipped", reason=str(skip))
                os._exit(0)
            journal.write("passed_over", number=number, reason=str(skip))
            UNSETTLED.clear()
        if not dist.is_initialized():
            return
        journal.enter(Phase.TEARDOWN)
        gc.collect()
        release_memory(device)
        leave = f"rankcheck/leave/{number}"
        if (
            thread_failed.is_set()
            or _lasting_threads() > threads
            or id(dist.group.WORLD) != world
            or len(dist.distributed_c10d._world.pg_map) > _MOST_GROUPS
            or time.monotonic() - started > LAST_START_SECONDS
        ):
            store.add(leave, 1)
        barrier(device)
        if store.add(leave, 0):
            return


def all_skip(store: dist.Store, number: int = 0) -> bool:
    """Let the other ranks reach their own skip, and say whether they did."""
    key, count, everyone = f"rankcheck/skipped/{number}", 0, int(os.environ["WORLD_SIZE"])
    deadline = time.monotonic() + _SKIP_WAIT_SECONDS
    with contextlib.suppress(RuntimeError):
        store.add(key, 1)
        while (count := store.add(key, 0)) < everyone and time.monotonic() < deadline:
            time.sleep(0.002)
    return count == everyone


def _lasting_threads() -> int:
    """Those that the interpreter's exit waits for."""
    return sum(not thread.daemon for thread in threading.enumerate())


def _follow_threads() -> threading.Event:
    failed, report = threading.Event(), threading.excepthook

    def note(ended: threading.ExceptHookArgs) -> None:
        failed.set()
        report(ended)

    threading.excepthook = note
    return failed
