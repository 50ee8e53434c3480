"""What a job starts from: its seed and its first batches."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.rank.hooks import tensors

_BATCHES = 8


class Start:
    def __init__(self, readback: tensors.Readback) -> None:
        self._readback = readback
        self._random_state: list[list[int]] | None = None
        self.seed: int | None = None
        self.draws = False  # the first forward pass drew random numbers
        self.batches: list[int] = []

    def job_begins(self) -> None:
        self.seed = torch.initial_seed()
        self._random_state = _random_state(torch.cuda.is_initialized())

    def backward_begins(self) -> None:
        if self._random_state is not None:
            self.draws = self._random_state != _random_state(len(self._random_state) > 1)
            self._random_state = None

    def batch(self, step: int, parts: Sequence[Tensor]) -> None:
        if parts and step <= _BATCHES:
            sums = [tensors.checksum(part) for part in parts]
            self._readback.later(sums, lambda got: self.batches.append(tensors.digest(got)))


def _random_state(gpu: bool) -> list[list[int]]:
    return [torch.get_rng_state().tolist(), *([torch.cuda.get_rng_state().tolist()] if gpu else [])]
