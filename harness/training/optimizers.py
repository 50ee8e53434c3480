"""The optimizers that a run and its reference share, and their groups of parameters."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from harness.training.presets import Preset
from harness.training.reference import MakeOptimizer
from harness.training.trainer import by_mesh, named_parameters

#: Gives a parameter's own optimizer options, by its name.
Groups = Callable[[str], Mapping[str, Any]]

# An epsilon near the size of the gradients keeps Adam somewhat sensitive to their scale.
_ADAMW = functools.partial(torch.optim.AdamW, eps=1e-3, weight_decay=0.1)
#: By name, each given the preset's learning rate.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": _ADAMW,
    # A GPU takes one of these two, and a CPU neither unless it is asked.
    "foreach": functools.partial(_ADAMW, foreach=True),
    "fused": functools.partial(_ADAMW, fused=True),
    # Steps this long make stale weights show in the next step's gradients.
    "sgd": lambda parameters, lr: torch.optim.SGD(parameters, lr=30 * lr, momentum=0.9),
}


def optimizer_maker(optimizer: MakeOptimizer | str, preset: Preset) -> MakeOptimizer:
    if not isinstance(optimizer, str):
        return optimizer
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"unknown optimizer {optimizer!r}; choose from {', '.join(OPTIMIZERS)}")
    return functools.partial(OPTIMIZERS[optimizer], lr=preset.learning_rate)


def parameter_groups(model: nn.Module, groups: Groups | None) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for name, parameter in named_parameters(model):
        if parameter.requires_grad:
            alike[tuple(groups(name).items()) if groups else ()].append(parameter)
    return [
        {"params": group, **dict(options)}
        for options, parameters in alike.items()
        for group in by_mesh(parameters)
    ]
