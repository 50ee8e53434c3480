"""All that differs between a rank on the CPU and a rank on a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from harness.model.vocabulary import Backend

#: Says whether something has happened on the device, without waiting for it.
Query = Callable[[], bool]

_RELAXED_CAPTURE_MODE = 2


def choose(backend: str) -> torch.device:
    if backend == Backend.GLOO:
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def in_use() -> torch.device:
    """The device that a script has chosen for itself."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory(device: torch.device) -> None:
    """So that the next case finds the GPU as empty as a new process would."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def barrier(device: torch.device) -> None:
    """It doesn't leave NCCL to guess the device."""
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)


def uses_nccl(group: Any) -> bool:
    return Backend.NCCL in dist.get_backend_config(group)


def describe_default_group() -> dict[str, str]:
    group: Any = dist.group.WORLD
    described = {"name": str(dist.get_backend())}
    with contextlib.suppress(RuntimeError, AttributeError):
        kind = torch.device("cuda" if uses_nccl(group) else "cpu")
        described["class"] = type(group._get_backend(kind)).__name__
    return described


def current_stream(gpu: int) -> Any:
    """None while a graph is being captured, since what is issued then does not run."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(gpu)


def mark(stream: Any) -> Query:
    """Whether the stream has got through all that it holds now."""
    event = torch.cuda.Event()
    event.record(stream)
    return event.query


def completion(work: Any) -> Query | None:
    """Whether NCCL has finished the work. Keeping the work itself would keep its tensors."""
    try:
        result = work.get_future_result()
    except (AttributeError, RuntimeError):  # torch before 2.6
        return None
    return lambda: result.done() and not result.value()  # 0 is success


def allow_queries(gpu: int) -> None:
    """Keep this thread's queries from making a context on GPU 0, or spoiling a graph's capture."""
    torch.cuda.set_device(gpu)
    with contextlib.suppress(OSError, AttributeError):
        mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class Stopwatch:
    """Marks points in the device's own timeline, without making the host wait for it."""

    #: Marks that GPUs have passed. It shows progress while a long timing drains.
    passed = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._events.append(event)
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        """Seconds between consecutive marks."""
        for event in self._events:
            event.synchronize()
            Stopwatch.passed += 1
        synchronize(self._device)
        if self._events:
            return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
        return [end - start for start, end in pairwise(self._times)]


def time_calls(function: Callable[[], object], count: int, device: torch.device) -> list[float]:
    """Seconds for each of `count` calls, issued back to back as nccl-tests does."""
    watch = Stopwatch(device)
    watch.mark()
    for _ in range(count):
        function()
        watch.mark()
    return watch.laps()
