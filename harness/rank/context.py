"""`Rank`: the object that a suite's body receives."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness.rank.device import barrier, synchronize, time_calls
from harness.rank.journal import Journal
from harness.rank.outcome import Skipped


class Rank:
    """One process of a case, with its device set and the default group ready."""

    def __init__(
        self,
        journal: Journal,
        device: torch.device,
        *,
        profile: str = "quick",
        seed: int = 0,
        unrecorded: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
        scratch: str = "scratch",
    ) -> None:
        self.index = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.device = device
        self.backend = str(dist.get_backend())
        self.profile = profile
        self.seed = seed
        #: How many of the case's ranks are on this machine. The second name is DeepSpeed's.
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["LOCAL_SIZE"])
        #: Whether that is all of them.
        self.single_node = self.local_world_size == self.world_size
        #: A directory shared by the case's ranks on this node, and removed afterwards.
        self.scratch = journal.directory.parent / scratch
        self.scratch.mkdir(exist_ok=True)
        #: A context in which the harness records no collectives, for timing by hand.
        self.unrecorded = unrecorded
        self._journal = journal

    def mesh(self, **sizes: int) -> DeviceMesh:
        """Orthogonal groups over all ranks. The last name varies fastest; one size may be -1."""
        shape = mesh_shape(sizes, self.world_size)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=tuple(sizes))

    def measure(
        self,
        name: str,
        fn: Callable[[], object],
        *,
        warmup: int | None = None,
        iterations: int | None = None,
        size: int | None = None,
        together: bool = True,
    ) -> float:
        """Record and return this rank's mean seconds per call of `fn`, after a warm-up.

        Every rank must call it, since they meet at a barrier first, unless `together` is False.
        """
        default_warmup, default_iterations = (5, 20) if self.profile == "bench" else (2, 10)
        iterations = default_iterations if iterations is None else iterations
        if iterations < 1:
            raise ValueError(f"measure({name!r}) needs at least 1 iteration, not {iterations}")
        for _ in range(default_warmup if warmup is None else warmup):
            fn()
        synchronize(self.device)
        if together:
            self.barrier()
        with self.unrecorded():
            samples = time_calls(fn, iterations, self.device)
        seconds = statistics.fmean(samples)
        self.record(name, seconds, "s", samples=samples, size=size)
        return seconds

    def record(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        samples: Sequence[float] = (),
        size: int | None = None,
    ) -> None:
        """Add a row to the `metrics` table. `size` is the message size in a sweep, in bytes."""
        self._journal.write(
            "metric",
            name=str(name),
            value=float(value),
            unit=str(unit),
            samples=[float(sample) for sample in samples],
            size=None if size is None else int(size),
        )

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Name what the rank does from here on or, in a `with`, until the block ends."""
        previous = self._journal.phase
        self._journal.enter(str(name))
        return self._returning_to(previous)

    def label(self, text: str) -> None:
        """Qualify the result, as in "fp8 emulated". Labels are shown beside the status."""
        self._journal.write("label", text=str(text))

    def skip(self, reason: str) -> NoReturn:
        raise Skipped(reason)

    def barrier(self) -> None:
        """A barrier on the default group that doesn't leave NCCL to guess the device."""
        barrier(self.device)

    @contextlib.contextmanager
    def _returning_to(self, phase: str) -> Iterator[None]:
        yield
        # Not in a `finally`: a failure belongs to the phase that it happened in.
        self._journal.enter(phase)


def mesh_shape(sizes: dict[str, int], world_size: int) -> tuple[int, ...]:
    asked = " x ".join(f"{name}={size}" for name, size in sizes.items())
    values = list(sizes.values())
    if not values or values.count(-1) > 1 or any(size < 1 and size != -1 for size in values):
        raise ValueError(f"mesh sizes must be positive, with at most one -1; got {asked or 'none'}")
    fixed = math.prod(size for size in values if size != -1)
    if -1 in values and world_size % fixed:
        raise ValueError(f"mesh {asked} doesn't multiply out: {fixed} doesn't divide {world_size}")
    if -1 not in values and fixed != world_size:
        raise ValueError(
            f"mesh {asked} doesn't multiply out: that is {fixed} ranks, "
            f"but the case has {world_size}"
        )
    return tuple(world_size // fixed if size == -1 else size for size in values)
