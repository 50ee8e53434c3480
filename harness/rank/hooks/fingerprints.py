"""For --diverge: a few numbers that stand for each module's output, gradient and parameters.

A checksum tells whether any bit differs. The norm and two projections tell by how much: the
projections of two tensors differ by about the norm of their difference.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.model.learning import Fingerprints, Role
from harness.rank.hooks import tensors
from harness.rank.hooks.thinning import Thinned

_SAMPLE = 4096
_MOST_ROWS = 60_000
_FEWEST_STEPS = 8
_TF32 = 2**-10


class _Taken(NamedTuple):
    elements: int
    sampled: int
    numbers: tuple[Tensor, Tensor, Tensor]  # the checksum, the squared norm, both projections


class Fingerprinter:
    def __init__(self, readback: tensors.Readback) -> None:
        self._readback = readback
        self._indexes: dict[tuple[Role, str], int] = {}
        self._rows: Thinned | None = None  # sized once a step has shown how many rows it has
        self._taken: list[tuple[int, _Taken]] = []  # each with its index
        self._last: tuple[Any, int, _Taken] | None = None  # an output, and its version
        self._epsilon = 0.0
        self.on = True  # in this step

    def take(self, role: Role, name: str, tensor: Any) -> None:
        if (part := tensors.plain(tensor)) is None or part.is_complex() or part.is_quantized:
            return
        if len(self._taken) >= _MOST_ROWS:
            return
        index = self._indexes.setdefault((role, name), len(self._indexes))
        if role != Role.OUTPUT:
            self._taken.append((index, self._measure(part)))
            return
        version = -1 if part.is_inference() else part._version
        if not (self._last and self._last[0] is tensor and self._last[1] == version):
            self._last = tensor, version, self._measure(part)
        self._taken.append((index, self._last[2]))

    def _measure(self, part: Tensor) -> _Taken:
        """Each call into torch costs more than the sums of most tensors, so it makes few."""
        wide = flat = tensors.flat(part)
        dtype, size = flat.dtype, flat.numel()
        if dtype is not torch.float32 and dtype is not torch.float64:
            wide = flat.float()
        if dtype.is_floating_point:
            self._epsilon = max(self._epsilon, _epsilon(dtype, flat.is_cuda))
        # An odd stride doesn't stay in one column.
        sample = wide[:: -(-size // _SAMPLE) | 1] if size > _SAMPLE else wide
        sample, sampled = sample.float(), sample.numel()
        with torch._C._DisableAutocast():
            projections = torch.mv(_directions(flat.device, sampled), sample)
        # The CPU's own norm adds up in one run, and loses digits over a large tensor.
        squares = torch.dot(wide, wide) if flat.is_cpu else torch.linalg.vector_norm(wide).square()
        return _Taken(size, sampled, (tensors.checksum(flat), squares, projections))

    def end_step(self, step: int) -> None:
        if self._rows is None:
            rows = len({index for index, _ in self._taken})
            half = max(_FEWEST_STEPS, _MOST_ROWS // (2 * rows + 1))
            self._rows = Thinned(half, head=half)
        if self.on:
            sizes = [(index, taken.elements, taken.sampled) for index, taken in self._taken]
            numbers = [number for _, taken in self._taken for number in taken.numbers]
            self._readback.later(numbers, partial(self.record, step, sizes))
        self._taken, self._last = [], None
        self.on = self._rows.keeps(step + 1)

    def record(self, step: int, sizes: Sequence[tuple[int, int, int]], values: list[Any]) -> None:
        """A module's parameters, and its calls within a step, add up to one row."""
        rows: dict[int, list[Any]] = {}
        for place, (index, size, sampled) in enumerate(sizes):
            bits, squares, projections = values[3 * place : 3 * place + 3]
            row = rows.setdefault(index, [index, 0, 0, 0.0, 0.0, 0.0])
            row[1] += size
            row[2] = (row[2] + int(bits)) % 2**32
            row[3] = math.hypot(row[3], math.sqrt(squares))
            for column, value in enumerate(projections, 4):
                row[column] += value * math.sqrt(size / sampled)
        short = [[*row[:3], *(float(f"{x:.8g}") for x in row[3:])] for row in rows.values()]
        self._rows.add(step, short)  # type: ignore[union-attr]

    def result(self, pipelined: bool) -> Fingerprints | None:
        if self._rows is None:
            return None
        names: list[list[str]] = [list(key) for key in self._indexes]
        return Fingerprints(names, self._rows.curve(), self._epsilon, pipelined)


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
