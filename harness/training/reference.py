"""The same training in one process, with no collectives."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from harness.training.trainer import Batch, Loss, call_model, move_batch, named_parameters

Tensors = dict[str, torch.Tensor]
MakeOptimizer = Callable[[Iterable], torch.optim.Optimizer]
#: Gives the factor on the learning rate, after this many steps.
Schedule = Callable[[int], float]

CPU = torch.device("cpu")


class Evaluation(NamedTuple):
    """A step's loss for each microbatch, and the mean gradient of each parameter that was used."""

    losses: torch.Tensor
    gradients: Tensors


class ReferenceModel:
    """Evaluates a step one microbatch at a time. `dtype` is that of its inputs.

    With a `device`, the model is there only while it works, and all else stays on the host.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, dtype: torch.dtype, device: torch.device | None = None
    ) -> None:
        self.model, self._loss, self.dtype = model, loss, dtype
        self._home = next(model.parameters()).device
        self.device = device or self._home

    def evaluate(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        batches: Sequence[Batch],
        during_forward: AbstractContextManager[object] = contextlib.nullcontext(),  # noqa: B008
    ) -> Evaluation:
        if self.device != self._home:
            self.model.to(self.device)
        parameters = dict(named_parameters(self.model))
        with torch.no_grad():
            for name, weight in weights:
                parameters[name].copy_(weight)
        summed_in = torch.promote_types(self.dtype, torch.float32)
        totals: Tensors = {}
        losses = []
        for batch in batches:
            inputs, targets = move_batch(batch, self.device, self.dtype)
            self.model.zero_grad()
            # DeepSpeed's zero.Init replaces F.linear for good, and it must not judge itself.
            with during_forward, mock.patch.object(F, "linear", torch._C._nn.linear):
                output = call_model(self.model, inputs)
            loss = self._loss(output, targets)
            loss.backward()
            losses.append(loss.detach().cpu())
            for name, parameter in parameters.items():
                if parameter.grad is not None:
                    gradient = parameter.grad.to_dense().to(CPU, summed_in)
                    totals[name] = totals[name].add_(gradient) if name in totals else gradient
        self.model.zero_grad()
        if self.device != self._home:
            self.model.to(self._home)
        return Evaluation(torch.stack(losses), {n: t.div_(len(batches)) for n, t in totals.items()})


class ReferenceOptimizer:
    """Steps its own weights with the gradients that the ranks computed, once those are checked.

    With gradients of its own, rounding would grow from step to step, and a bf16 run's update
    could be checked only to about half its size.
    """

    def __init__(
        self,
        model: nn.Module,
        make: Callable[[nn.Module], torch.optim.Optimizer],
        schedule: Schedule | None,
        dtype: torch.dtype,
    ) -> None:
        model = copy_on_cpu(model, dtype)
        self.weights = dict(named_parameters(model))
        self._optimizer = make(model)
        self._scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(self._optimizer, schedule)

    def step(self, gradients: Mapping[str, torch.Tensor], factor: float = 1.0) -> None:
        self._apply(
            {name: g.to(self.weights[name].dtype) * factor for name, g in gradients.items()}
        )
        if self._scheduler:
            self._scheduler.step()

    def step_idly(self) -> None:
        self._apply({n: torch.zeros_like(w) for n, w in self.weights.items() if w.requires_grad})

    def _apply(self, gradients: Tensors) -> None:
        for name, gradient in gradients.items():
            self.weights[name].grad = gradient
        self._optimizer.step()
        self._optimizer.zero_grad()


def copy_on_cpu(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """On the CPU, so that a bad GPU library can't agree with itself."""
    return copy.deepcopy(model).to(CPU, dtype)
