"""Keeps a bounded part of a series. Which part depends only on the steps' numbers."""

from __future__ import annotations

from typing import Any

from harness.model.learning import Curve

MOST_POINTS = 1024


class Thinned:
    """The first `head` steps, the latest, and at most `most` at an even stride, a power of two."""

    def __init__(self, most: int = MOST_POINTS, head: int = 8) -> None:
        self._most, self._head = most, head
        self._stride = 1
        self._kept: dict[int, Any] = {}
        self._latest: dict[int, Any] = {}

    def keeps(self, step: int) -> bool:
        return step <= self._head or step % self._stride_at(step) == 0

    def add(self, step: int, value: Any) -> None:
        if (stride := self._stride_at(step)) > self._stride:
            self._stride = stride
            kept = self._kept.items()
            self._kept = {s: old for s, old in kept if s <= self._head or s % stride == 0}
        self._latest = {step: value}
        if self.keeps(step):
            self._kept[step] = value

    def curve(self) -> Curve:
        points = self._kept | self._latest
        return Curve(list(points), list(points.values()))

    def _stride_at(self, step: int) -> int:
        return 1 << (max(step - 1, 0) // self._most).bit_length()
