"""Precisions, and how far a correct run in each may be from the float64 reference.

docs/checks.md derives the figures, and benchmarks/seeds.py measures the errors behind them.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    #: The type of weights and activations in the forward pass.
    dtype: torch.dtype
    #: The least that a loss is allowed.
    loss_tolerance: float
    #: Suits the built-in model, in a check that calibrates nothing.
    gradient_tolerance: float
    #: How far calibration moves each value, as a share of it. With 0, the tolerances are fixed.
    rounding: float = 0.0


PRECISIONS = {
    # 32 times its own rounding: float32 also adds up in float32, in an order that the device picks.
    "fp32": Precision(torch.float32, 1e-5, 5e-5, rounding=2**-19),
    "bf16": Precision(torch.bfloat16, 5e-3, 1e-1, rounding=2**-8),
    "fp16": Precision(torch.float16, 1e-3, 2e-2, rounding=2**-11),
    # Half of its own rounding: only the matrix products are in FP8.
    "fp8": Precision(torch.bfloat16, 3e-2, 7e-1, rounding=2**-5),
}

#: FP8 is too coarse for float64 to say much, so it also meets a twin that rounds as it does.
TWIN = Precision(torch.bfloat16, 2e-3, 1e-1, rounding=2**-8)


def parameter_tolerance(stored: torch.dtype) -> float:
    """Both optimizers see the same gradients, so only the type that holds the weights matters."""
    return max(1e-5, 2 * torch.finfo(stored).eps)


def precision_named(name: str) -> Precision:
    if name not in PRECISIONS:
        raise ValueError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return PRECISIONS[name]
