"""Trains through a DeepSpeed engine. DeepSpeed is imported only when one is made."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.rank.context import Rank
from harness.training.files import share_files
from harness.training.job import Training
from harness.training.trainer import NamedTensors, Trainer, named_parameters


def start_deepspeed(rank: Rank) -> None:
    """Attach DeepSpeed to the default group, with nothing to compile and no lock to wait for."""
    import deepspeed

    accelerator = deepspeed.get_accelerator().device_name()
    if accelerator != rank.device.type:
        raise RuntimeError(
            f"DeepSpeed chose the {accelerator} accelerator, but the rank is on {rank.device}; "
            f"set DS_ACCELERATOR={rank.device.type} in the stack's env"
        )
    # A build that was killed leaves a lock in the shared cache, on which later ones wait for ever.
    os.environ["TORCH_EXTENSIONS_DIR"] = tempfile.mkdtemp(prefix="ops-", dir=rank.scratch)
    if accelerator == "cpu":
        # Otherwise it probes the compiler, then builds a shared-memory all-reduce for inference.
        deepspeed.ops.__compatible_ops__ = defaultdict(bool)
        # It asks for fp16 instructions, which torch does without.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(rank.backend)


def build_partitioned(
    job: Training, config: dict[str, Any], like: nn.Module | None = None
) -> nn.Module:
    """The job's model as `zero.Init` builds it, never whole, and then given the job's weights.

    `like` replaces `job.model()` as their source.
    """
    import deepspeed

    start_deepspeed(job.rank)
    weights = (job.model() if like is None else like).state_dict()
    with deepspeed.zero.Init(config_dict_or_path=engine_config(job) | config):
        model = job.build(job.preset)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                if job.rank.index == 0:
                    parameter.copy_(weights[name])
        for name, buffer in model.named_buffers():
            buffer.copy_(weights.get(name, buffer))
    return model


def zero_config(job: Training, stage: int, **options: Any) -> dict[str, Any]:
    """The `zero_optimization` section of a DeepSpeed config."""
    zero = {"stage": stage, **options}
    if job.preset.has_reference:
        # The defaults would keep a small model whole on every rank, in one huge bucket.
        zero |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": 50_000,
            "reduce_bucket_size": 50_000,
            "allgather_bucket_size": 50_000,
        }
    return {"zero_optimization": zero}


class DeepSpeedTrainer(Trainer):
    """`config` is DeepSpeed's own. Batch sizes and precision come from the job.

    What it leaves out keeps DeepSpeed's default, and the reference clips as the engine does.
    `model` replaces `job.model()`.
    """

    def __init__(
        self, job: Training, config: dict[str, Any], model: nn.Module | None = None
    ) -> None:
        import deepspeed

        start_deepspeed(job.rank)
        if job.dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            job.rank.skip("DeepSpeed has no fp16 on this GPU")
        config = engine_config(job) | config
        model = job.model() if model is None else model
        optimizer = None if "optimizer" in config else job.optimizer(model)
        early: list[bool] = []
        counter = register_optimizer_step_post_hook(lambda *_: early.append(True))
        with counter:
            self.engine, optimizer, _, _ = deepspeed.initialize(
                model=model,
                optimizer=optimizer,
                model_parameters=None if optimizer else job.parameter_groups(model),
                lr_scheduler=job.scheduler if job.schedule else None,
                config=config,
            )
        super().__init__(self.engine, optimizer)
        # The `zero_start` cases fail on these. Here they would hide every other bug.
        self.idle_steps = len(early)
        if early:
            job.rank.label("DeepSpeed stepped the optimizer as it started; so did the reference")
        self.max_norm = config.get("gradient_clipping", self.engine.gradient_clipping())
        self._asked_to_clip = bool(config.get("gradient_clipping"))
        self._is_scaled = config["fp16"]["enabled"]
        self.skips_overflows = self._is_scaled and not config["fp16"].get("loss_scale")

    @property
    def loss_scale(self) -> float:
        """What DeepSpeed will divide the gradients by."""
        scaler: Any = getattr(self.optimizer, "loss_scale_config", self.optimizer)
        return float(scaler.cur_scale) if self._is_scaled else 1.0

    def backward(self, loss: torch.Tensor, index: int, count: int) -> None:
        self.engine.backward(loss)
        if index + 1 < count:
            self.engine.step()  # Only counts the microbatch.

    def step(self) -> None:
        self.engine.step()
        if self._asked_to_clip and (norm := self.engine.get_global_grad_norm()) is not None:
            self.gradient_norm = float(norm)

    def gradients(self) -> NamedTensors:
        from deepspeed.utils import safe_get_full_grad

        whole = _whole_gradients(self.optimizer)
        for name, parameter in named_parameters(self.engine.module):
            gradient = whole.get(parameter, parameter.grad)
            if parameter.requires_grad and not whole:
                gradient = safe_get_full_grad(parameter)
            yield name, None if gradient is None else gradient.float() / self.loss_scale

    def parameters(self) -> NamedTensors:
        from deepspeed import zero
        from deepspeed.utils import safe_get_full_fp32_param

        masters = _masters_without_zero(self.optimizer)
        for name, parameter in named_parameters(self.engine.module):
            master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
            if master is None:
                with zero.GatheredParameters([parameter]):
                    master = masters.get(parameter, parameter).detach().clone()
            yield name, master.detach()

    def saved_whole(self, rank: Rank) -> dict[str, torch.Tensor] | None:
        """What `save_16bit_model` writes, which only rank 0 has."""
        rank.phase("save")
        self.engine.save_16bit_model(str(rank.scratch), "whole.pt")
        file = rank.scratch / "whole.pt"
        return None if rank.index else torch.load(file, "cpu", weights_only=True)


def save_engine(rank: Rank, engine: Any) -> Path:
    """A checkpoint with the tag "saved", in a directory that every node then has."""
    rank.phase("save")
    directory = rank.scratch / "checkpoint"
    (directory / "saved").mkdir(parents=True, exist_ok=True)  # DeepSpeed does so on one node only.
    engine.save_checkpoint(str(directory), tag="saved")
    share_files(rank, directory)
    rank.phase("load")
    return directory


def engine_config(job: Training) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": job.preset.batch,
        "gradient_accumulation_steps": job.microbatches,
        "bf16": {"enabled": job.dtype == torch.bfloat16},
        "fp16": {"enabled": job.dtype == torch.float16},
        # torch's optimizer, where DeepSpeed's own would have to be compiled.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _masters_without_zero(optimizer: Any) -> dict[torch.Tensor, torch.Tensor]:
    """The float32 weights of stage 0 in 16 bits, which DeepSpeed's own reader doesn't find."""
    if type(optimizer).__name__ != "FP16_UnfusedOptimizer":
        return {}
    return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))


def _whole_gradients(optimizer: Any) -> dict[torch.Tensor, torch.Tensor]:
    """Of bf16 accumulated in float32, where some releases' reader gives the last microbatch's."""
    if type(optimizer).__name__ != "BF16_Optimizer":
        return {}
    pairs = zip(chain(*optimizer.bf16_groups), chain(*optimizer.fp32_groups_gradients), strict=True)
    return {parameter: gradient.view_as(parameter) for parameter, gradient in pairs}
