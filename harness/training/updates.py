"""`Updates`: checks a library that steps the optimizer itself, by how the weights move."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from harness.rank.outcome import WrongResult

Value = TypeVar("Value")

#: The error that an update may have, as a share of its largest element.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1.5e-1}
#: A gradient that is truly zero comes out as noise, this much smaller than the others' errors.
_NOISE = 1e-2


def from_every_rank(value: Value) -> list[Value]:
    """Small Python values, in rank order. Tensors in them must be on the CPU."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}


class Updates:
    """The same SGD in one process, on the CPU. SGD, since Adam would hide a gradient's scale.

    Work out a step's loss over all ranks' data with `model`, and give it to `check`.
    """

    def __init__(
        self, model: nn.Module, precision: str = "fp32", *, lr: float, momentum: float = 0.0
    ) -> None:
        self.model: Any = copy.deepcopy(model).to("cpu", torch.float32)
        self._weights = dict(self.model.named_parameters())
        self._optimizer = torch.optim.SGD(self._weights.values(), lr=lr, momentum=momentum)
        self._tolerance = TOLERANCES[precision]
        self._steps = 0
        #: The norm of the last step's gradient, before it was clipped.
        self.norm = 0.0

    def check(
        self,
        loss: torch.Tensor,
        weights: Mapping[str, torch.Tensor],
        *,
        lr: float | None = None,
        clip: float = 0.0,
    ) -> None:
        """`weights` are those that this rank holds after the step. Every rank gets the verdict."""
        self._steps += 1
        held = from_every_rank({name: weight.detach().cpu() for name, weight in weights.items()})
        before = weights_of(self.model)
        self._optimizer.zero_grad()
        loss.backward()
        self.norm = float(nn.utils.clip_grad_norm_(self._weights.values(), clip or torch.inf))
        if lr is not None:
            self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        expected = {name: p.detach() - before[name] for name, p in self._weights.items()}
        noise = _NOISE * max(float(update.abs().max()) for update in expected.values())

        wrong = []
        for name, parameter in self._weights.items():
            copies = {index: own[name] for index, own in enumerate(held) if name in own}
            # What the reference leaves alone, such as a frozen weight, must not move at all.
            slack = 0.0 if parameter.grad is None else noise
            if problem := self._judge(copies, before[name], expected[name], slack):
                wrong.append(f"{name} {problem}")
            # The next step starts from the ranks' own weights, so that no error is carried on.
            if (found := next(iter(copies.values()), before[name])).shape == parameter.shape:
                parameter.data.copy_(found)
        if wrong:
            count = f"{len(wrong)} of {len(self._weights)} parameters are wrong"
            raise WrongResult(f"step {self._steps}: the update of {wrong[0]} ({count})", [])

    def _judge(
        self,
        copies: Mapping[int, torch.Tensor],
        before: torch.Tensor,
        expected: torch.Tensor,
        noise: float,
    ) -> str | None:
        if not copies:
            return "is on no rank"
        (first, weight), *others = copies.items()
        if weight.shape != before.shape:
            return f"on rank {first} has the wrong shape"
        actual, size = weight.float() - before, float(expected.abs().max())
        rounding = 2 * torch.finfo(weight.dtype).eps * float(before.abs().max()) if noise else 0.0
        error = float((actual - expected).abs().max())
        if not error <= self._tolerance * max(size, noise) + rounding:
            if not size:
                return f"on rank {first} is {error:.3g}, where there should be none"
            return (
                f"on rank {first} has error {error / size:.3g}, over the tolerance of "
                f"{self._tolerance:.3g}; it is {actual.norm() / expected.norm():.3g} times "
                "the right size"
            )
        for index, other in others:
            if not torch.equal(other, weight):
                return (
                    f"on rank {index} differs from rank {first}'s; replicas must hold the same bits"
                )
        return None


def expect_close(what: str, actual: float, expected: float, tolerance: float) -> None:
    """For a number that a library reports, such as a loss."""
    if not abs(actual - expected) <= tolerance * abs(expected):
        raise WrongResult(f"{what} is {actual:.6g}, not {expected:.6g}", culprits=[])


def expect_equal(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise WrongResult(f"{what} is {actual!s:.150}, not {expected!s:.150}", culprits=[])
