"""Model sizes, from one that checks in a blink to one that loads an H100."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from harness.rank.context import Rank

_MOST_MICROBATCHES = 32
# Models, Adam's state, gradients found, expected and perturbed, and the run's own offloaded state.
_HOST_COPIES = 14


@dataclass(frozen=True)
class Preset:
    """Every size divides by 8 for tensor parallelism, and every matrix side by 16 for FP8."""

    name: str
    layers: int
    width: int
    heads: int
    vocabulary: int
    sequence: int
    #: Sequences in one rank's microbatch.
    batch: int
    learning_rate: float
    #: GPU memory that plain data parallelism needs, estimated. 0 also runs on a CPU.
    gibibytes: int = 0

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def has_reference(self) -> bool:
        """Whether every rank can afford to check every step in float64 on a CPU."""
        return self.gibibytes == 0


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("tiny", 2, 64, 8, 128, sequence=16, batch=2, learning_rate=1e-2),
        Preset("small", 4, 128, 8, 512, sequence=64, batch=2, learning_rate=3e-3),
        Preset("medium", 12, 1024, 16, 32768, 1024, batch=4, learning_rate=3e-4, gibibytes=14),
        Preset("large", 24, 2048, 16, 32768, 2048, batch=4, learning_rate=1e-4, gibibytes=70),
    )
}


def fitting_preset(rank: Rank, name: str) -> Preset:
    """The named preset or, with a label that says so, the largest that every device can hold."""
    if name not in PRESETS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(PRESETS)}")
    wanted = PRESETS[name]
    if wanted.gibibytes == 0:
        return wanted
    available = _smallest_gpu_gibibytes(rank) if rank.device.type == "cuda" else 0
    if wanted.gibibytes <= available:
        return wanted
    fitting = [preset for preset in PRESETS.values() if preset.gibibytes <= available][-1]
    rank.label(f"{fitting.name} model: {name} needs {wanted.gibibytes} GiB of GPU memory")
    return fitting


def obstacle_to_gpu_reference(rank: Rank, parameters: int, microbatches: int) -> str | None:
    """Why a model that is too large for a CPU can't be trained again on each rank's GPU.

    The GPU has room wherever the preset fits, since the run's activations are gone by then.
    """
    if rank.device.type != "cuda":
        return "it needs a GPU"
    if microbatches > _MOST_MICROBATCHES:
        return f"each rank would repeat {microbatches} microbatches"
    needed = _HOST_COPIES * 4 * parameters / 2**30
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / rank.local_world_size
    if needed > _smallest(rank, int(host)) / 2**30:
        return f"each rank would need {needed:.0f} GiB of host memory"
    return None


def _smallest_gpu_gibibytes(rank: Rank) -> float:
    sharing = math.ceil(rank.local_world_size / torch.cuda.device_count())
    memory = torch.cuda.get_device_properties(rank.device).total_memory // sharing
    return _smallest(rank, memory) / 2**30


def _smallest(rank: Rank, value: int) -> float:
    smallest = torch.tensor(value, device=rank.device)
    dist.all_reduce(smallest, dist.ReduceOp.MIN)
    return smallest.item()
