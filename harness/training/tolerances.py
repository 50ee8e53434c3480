"""Measures how far rounding moves each result, by perturbing the reference and watching it move."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from harness.training.precision import Precision
from harness.training.reference import Evaluation, Tensors

#: A result may be this many times as far off as the furthest of the perturbed evaluations.
MARGIN = 3.0
DRAWS = 16

LOSS, FACTOR, NORM = "loss", "common factor of the gradients", "gradient norm"


class Rounding(TorchFunctionMode):
    """Moves each element of every operator's result, and of its gradient, by a random share."""

    def __init__(self, precision: Precision, seed: int) -> None:
        super().__init__()
        self._precision = precision
        # One pool serves every result, since drawing would cost more than the model does.
        generator = torch.Generator().manual_seed(seed)
        self._noise = torch.empty(2**16 + 1).uniform_(-1, 1, generator=generator)
        self._offset = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple) else (result,):
            if _is_computed(value, (*args, *(kwargs or {}).values())):
                # In place and unseen by autograd, so that views and recomputation still work.
                value.data.copy_(self._moved(value.data))
                value.register_hook(self._moved_gradient)
        return result

    def _moved(self, value: torch.Tensor) -> torch.Tensor:
        size, pool = value.numel(), len(self._noise)
        self._noise = self._noise.to(value.device)
        start, self._offset = self._offset, (self._offset + size + 7919) % pool
        noise = self._noise if start + size <= pool else self._noise.repeat(size // pool + 2)
        share = max(self._precision.rounding, torch.finfo(value.dtype).eps / 2)
        noise = noise[start : start + size].view(value.shape)
        moved = torch.addcmul(value, value, noise, value=share).to(value.dtype)
        # An attention mask is at the end of its type's range, or infinite, and would turn to NaN.
        return torch.where(value.abs() < torch.finfo(value.dtype).max / 4, moved, value)

    def _moved_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return gradient
        if self._precision.dtype == torch.float16:  # Small gradients underflow.
            gradient = gradient.half().to(gradient.dtype)
        return self._moved(gradient)


def _is_computed(value: object, arguments: Iterable[object]) -> bool:
    """A scalar is a model's own loss, which is kept in float32. A view rounds nothing."""
    if not isinstance(value, torch.Tensor) or value.grad_fn is None or value.ndim == 0:
        return False
    if not value.is_floating_point() or value.layout != torch.strided:
        return False
    return not any(_root(a) is _root(value) for a in arguments if isinstance(a, torch.Tensor))


def _root(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


class Distances(NamedTuple):
    """How far one evaluation is from another: the largest difference of any element."""

    loss: float
    gradients: dict[str, float]
    #: How far the factor that the gradients have in common is from 1.
    factor: float


class Calibration:
    """The tolerances of one step, which widen with each perturbed evaluation that is drawn.

    `perturbed(index)` gives one, to be measured against `exact`.
    """

    def __init__(
        self,
        precision: Precision,
        exact: Evaluation,
        perturbed: Callable[[int], Evaluation],
        draws: int = DRAWS,
    ) -> None:
        self._precision, self._exact, self._perturbed = precision, exact, perturbed
        self._left = draws if precision.rounding else 0
        self._furthest = Distances(0.0, dict.fromkeys(exact.gradients, 0.0), 0.0)
        self.sizes = {name: largest(gradient) for name, gradient in exact.gradients.items()}

    def draw(self) -> bool:
        """False once all are drawn."""
        if not self._left:
            return False
        self._left -= 1
        moved, exact, furthest = self._perturbed(self._left), self._exact, self._furthest
        gradients = {
            name: _further(so_far, largest(moved.gradients.get(name, 0) - exact.gradients[name]))
            for name, so_far in furthest.gradients.items()
        }
        self._furthest = Distances(
            _further(furthest.loss, largest(moved.losses - exact.losses)),
            gradients,
            _further(furthest.factor, abs(fit(moved.gradients, exact.gradients).factor - 1)),
        )
        return True

    def loss(self, size: float) -> float:
        return max(self._precision.loss_tolerance, MARGIN * self._furthest.loss / (size or 1))

    def gradient(self, name: str) -> float:
        precision, size = self._precision, self.sizes[name]
        if not precision.rounding:
            return precision.gradient_tolerance
        # Adding up the microbatches rounds too, and fp16 holds nothing under 2**-24.
        sums = (3 + math.sqrt(len(self._exact.losses))) * precision.rounding * size
        smallest = 2**-23 if precision.dtype == torch.float16 else 0.0
        return max(sums, smallest, MARGIN * self._furthest.gradients[name]) / (size or 1)

    def factor(self) -> float:
        precision = self._precision
        if not precision.rounding:
            return precision.gradient_tolerance
        return max(precision.rounding / 2, 1e-5, MARGIN * self._furthest.factor)


def _further(so_far: float, distance: float) -> float:
    """An evaluation that overflowed says nothing."""
    return max(so_far, distance) if math.isfinite(distance) else so_far


def largest(tensor: torch.Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


class Fit(NamedTuple):
    """actual = factor x expected + a rest, whose norm is given as a share of expected's."""

    factor: float
    rest: float


def fit(actual: Tensors, expected: Tensors) -> Fit:
    """Least squares over all the gradients. Rounding errors cancel in it; a wrong scale can't."""
    across = own = other = 0.0
    for name, tensor in expected.items():
        if name in actual and actual[name].shape == tensor.shape:
            a, e = actual[name].to_dense().double().flatten(), tensor.double().flatten()
            across, own, other = across + float(a @ e), own + float(e @ e), other + float(a @ a)
    if not own:
        return Fit(1.0, 0.0)
    factor = across / own
    return Fit(factor, math.sqrt(max(other / own - factor * factor, 0.0)))


class Overrides:
    """A user's own tolerances, by patterns over what failures name. The first match holds."""

    def __init__(self, given: Mapping[str, float] | None, parameters: Iterable[str]) -> None:
        self._given = dict(given or {})
        subjects = [LOSS, FACTOR, NORM]
        subjects += [f"{kind} {n}" for n in parameters for kind in ("gradient of", "parameter")]
        for pattern, tolerance in self._given.items():
            if not isinstance(tolerance, (int, float)) or not tolerance >= 0:
                raise ValueError(f"the tolerance of {pattern!r} is {tolerance!r}; give 0 or more")
            if not any(fnmatchcase(subject, pattern) for subject in subjects):
                raise ValueError(
                    f"the tolerance of {pattern!r} matches nothing that is checked; name one such "
                    f"as {', '.join(map(repr, subjects[:5]))}, where * stands for anything"
                )

    def get(self, subject: str, default: Any = None) -> Any:
        matches = (value for key, value in self._given.items() if fnmatchcase(subject, key))
        return next(matches, default)
