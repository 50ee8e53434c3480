"""Runs one case under plain torchrun. `triage` copies this into the scripts that it writes."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from harness.rank.context import Rank
from harness.rank.device import choose
from harness.rank.outcome import UNSETTLED, WrongResult


class Phases:
    """Prints where the first rank has got to, and keeps nothing."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.phase = directory, ""

    def enter(self, phase: str) -> None:
        self.phase = phase
        if dist.get_rank() == 0:
            print(phase, flush=True)

    def write(self, *event: object, **fields: object) -> None:
        pass


def run_alone(
    body: Callable[..., object], params: dict[str, Any], backend: str, profile: str, seed: int
) -> None:
    if backend == "gloo":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    device = choose(backend)
    dist.init_process_group(backend)
    with tempfile.TemporaryDirectory() as own:
        folders = [""] * dist.get_world_size()
        dist.all_gather_object(folders, own)
        shared = folders[dist.get_rank() - int(os.environ["LOCAL_RANK"])]  # One for each node.
        phases: Any = Phases(Path(shared, "phases"))
        rank = Rank(phases, device, profile=profile, seed=seed)
        body(rank, **params)
        if UNSETTLED:
            raise WrongResult(UNSETTLED[0])
        gc.collect()
        rank.barrier()
    dist.destroy_process_group()
