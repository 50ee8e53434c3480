"""`Training`: a model, its data, and the check of a parallel run against one process."""

from __future__ import annotations

import inspect
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness.rank.context import Rank
from harness.rank.outcome import WrongResult
from harness.training.agreement import AgreementChecker
from harness.training.checker import ReferenceChecker
from harness.training.dropout import switched_off
from harness.training.metrics import time_steps
from harness.training.model import Transformer, flops_per_token, next_token_loss, random_text
from harness.training.optimizers import Groups, optimizer_maker, parameter_groups
from harness.training.overflow import MOST_OVERFLOWS, has_overflowed, overflow_once
from harness.training.precision import precision_named
from harness.training.presets import Preset, fitting_preset, obstacle_to_gpu_reference
from harness.training.reference import MakeOptimizer, Schedule
from harness.training.trainer import (
    Batch,
    Loss,
    Trainer,
    call_model,
    move_batch,
    named_parameters,
)


class Training:
    """Take `model()`, make it parallel, and hand it to `run`.

    `data` is this rank's data-parallel group: its members get different batches, and must end with
    the same bits. `build`, `batch`, `loss` and `optimizer` replace the built-in transformer, text,
    cross-entropy and AdamW. `twin` makes a copy of the model round as the parallel one does.
    `groups` gives a parameter's own optimizer options by its name, `schedule` the factor on the
    learning rate after each number of steps, and `tolerances` replaces calibrated ones by pattern.
    """

    def __init__(
        self,
        rank: Rank,
        model: str = "tiny",
        precision: str = "fp32",
        *,
        data: dist.ProcessGroup | None = None,
        microbatches: int = 1,
        min_layers: int = 1,
        build: Callable[[Preset], nn.Module] = Transformer,
        batch: Callable[[Preset, torch.Generator], Any] = random_text,
        loss: Loss = next_token_loss,
        optimizer: MakeOptimizer | str | None = None,
        twin: Callable[[nn.Module], nn.Module] | None = None,
        groups: Groups | None = None,
        schedule: Schedule | None = None,
        tolerances: Mapping[str, float] | None = None,
    ) -> None:
        if microbatches < 1:
            raise ValueError(f"a step needs at least 1 microbatch, not {microbatches}")
        rank.phase("build")
        self.rank, self.microbatches = rank, microbatches
        self.precision = precision_named(precision)
        self.dtype = self.precision.dtype
        preset = fitting_preset(rank, model)
        self.preset = replace(preset, layers=max(preset.layers, min_layers))
        self.build, self._batch, self._loss = build, batch, loss
        self._make_optimizer = optimizer_maker(optimizer or "adamw", preset)
        self._groups, self.schedule = groups, schedule
        self._steps, self._last_loss = 0, math.nan
        self._modules: list[Mapping[str, nn.Module]] = []
        self._random: list[str] | None = [] if build is Transformer else None

        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._initial: nn.Module | None = self._new_model(rank.seed)
        self._flops_per_token = flops_per_token(self._initial, self.preset)
        #: The shape of each parameter before it is sharded.
        self.shapes = {name: p.shape for name, p in named_parameters(self._initial)}
        self._is_built_in = isinstance(self._initial, Transformer)
        self._signature = inspect.signature(self._initial.forward)
        self._checker = self._agreement = AgreementChecker(rank, self._initial)
        self.split_data(data)
        obstacle = None
        if not self.preset.has_reference:
            parameters = sum(shape.numel() for shape in self.shapes.values())
            obstacle = obstacle_to_gpu_reference(rank, parameters, self._shards * microbatches)
            rank.label(
                f"no reference, as {obstacle}: checked for finite values and agreement"
                if obstacle
                else "reference on the GPU, in float32, for the first step"
            )
        if obstacle is None:
            self._checker = ReferenceChecker(
                rank,
                self._initial,
                precision=self.precision,
                loss=loss,
                optimizer=self._make_optimizer,
                twin=twin,
                grouped=self.parameter_groups,
                schedule=schedule,
                tolerances=tolerances,
                device=None if self.preset.has_reference else rank.device,
            )
            self._checker.worst = self._agreement.worst
            self.split_data(data)

    def split_data(self, group: dist.ProcessGroup | None) -> None:
        """Change the data-parallel group, when the layout changes. None means all ranks."""
        replicas = dist.get_process_group_ranks(group or dist.group.WORLD)
        self._shard, self._shards = replicas.index(self.rank.index), len(replicas)
        self._checker.replicas = self._agreement.replicas = replicas

    def model(self) -> Any:
        """The model in float32 on this rank's device, the same on every rank.

        A later call gives other weights, for a checkpoint to replace.
        """
        model, self._initial = self._initial, None
        if model is None:
            model = self._new_model(self.rank.seed + 1)
        self._modules.append(weakref.WeakValueDictionary(model.named_modules()))
        return model.to(self.rank.device)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """The optimizer that the reference uses. Call it once the parameters are sharded."""
        return self._make_optimizer(self.parameter_groups(model))

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The parameters that train, as an optimizer takes them."""
        return parameter_groups(model, self._groups)

    def scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        """The learning rate's scheduler, if there is a `schedule`."""
        return self.schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)

    def trainer(self, model: nn.Module, **options: Any) -> Trainer:
        """A plain `Trainer` with the job's optimizer and schedule."""
        optimizer = self.optimizer(model)
        return Trainer(model, optimizer, scheduler=self.scheduler(optimizer), **options)

    def run(self, trainer: Trainer | nn.Module, steps: int = 3) -> None:
        """Check some steps, then time some more."""
        if isinstance(trainer, nn.Module):
            trainer = self.trainer(trainer)
        self.check(trainer, steps)
        self._measure(trainer)

    def check(self, trainer: Trainer, steps: int = 3) -> None:
        """Train on from the last step, checking the loss, gradients and parameters of each."""
        if steps < 1:
            raise ValueError(f"a check needs at least 1 step, not {steps}")
        if self._steps == 0 and isinstance(self._checker, ReferenceChecker):
            for _ in range(trainer.idle_steps):
                self._checker.optimizer.step_idly()
        with switched_off(self._random_modules()):
            for _ in range(steps):
                self._check_step(trainer)
                if not self.preset.has_reference:
                    self._checker = self._agreement

    def check_overflow(self, trainer: Trainer, module: nn.Module) -> None:
        """Check that all ranks skip a step in which one number on one rank overflows.

        It is in the gradient of `module`'s first output, on the last rank.
        """
        if self._shard == self._shards - 1:
            overflow_once(module)
        trainer.forward_backward(self._next_batches(), self.loss, self.rank.phase)
        self._check_skipped(trainer)

    def check_restored(self, trainer: Trainer) -> None:
        """Check that the parameters are, bit for bit, those of the last checked step."""
        self.rank.phase("check")
        self._reference().unchanged(f"restored after step {self._steps}", trainer.parameters())

    def check_exported(self, state: Mapping[str, torch.Tensor] | None) -> None:
        """Check a whole model's state dictionary in the same way. Only rank 0 needs to have one."""
        self.rank.phase("check")
        self._reference().exported(f"exported after step {self._steps}", state)

    def record_errors(self) -> None:
        """Record the last loss, and the worst errors so far. `run` does."""
        self.rank.record("loss", self._last_loss)
        for name, error in self._checker.worst.items():
            self.rank.record(name, error)
        if isinstance(self._checker, ReferenceChecker):
            if self._checker.enough < 1:
                self.rank.record("tolerance_used", self._checker.tolerance_used)
            if count := len(self._checker.mere_noise):
                self.rank.label(f"{count} of the gradients were no larger than their rounding")

    def sample_batch(self) -> Batch:
        """A microbatch on this rank's device, for a pass that is no part of the training."""
        return move_batch(self._batches_of([self._shard])[0], self.rank.device, self.dtype)

    def loss(self, output: Any, targets: Any) -> torch.Tensor:
        # Float32 would pass every looser check, so mixed precision could be off unnoticed.
        if self._is_built_in and output.dtype != self.dtype:
            message = f"step {self._steps}: the logits are {output.dtype}, not {self.dtype}"
            raise WrongResult(message, culprits=[])
        return self._loss(output, targets)

    def _check_step(self, trainer: Trainer) -> None:
        rank = self.rank
        for chances in reversed(range(MOST_OVERFLOWS)):
            losses = trainer.forward_backward(self._next_batches(), self.loss, rank.phase)
            rank.phase("check")
            if not (chances and trainer.skips_overflows and has_overflowed(rank, trainer, losses)):
                break
            rank.label("skipped steps while the loss scale came down")
            self._check_skipped(trainer)
        when = f"step {self._steps}"
        self._checker.after_backward(when, losses, trainer.gradients(), self._whole_step)
        with rank.phase("optimizer"):
            trainer.step()
        self._checker.after_update(
            when, trainer.parameters(), trainer.max_norm, trainer.gradient_norm
        )
        self._last_loss = losses.mean().item()

    def _check_skipped(self, trainer: Trainer) -> None:
        self.rank.phase("optimizer")
        trainer.step()
        self.rank.phase("check")
        if isinstance(self._checker, ReferenceChecker):
            when = f"step {self._steps}, which overflowed and must change nothing"
            self._checker.unchanged(when, trainer.parameters())

    def _reference(self) -> ReferenceChecker:
        if not isinstance(self._checker, ReferenceChecker):
            raise ValueError(f"the {self.preset.name} model keeps no copy to compare; use small")
        return self._checker

    def _random_modules(self) -> list[nn.Module]:
        if self._random is None and isinstance(self._checker, ReferenceChecker):
            self.rank.phase("check")
            self._random = self._checker.stop_dropout(self._batches_of([0])[0][0])
            if self._random:
                self.rank.label("dropout off in the checked steps")
        names = self._random or ()
        return [made[name] for made in self._modules for name in names if name in made]

    def _new_model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        with torch.device("cpu") if self.preset.has_reference else self.rank.device:
            model = self.build(self.preset)
        for parameter in model.parameters():
            # Some libraries make their float32 master weights from the rounded ones.
            parameter.data.copy_(parameter.data.to(self.dtype))
            if not self.preset.has_reference:
                # Different GPU models draw different numbers from one seed.
                dist.broadcast(parameter.data, 0)
        return model

    def _next_batches(self) -> list[Batch]:
        self._steps += 1
        batches = self._batches_of([self._shard])
        return [move_batch(batch, self.rank.device, self.dtype) for batch in batches]

    def _batches_of(self, shards: Iterable[int]) -> list[Batch]:
        batches = []
        for shard in shards:
            seed = zlib.crc32(f"{self.rank.seed} {self._steps} {shard}".encode())
            generator = torch.Generator().manual_seed(seed)
            batches += [self._microbatch(generator, index) for index in range(self.microbatches)]
        return batches

    def _microbatch(self, generator: torch.Generator, index: int) -> Batch:
        batch = self._batch(self.preset, generator)
        inputs, targets = (batch, None) if isinstance(batch, Mapping) else batch
        try:
            call_model(self._signature.bind, inputs)
        except TypeError:  # The model takes the dictionary or the tuple whole.
            if isinstance(inputs, (Mapping, tuple)) and len(self._signature.parameters) == 1:
                inputs = (inputs,)
        return inputs, targets

    def _whole_step(self) -> tuple[list[Batch], slice]:
        first = self._shard * self.microbatches
        return self._batches_of(range(self._shards)), slice(first, first + self.microbatches)

    def _measure(self, trainer: Trainer) -> None:
        rank = self.rank
        self.record_errors()
        rank.phase("timing")
        # The checked steps have warmed up all but the allocator, which the checks disturb.
        warmup, count = (2, 20) if rank.profile == "bench" else (0, 3)
        for _ in range(warmup):
            trainer.forward_backward(self._next_batches(), self.loss, rank.phase)
            trainer.step()
        steps = [self._next_batches() for _ in range(count)]
        seconds, losses = time_steps(rank, trainer, self.loss, steps)
        if self._batch is random_text:
            tokens = self._shards * self.microbatches * self.preset.batch * self.preset.sequence
            rank.record("tokens_per_second", tokens / seconds, "tokens/s")
            flops = tokens * self._flops_per_token / rank.world_size
            rank.record("tflops", flops / seconds / 1e12, "TFLOP/s")

        # Steps that run back to back can race in ways that checked ones don't.
        rank.phase("check")
        self._checker.agree(f"step {self._steps}", losses, "parameter", trainer.parameters())
