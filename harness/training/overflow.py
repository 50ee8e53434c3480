"""Makes gradients overflow, as a loss scale does, and tells when they have."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness.rank.context import Rank
from harness.training.trainer import Trainer

#: A loss scale that halves this often has come down from 2**32 to 1.
MOST_OVERFLOWS = 32


def overflow_once(module: nn.Module) -> None:
    """Make one number infinite, in the gradient of the module's next output."""

    def spoiled(gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        gradient.view(-1)[0] = math.inf
        return gradient

    def spoil(_: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        hook.remove()
        output.register_hook(spoiled)

    hook = module.register_forward_hook(spoil)


def has_overflowed(rank: Rank, trainer: Trainer, losses: torch.Tensor) -> bool:
    """Whether some gradient is not finite though every loss is, which a scale can explain."""
    finite = [g.isfinite().all() for _, g in trainer.gradients() if g is not None]
    flags = torch.tensor([all(finite), all(losses.isfinite())], dtype=torch.int32).to(rank.device)
    dist.all_reduce(flags, dist.ReduceOp.MIN)
    return flags.tolist() == [0, 1]
