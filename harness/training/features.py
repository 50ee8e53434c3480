"""Skips for what an older torch lacks."""

from __future__ import annotations

import re

import torch

from harness.rank.context import Rank


def require_torch(rank: Rank, feature: str, version: str) -> None:
    """Skip the case unless torch is at least `version`.

    By version, not by a failed import: a new torch that lacks the feature is broken.
    """
    if _release(torch.__version__) < _release(version):
        rank.skip(f"{feature} needs torch {version} or newer; this is {torch.__version__}")


def require_fsdp2(rank: Rank) -> None:
    require_torch(rank, "FSDP2", "2.6")
    if rank.device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        require_torch(rank, "FSDP2 on the CPU", "2.8")


def _release(version: str) -> list[int]:
    """Major and minor only, so that a container's "2.6.0a0+df5bbc0" counts as 2.6."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
