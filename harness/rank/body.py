"""Runs a suite's body on one rank: import, init, the body (or several), teardown."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from harness.model.launchers import Launcher
from harness.model.vocabulary import Phase
from harness.rank.company import all_skip, run_in_company
from harness.rank.context import Rank
from harness.rank.device import choose, describe_default_group, synchronize
from harness.rank.journal import TRACE_FILE, Journal
from harness.rank.linux import no_queries_on_loopback
from harness.rank.loaded import loaded
from harness.rank.outcome import UNSETTLED, Skipped, WrongResult
from harness.rank.recorder import Recorder
from harness.rank.suite_file import import_suite, restore


def run_body(spec: dict[str, Any], listener: int | None, journal: Journal) -> None:
    def report_loaded() -> None:
        journal.write("loaded", **loaded(None))

    report_loaded()
    # A failure is matched to a library's known bugs by its version, whenever it was imported.
    journal.at_failure.append(report_loaded)
    _forget_the_server()
    unimported = set(spec["needs"]) - sys.modules.keys()
    for need in spec["needs"]:
        importlib.import_module(need)
    if unimported:  # A crash or a hang gives no later chance.
        report_loaded()
    bodies_in = functools.cache(import_suite)
    bodies_in(spec["file"])

    journal.enter(Phase.INIT)
    recorder = Recorder(journal)
    device = choose(spec["backend"])
    started = time.perf_counter()
    with recorder.joining(), no_queries_on_loopback():
        store = _join(spec, listener, device)
    seconds = time.perf_counter() - started
    journal.write("backend", **describe_default_group())
    new_rank = functools.partial(
        Rank,
        journal,
        device,
        profile=spec["profile"],
        seed=spec["seed"],
        unrecorded=recorder.paused,
    )
    rank = new_rank()
    rank.record("init", seconds, "s")
    _first_collective(rank)

    def run(number: int, case: dict[str, Any]) -> None:
        body, declared = bodies_in(case["file"])[case["function"]]
        if number:
            _reseed()
        journal.enter(Phase.RUN)
        own = new_rank(scratch=f"scratch-{number}") if number else rank
        with _traced(journal) if spec["trace"] else contextlib.nullcontext(), _pytest_skips():
            body(own, **restore(declared, case["params"]))
        # An asynchronous CUDA error belongs to the body, not to teardown.
        synchronize(device)
        if UNSETTLED:
            raise WrongResult(UNSETTLED[0], culprits=[])

    try:
        if spec["company"]:
            cases = [functools.partial(run, *case) for case in enumerate([spec, *spec["company"]])]
            run_in_company(cases, store, journal, device)
        else:
            run(0, spec)
    except Skipped as skip:
        journal.write("skipped", reason=str(skip))
        all_skip(store)  # Before our connections close.
        os._exit(0)
    journal.write("loaded", **loaded(device))

    journal.enter(Phase.TEARDOWN)
    # A model that outlives its process group can abort the interpreter's exit.
    gc.collect()
    if dist.is_initialized():
        rank.barrier()
        dist.destroy_process_group()
    journal.write("finished")


def _reseed() -> None:
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _forget_the_server() -> None:
    """Undo what forked ranks would share and freshly started ones would not."""
    _reseed()
    # Older torch caches the count, from before this case's CUDA_VISIBLE_DEVICES.
    if clear := getattr(torch.cuda.device_count, "cache_clear", None):
        clear()


def _join(spec: dict[str, Any], listener: int | None, device: torch.device) -> dist.Store:
    # The harness's deadline must pass first: torch's would kill the victims and their evidence.
    patience = timedelta(seconds=spec["timeout"] + 600)
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(dist.distributed_c10d, default, patience)
    options: dict[str, Any] = {"timeout": patience}
    if spec["device_id"] and device.type == "cuda":
        options["device_id"] = device
    if not Launcher(spec["start"]).is_program:
        index, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        # The agent is already listening, so no rank has to retry and no port can be lost.
        open_store = functools.partial(
            dist.TCPStore,
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            size,
            is_master=index == 0,
            timeout=patience,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
        try:
            store = open_store()
        except NotImplementedError:  # The libuv store of torch 2.7 takes no open socket.
            store = open_store(use_libuv=False)
        options |= {"store": store, "rank": index, "world_size": size}
    dist.init_process_group(spec["backend"], **options)
    return options.get("store") or dist.distributed_c10d._get_default_store()


def _first_collective(rank: Rank) -> None:
    count = torch.ones(1, device=rank.device)
    synchronize(rank.device)
    started = time.perf_counter()
    dist.all_reduce(count)
    answered = count.item()
    rank.record("first_collective", time.perf_counter() - started, "s")
    if answered != rank.world_size:
        raise WrongResult(f"the first all_reduce of {rank.world_size} ones gave {answered}")


@contextlib.contextmanager
def _pytest_skips() -> Iterator[None]:
    """`pytest.skip` and `pytest.importorskip` do what `rank.skip` does."""
    try:
        yield
    except BaseException as error:
        if (pytest := sys.modules.get("pytest")) and isinstance(error, pytest.skip.Exception):
            raise Skipped(str(error)) from None
        raise


@contextlib.contextmanager
def _traced(journal: Journal) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    profile.export_chrome_trace(str(journal.directory / TRACE_FILE))
