"""`Trainer`: how to step a parallel model, and how to read its tensors whole."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import nn

#: Inputs and targets. Inputs are a tensor, or the model's arguments in a tuple or a dictionary.
Batch = tuple[Any, Any]
Loss = Callable[[Any, Any], torch.Tensor]
Section = Callable[[str], AbstractContextManager[object]]
NamedTensors = Iterator[tuple[str, torch.Tensor | None]]

_WRAPPERS = {"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


class Trainer:
    """Plain PyTorch training, which suits DDP, FSDP2 and DTensor. Override what differs.

    `scaler` is a GradScaler. With `defer`, only a step's last microbatch reduces gradients.
    """

    #: The norm that `step` clips gradients to. The reference then does the same.
    max_norm: float | None = None
    #: The norm that the last step found before it clipped, if it reports one.
    gradient_norm: float | None = None
    #: Whether `step` leaves out the update when the gradients overflow, as a loss scaler does.
    skips_overflows = False
    #: Steps with zero gradients that the library took as it started. The reference takes them too.
    idle_steps = 0
    _scheduler: Any = None
    _scaler: Any = None
    _defer = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_norm: float | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        defer: bool = False,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._scheduler, self._scaler, self._defer = scheduler, scaler, defer
        if scaler is not None:
            self.skips_overflows = True
        if max_norm is not None:
            self.max_norm = max_norm

    def forward(self, inputs: Any) -> Any:
        return call_model(self.model, inputs)

    def backward(self, loss: torch.Tensor, index: int, count: int) -> None:
        """Add the gradient of microbatch `index` of `count` to the mean."""
        (loss / count if self._scaler is None else self._scaler.scale(loss / count)).backward()

    def forward_backward(
        self, batches: Sequence[Batch], loss: Loss, section: Section
    ) -> torch.Tensor:
        """Leave a step's gradients ready, and return the loss of each microbatch."""
        losses = []
        for index, (inputs, targets) in enumerate(batches):
            is_deferred = self._defer and index + 1 < len(batches)
            with _no_sync(self.model) if is_deferred else contextlib.nullcontext():
                with section("forward"):
                    value = loss(self.forward(inputs), targets)
                with section("backward"):
                    self.backward(value, index, len(batches))
            losses.append(value.detach())
        return torch.stack(losses)

    def step(self) -> None:
        scaler, is_skipped = self._scaler, False
        if scaler is not None:
            scaler.unscale_(self.optimizer)
        if self.max_norm:
            self.gradient_norm = self.clip_gradients(self.max_norm)
        if scaler is None:
            self.optimizer.step()
        else:
            scale = scaler.get_scale()
            scaler.step(self.optimizer)
            scaler.update()
            is_skipped = scaler.get_scale() < scale
        self.optimizer.zero_grad()
        if self._scheduler is not None and not is_skipped:
            self._scheduler.step()

    def follow(self, earlier: Trainer) -> None:
        """After a restart, carry on with another trainer's schedule and loss scale."""
        for mine, theirs in (self._scheduler, earlier._scheduler), (self._scaler, earlier._scaler):
            if mine is not None:
                mine.load_state_dict(theirs.state_dict())

    def clip_gradients(self, max_norm: float) -> float:
        """Return the norm that they had."""
        groups = by_mesh(p for p in self.model.parameters() if p.grad is not None)
        if len(groups) == 1:
            return _number(nn.utils.clip_grad_norm_(groups[0], max_norm))
        norm = math.hypot(*(_number(nn.utils.clip_grad_norm_(g, math.inf)) for g in groups))
        for parameter in chain(*groups):
            parameter.grad.mul_(clipping_factor(norm, max_norm))
        return norm

    def gradients(self) -> NamedTensors:
        """Every gradient whole, by its name in the plain model. One at a time, to spare memory."""
        for name, parameter in named_parameters(self.model):
            gradient = whole(parameter.grad)
            if gradient is not None and self._scaler is not None:
                gradient = gradient.float() / self._scaler.get_scale()
            yield name, gradient

    def parameters(self) -> NamedTensors:
        """Every parameter whole, in the most precise copy that is kept."""
        for name, parameter in named_parameters(self.model):
            yield name, whole(parameter)


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def call_model(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def clipping_factor(norm: float, max_norm: float) -> float:
    return min(1.0, max_norm / (norm + 1e-6))


def by_mesh(parameters: Iterable[nn.Parameter]) -> list[list[Any]]:
    """Multi-tensor kernels take neither DTensors with plain tensors, nor two meshes."""
    groups = defaultdict(list)
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(groups.values())


def _number(tensor: Any) -> float:
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).item()


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Parameters by the names that they had before the model was wrapped."""
    for name, parameter in model.named_parameters():
        yield plain_name(name), parameter


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def whole(tensor: Any) -> torch.Tensor | None:
    """A DTensor gathered, and any other tensor as it is."""
    if tensor is None:
        return None
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # It may be offloaded.
    if hasattr(tensor, "wait"):
        tensor = tensor.wait()
    # torchao wraps the weights that it will gather in FP8.
    return getattr(tensor, "_tensor", tensor)


def move_batch(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Every tensor in it, however deep. Those of floating point also take the type."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, dtype if batch.is_floating_point() else None)
    if isinstance(batch, Mapping):
        return {key: move_batch(part, device, dtype) for key, part in batch.items()}
    if isinstance(batch, (tuple, list)):
        parts = [move_batch(part, device, dtype) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)
    return batch
