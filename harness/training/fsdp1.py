"""Trains through FSDP1, whose parameters are whole only inside `summon_full_params`."""

from __future__ import annotations

from typing import Any

import torch

from harness.training.awkward import HalfLinear
from harness.training.job import Training
from harness.training.trainer import NamedTensors, Trainer


class Fsdp1Trainer(Trainer):
    """`sharding` adds to FSDP's own arguments, and `options` go to `Trainer`."""

    model: Any

    def __init__(
        self, job: Training, network: Any, sharding: dict[str, Any] | None = None, **options: Any
    ) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        usual: dict[str, Any] = {
            "auto_wrap_policy": ModuleWrapPolicy({type(network.blocks[0]), HalfLinear}),
            "mixed_precision": MixedPrecision(param_dtype=job.dtype, reduce_dtype=torch.float32),
            "device_id": job.rank.device,
            "use_orig_params": True,
        }
        wrapped = FullyShardedDataParallel(network, **usual | (sharding or {}))
        optimizer = job.optimizer(wrapped)
        super().__init__(wrapped, optimizer, scheduler=job.scheduler(optimizer), **options)

    def clip_gradients(self, max_norm: float) -> float:
        return self.model.clip_grad_norm_(max_norm).item()

    def gradients(self) -> NamedTensors:
        with self.model.summon_full_params(self.model, writeback=False, with_grads=True):
            yield from super().gradients()

    def parameters(self) -> NamedTensors:
        with self.model.summon_full_params(self.model, writeback=False):
            yield from super().parameters()
