"""Follows a user's unchanged job through its phases, and runs a script as `__main__`."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import json
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.model.learning import Hooks
from harness.model.records import from_json
from harness.model.vocabulary import Phase
from harness.rank import hooks
from harness.rank.imports import after_import
from harness.rank.journal import SPEC_FILE, Journal
from harness.rank.linux import no_queries_on_loopback


def read_spec(directory: Path) -> dict[str, Any]:
    return json.loads((directory / SPEC_FILE).read_bytes())


def run_script(spec: dict[str, Any], arguments: Sequence[str], journal: Journal) -> None:
    path, rank_pid = spec["file"], os.getpid()
    # The script may set variables before it imports torch, so we must not import it first.
    after_import("torch", lambda: follow_groups(lambda rank: journal))
    follow_job(journal, spec)
    sys.argv = [path or "-m", *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)) if path else os.getcwd())
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if path:
            loader = SourceFileLoader("__main__", path)
            vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins)
            exec(loader.source_to_code(loader.get_data(path), path), vars(module))
        else:  # What `python -m` calls. The public run_module undoes `__main__` before the exit.
            runpy._run_module_as_main(spec["program"])  # type: ignore[attr-defined]
    except SystemExit as request:
        if request.code not in (0, None):
            raise
    if os.getpid() == rank_pid:
        leave(journal)


def follow_job(journal: Journal, spec: dict[str, Any]) -> None:
    after_import("torch", _name_flight_buffer)
    after_import("torch", lambda: _report_loaded(journal))
    hooks.install(journal.directory, from_json(Hooks, spec["hooks"]))


def leave(journal: Journal) -> None:
    _report_loaded(journal)
    journal.enter(Phase.TEARDOWN)


def _name_flight_buffer() -> None:
    """An older torch knows only the older name, and a newer one warns of it in the job's output."""
    older = "TORCH_NCCL_TRACE_BUFFER_SIZE"
    if size := os.environ.get("TORCH_FR_BUFFER_SIZE"):
        if re.match(r"2\.[0-7]\.", str(getattr(sys.modules["torch"], "__version__", ""))):
            os.environ.setdefault(older, size)
        elif os.environ.get(older) == size:
            del os.environ[older]


def _report_loaded(journal: Journal) -> None:
    if sys.modules.get("torch"):
        with contextlib.suppress(Exception):
            from harness.rank.device import in_use
            from harness.rank.loaded import loaded

            journal.write("loaded", **loaded(in_use()))


def follow_groups(journal_of: Callable[[int], Journal | None]) -> None:
    """Record from the first process group on. `journal_of` a rank is None to leave it alone."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    initialize, destroy = dist.init_process_group, dist.destroy_process_group
    following: dict[int, tuple[Journal, Any]] = {}  # by pid, which a fork changes

    def begin(args: Any, kwargs: dict[str, Any]) -> None:
        from harness.rank.recorder import Recorder

        rank, size = _place(inspect.signature(initialize).bind(*args, **kwargs).arguments)
        if journal := journal_of(rank):
            journal.rank, journal.world_size = rank, size
            journal.write("joining", rank=rank, world_size=size)
            if os.getpid() not in following:
                following[os.getpid()] = journal, Recorder(journal)

    @functools.wraps(initialize)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # The job goes on, and is said to have made no group.
            begin(args, kwargs)
        if os.getpid() not in following:
            return initialize(*args, **kwargs)
        from harness.rank.device import describe_default_group

        journal, recorder = following[os.getpid()]
        journal.enter(Phase.INIT)
        with recorder.joining(), no_queries_on_loopback():
            result = initialize(*args, **kwargs)
        journal.write("backend", **describe_default_group())
        _report_loaded(journal)  # By now the job has imported its libraries.
        journal.enter(Phase.RUN)
        return result

    @functools.wraps(destroy)
    def destroy_process_group(group: Any = None) -> None:
        if os.getpid() not in following:
            return destroy(group)
        journal, recorder = following[os.getpid()]
        # In a `finally`, the phase that failed is still the one that matters.
        if group is None and sys.exc_info()[1] is None:
            journal.enter(Phase.TEARDOWN)
        with recorder.leaving():
            return destroy(group)

    for namespace in (dist, dist.distributed_c10d):
        vars(namespace).update(
            init_process_group=init_process_group, destroy_process_group=destroy_process_group
        )
    # A mesh makes the default group if there is none, and has imported the function by name.
    if mesh := sys.modules.get("torch.distributed.device_mesh"):
        vars(mesh).update(init_process_group=init_process_group)


def _place(given: dict[str, Any]) -> tuple[int, int]:
    """The rank and the world's size, from where init_process_group will take them."""

    def number(name: str, variables: Sequence[str], default: int) -> int:
        if given.get(name, -1) not in (-1, None):
            return int(given[name])
        if found := re.search(rf"[?&]{name}=(\d+)", given.get("init_method") or ""):
            return int(found[1])
        return int(next((os.environ[v] for v in variables if v in os.environ), default))

    return (
        number("rank", ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"), 0),
        number("world_size", ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"), 1),
    )
