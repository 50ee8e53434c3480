"""Finds the modules that draw random numbers, which no reference can draw again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from harness.training.trainer import call_model


class _DrawWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.inside: list[str] = [""]
        self.drawing: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.drawing.add(self.inside[-1])
        return func(*args, **(kwargs or {}))


def random_modules(model: nn.Module, inputs: Any) -> list[str]:
    """The modules to take out of training mode, so that two passes over `model` agree.

    Many models drop out in a function, so a module's type doesn't tell. This changes `model`.
    """
    watcher = _DrawWatcher()
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: watcher.inside.append(name))
        module.register_forward_hook(lambda *_: watcher.inside.__delitem__(-1))
    with torch.no_grad(), watcher:
        call_model(model, inputs)
    if not watcher.drawing or _repeats(model, inputs):
        return []
    with switched_off(model.get_submodule(name) for name in watcher.drawing):
        if not _repeats(model, inputs):
            names = ", ".join(name or "the model itself" for name in sorted(watcher.drawing))
            raise ValueError(
                f"the model draws random numbers even outside training mode (in {names}), so no "
                "reference can repeat it; draw them in batch= instead, and pass them as inputs"
            )
    return sorted(watcher.drawing)


def _repeats(model: nn.Module, inputs: Any) -> bool:
    """Whether other random numbers give the same output. Buffers start each pass the same."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    outputs = []
    for seed in range(3):
        torch.manual_seed(seed)
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)
            leaves = torch.utils._pytree.tree_leaves(call_model(model, inputs))
        outputs.append([leaf.nan_to_num() for leaf in leaves if isinstance(leaf, torch.Tensor)])
    return all(all(map(torch.equal, outputs[0], other)) for other in outputs[1:])


@contextlib.contextmanager
def switched_off(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Only the modules themselves leave training mode: a BatchNorm inside one stays in it."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
