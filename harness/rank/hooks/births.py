"""Finds the tensor in which a NaN was born.

Looking at each tensor as it is made would cost a kernel a module. So they are held for a while,
and looked at together; on the CPU, where the loss can be read at once, only if that is not finite.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from harness.model.learning import NonFinite, Role
from harness.rank.hooks import tensors
from harness.rank.hooks.guard import Guard

_MOST_BYTES = 64 << 20
_MOST_SEEN = 20_000
# Estimates of the cost: seconds a tensor, by role, and bytes a second.
_EACH = {Role.OUTPUT: 4e-6, Role.BACKWARD: 6e-6, Role.GRADIENT: 35e-6}
_SPEED = {"cpu": 8e9, "cuda": 1.5e12}
_SHARE_OF_STEP, _LEAST_BUDGET = 0.008, 8e-4
_EVERY_DEPTH = 1000


class Seen(NamedTuple):
    role: Role
    module: str | None
    backwards: int
    position: int


class Births:
    def __init__(self, guard: Guard) -> None:
        self._hook = guard.hook
        self._held: list[tuple[Seen, Tensor, int]] = []  # with the tensor's version
        self._bytes = 0
        self._seen: list[Seen] = []
        self._values: list[Tensor] = []
        self._last: Tensor | None = None
        self._backwards = self._position = 0
        self._tally: Counter[tuple[Role, int]] | None = Counter()  # seconds, by depth
        #: Of the modules to look at, for each role. Depth 0 is the model itself.
        self.deepest = dict.fromkeys(_EACH, _EVERY_DEPTH)

    def batch(self, inputs: Sequence[Tensor]) -> None:
        for tensor in inputs:
            if tensor.is_floating_point():
                self._hold(Role.INPUT, None, tensor)

    def output(self, name: str, depth: int, tensor: Tensor) -> None:
        if tensor is self._last:  # A container hands it on, or an activation works in place.
            if self._held:
                self._held[-1] = (*self._held[-1][:2], tensor._version)
        elif (part := tensor if type(tensor) is Tensor else tensors.plain(tensor)) is not None:
            self._last = tensor
            self._hold(Role.OUTPUT, name, part)
            if depth <= self.deepest[Role.BACKWARD] and (node := tensor.grad_fn) is not None:
                node.register_prehook(self._hook(partial(self.passed_back, name, tensor.output_nr)))
            if self._tally is not None and not (part.is_sparse or part.is_nested):
                self._count(Role.OUTPUT, depth, part)
                self._count(Role.BACKWARD, depth, part)

    def passed_back(self, name: str, index: int, gradients: Sequence[Any]) -> None:
        gradient = gradients[index]
        if (part := gradient if type(gradient) is Tensor else tensors.plain(gradient)) is not None:
            self._hold(Role.BACKWARD, name, part)

    def gradient(self, name: str, part: Tensor) -> None:
        """It can't be held, or autograd would have to copy it."""
        if self._tally is not None:
            self._count(Role.GRADIENT, 0, part)
        if len(self._seen) < _MOST_SEEN:
            self._seen.append(self._next(Role.GRADIENT, name))
            self._values.append(part.max())

    def backward_begins(self, loss: Tensor | None) -> None:
        self._last = None
        if loss is not None and loss.is_cpu and math.isfinite(loss.item()):
            self._held = [item for item in self._held if item[0].role == Role.BACKWARD]
            self._bytes = sum(tensor.nbytes for _, tensor, _ in self._held)
        else:
            self._look()

    def backward_ends(self) -> None:
        self._backwards += 1

    def take(self, sound: bool) -> tuple[list[Seen], list[Tensor]]:
        """End a step, which may already be known to be `sound`."""
        if not sound:
            self._look()
        taken = ([], []) if sound else (self._seen, self._values)
        self._held, self._seen, self._values, self._last = [], [], [], None
        self._bytes = self._backwards = self._position = 0
        return taken

    def budget(self, steps: int, step_seconds: float) -> None:
        """From what these first steps showed, give up the detail that would slow the job."""
        tally, self._tally = self._tally or Counter(), None
        left = max(_SHARE_OF_STEP * step_seconds, _LEAST_BUDGET) * steps
        for role in _EACH:
            for depth in sorted(depth for kind, depth in tally if kind == role):
                if tally[role, depth] > left and (role, depth) != (Role.OUTPUT, 0):
                    self.deepest[role] = depth - 1
                    break
                left -= tally[role, depth]

    def _count(self, role: Role, depth: int, tensor: Tensor) -> None:
        read = role == Role.GRADIENT or not tensor.is_cpu or len(self._seen) > self._position // 2
        seconds = tensor.nbytes / _SPEED.get(tensor.device.type, _SPEED["cpu"])
        self._tally[role, depth] += _EACH[role] + seconds * read  # type: ignore[index, assignment]

    def _next(self, role: Role, name: str | None) -> Seen:
        self._position += 1
        return Seen(role, name, self._backwards, self._position)

    def _hold(self, role: Role, name: str | None, tensor: Tensor) -> None:
        if tensor.is_sparse or tensor.is_nested or tensor.is_inference():
            return
        self._held.append((self._next(role, name), tensor.detach(), tensor._version))
        self._bytes += tensor.nbytes
        if self._bytes > _MOST_BYTES or len(self._held) > _MOST_SEEN:
            self._look()

    def _look(self) -> None:
        # One that has been written to since may show what came after it.
        intact = [
            (seen, tensor)
            for seen, tensor, version in self._held
            if tensor._version == version
            and tensor.element_size() > 1
            and tensors.plain(tensor) is not None
        ]
        self._held, self._bytes = [], 0
        if len(self._seen) < _MOST_SEEN and tensors.ordinary():
            self._seen += [seen for seen, _ in intact]
            self._values += tensors.largest([tensor for _, tensor in intact])


def birth(
    step: int, seen: Sequence[Seen], values: Sequence[float], roles: Sequence[Role]
) -> NonFinite | None:
    """The first tensor, among those with these roles, that was not finite."""
    ordered = sorted(zip(seen, values, strict=True), key=lambda pair: pair[0].position)
    clean: dict[int, str | None] = {}  # by backward pass, the last module that it reached intact
    for index, (item, value) in enumerate(ordered):
        if item.role in roles and not value < math.inf:
            module = item.module
            if item.role == Role.INPUT:
                later = (s.module for s, v in ordered[index:] if s.module and not v < math.inf)
                module = next(later, None)
            elif item.role == Role.BACKWARD:
                module = clean.get(item.backwards)
            word = "NaN" if math.isnan(value) else "inf"
            return NonFinite(step, item.role, module, word, item.backwards, item.position)
        if item.role == Role.BACKWARD:
            clean[item.backwards] = item.module
    return None
