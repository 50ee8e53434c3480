"""For --diverge: a few numbers that stand for each module's output, gradient and parameters.

A checksum tells whether any bit differs. The norm and two projections tell by how much: the
projections of two tensors differ by about the norm of their difference.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from harness.model.learning import Fingerprints, Role
from harness.rank.hooks import tensors
from harness.rank.hooks.thinning import Thinned

_SAMPLE = 4096
_MOST_ROWS = 60_000
_FEWEST_STEPS = 8
_NUMBERS = 4  # of one tensor
_TF32 = 2**-10


class Fingerprinter:
    def __init__(self, readback: tensors.Readback) -> None:
        self._readback = readback
        self._indexes: dict[tuple[Role, str], int] = {}
        self._rows: Thinned | None = None  # sized once a step has shown how many rows it has
        self._taken: list[tuple[int, int, int]] = []  # an index, the elements, those sampled
        self._values: list[Tensor] = []
        self._last: tuple[Any, int, int] = None, 0, 0
        self._epsilon = 0.0
        self.on = True  # in this step

    def take(self, role: Role, name: str, tensor: Any) -> None:
        if (part := tensors.plain(tensor)) is None or part.is_complex() or part.is_quantized:
            return
        if len(self._taken) >= _MOST_ROWS:
            return
        index = self._indexes.setdefault((role, name), len(self._indexes))
        version = -1 if part.is_inference() else part._version
        if role == Role.OUTPUT and self._last[0] is tensor and self._last[1] == version:
            self._taken.append((index, *self._taken[self._last[2]][1:]))
            self._values += self._values[_NUMBERS * self._last[2] :][:_NUMBERS]
            return
        if role == Role.OUTPUT:
            self._last = tensor, version, len(self._taken)
        flat = part.reshape(-1)
        wide = flat if part.dtype in (torch.float32, torch.float64) else flat.float()
        if part.is_floating_point():
            self._epsilon = max(self._epsilon, _epsilon(part.dtype, part.is_cuda))
        # An odd stride doesn't stay in one column.
        sample = wide[:: -(-len(wide) // _SAMPLE) | 1].float()
        with torch._C._DisableAutocast():
            projections = torch.mv(_directions(part.device, len(sample)), sample).unbind()
        self._taken.append((index, len(wide), len(sample)))
        self._values += tensors.checksum(flat), _norm(wide), *projections

    def end_step(self, step: int) -> None:
        if self._rows is None:
            rows = len({index for index, _, _ in self._taken})
            half = max(_FEWEST_STEPS, _MOST_ROWS // (2 * rows + 1))
            self._rows = Thinned(half, head=half)
        if self.on:
            self._readback.later(self._values, partial(self.record, step, self._taken))
        self._taken, self._values, self._last = [], [], (None, 0, 0)
        self.on = self._rows.keeps(step + 1)

    def record(self, step: int, taken: Sequence[tuple[int, int, int]], values: list[float]) -> None:
        """A module's parameters, and its calls within a step, add up to one row."""
        rows: dict[int, list[Any]] = {}
        for place, (index, size, sampled) in enumerate(taken):
            bits, norm, *projections = values[_NUMBERS * place : _NUMBERS * (place + 1)]
            row = rows.setdefault(index, [index, 0, 0, 0.0, 0.0, 0.0])
            row[1] += size
            row[2] = (row[2] + int(bits)) % 2**32
            row[3] = math.hypot(row[3], norm)
            for column, value in enumerate(projections, 4):
                row[column] += value * math.sqrt(size / sampled)
        short = [[*row[:3], *(float(f"{x:.8g}") for x in row[3:])] for row in rows.values()]
        self._rows.add(step, short)  # type: ignore[union-attr]

    def result(self, pipelined: bool) -> Fingerprints | None:
        if self._rows is None:
            return None
        names: list[list[str]] = [list(key) for key in self._indexes]
        return Fingerprints(names, self._rows.curve(), self._epsilon, pipelined)


def _norm(flat: Tensor) -> Tensor:
    """The CPU's own norm adds up in one run, and loses digits over a large tensor."""
    if flat.is_cpu and len(flat) > _SAMPLE:
        return torch.dot(flat, flat).sqrt()
    return torch.linalg.vector_norm(flat)


def _epsilon(dtype: torch.dtype, on_gpu: bool) -> float:
    return max(torch.finfo(dtype).eps, _TF32 * (on_gpu and dtype == torch.float32 and _tf32()))


def _tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # torch 2.9
    return matmul.allow_tf32 if precision is None else precision == "tf32"


@cache
def _signs(device: torch.device) -> Tensor:
    """From Python's generator, which is the same in every release, as torch's need not be."""
    generator = random.Random(0)
    signs = [[generator.random() // 0.5 * 2 - 1 for _ in range(_SAMPLE)] for _ in range(2)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


@cache
def _directions(device: torch.device, length: int) -> Tensor:
    return _signs(device)[:, :length]
