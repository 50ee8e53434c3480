"""Proves that a model's matrix products really run in FP8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from harness.rank.context import Rank
from harness.rank.outcome import WrongResult
from harness.training.job import Training
from harness.training.trainer import call_model


def holds_fp8(tensor: object) -> bool:
    """Whether a tensor is FP8, or wraps one that is."""
    if hasattr(tensor, "__tensor_flatten__"):
        return any(holds_fp8(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return isinstance(tensor, torch.Tensor) and str(tensor.dtype).startswith("torch.float8")


class _ProductCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.requested = 0
        self.in_hardware = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name.startswith("_scaled_mm"):
            self.in_hardware += 1
        elif name in ("mm", "matmul", "addmm") and all(map(holds_fp8, args[-2:])):
            self.requested += 1
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # Lets the wrapper run, and shows us the kernels that it calls.
        return func(*args, **(kwargs or {}))


def check_fp8_ran(
    job: Training,
    model: nn.Module,
    layers: Sequence[nn.Module],
    *,
    emulated: bool,
    gathered_in_fp8: bool = False,
) -> None:
    """Watch one forward and backward pass for the three FP8 products of each of `layers`."""
    rank = job.rank
    rank.phase("check")
    arrived: list[bool] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _: arrived.append(holds_fp8(layer.weight)))
        for layer in layers
    ]
    inputs, targets = job.sample_batch()
    with _ProductCounter() as counter:
        job.loss(call_model(model, inputs), targets).backward()
    model.zero_grad()
    for hook in hooks:
        hook.remove()

    products = counter.requested if emulated else counter.in_hardware
    # A frozen layer may be left out of the backward pass.
    needed = sum(3 if layer.weight.requires_grad else 1 for layer in layers)
    _require(rank, products, max(needed, 1), "FP8", f"matrix products ran in FP8, not {needed}")
    if gathered_in_fp8:
        what = f"of {len(arrived)} weights arrived in FP8"
        _require(rank, sum(arrived), max(len(arrived), 1), "FP8 all-gather", what)
    rank.record("fp8_products", products)


def _require(rank: Rank, count: int, needed: int, feature: str, what: str) -> None:
    counts = torch.zeros(rank.world_size, dtype=torch.int64, device=rank.device)
    counts[rank.index] = count
    dist.all_reduce(counts)
    short = {index: found for index, found in enumerate(counts.tolist()) if found < needed}
    if short:
        first = min(short)
        raise WrongResult(
            f"{feature} is off on rank {first}: {short[first]} {what}",
            culprits=short if len(short) < rank.world_size else [],
        )
