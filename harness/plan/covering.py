"""Covering arrays: few points of a grid that hold every mix of values of some groups of axes.

The rows become case ids, which histories and baselines are joined on. So they depend on nothing but
the arguments, and a change to this search renames cases.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from operator import itemgetter
from typing import Any

Row = tuple[int, ...]  # for each axis, the index of its value
Group = tuple[int, ...]  # some axes
Mix = tuple[Group, Row]  # and a value for each

#: How long to look for an array with one row fewer: moves, and the mixes that they weigh.
_MOVES = 300
_WORK = 600_000


class Space:
    """The allowed points of a grid. A set of points is an integer, with a bit for each."""

    def __init__(self, sizes: Sequence[int], allowed: str) -> None:
        """`allowed` has a 0 or 1 for each point, in the order of `itertools.product`."""
        self.sizes, self.allowed = list(sizes), allowed
        self._strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        self.points = int(allowed[::-1], 2)
        self.holding = [
            [self._holding(size, stride, value) for value in range(size)]
            for size, stride in zip(sizes, self._strides, strict=True)
        ]

    def _holding(self, size: int, stride: int, value: int) -> int:
        period = "0" * stride * (size - 1 - value) + "1" * stride + "0" * stride * value
        return int(period * (len(self.allowed) // len(period)), 2) & self.points

    def __contains__(self, row: Row) -> bool:
        return self.allowed[sum(map(int.__mul__, row, self._strides))] == "1"

    def row(self, position: int) -> Row:
        return tuple(
            position // stride % size
            for size, stride in zip(self.sizes, self._strides, strict=True)
        )

    def mixes(self, group: Group) -> list[Row]:
        """The values that these axes take together at some allowed point."""

        def extended(values: Row, points: int) -> Iterator[Row]:
            if len(values) == len(group):
                yield values
                return
            for value, holding in enumerate(self.holding[group[len(values)]]):
                if both := points & holding:
                    yield from extended((*values, value), both)

        return list(extended((), self.points)) if self.points else []


def covering_array(
    space: Space, strength: int, together: Iterable[Group] = (), given: Iterable[Row] = ()
) -> list[Row]:
    """Rows with every allowed mix of any `strength` axes and of each of `together`, and `given`."""
    varied = [axis for axis, size in enumerate(space.sizes) if size > 1] or [0]
    groups = [*combinations(varied, min(strength, len(varied)))]
    groups += [tuple(axis for axis in varied if axis in group) for group in together]
    fixed = [row for row in dict.fromkeys(given) if row in space]
    search = _Search(space, list(dict.fromkeys(filter(None, groups))), fixed)
    return sorted({*fixed, *search.rows_to_add()})


class _Search:
    """Adds rows greedily; then drops one, and alters the rest to make up for it, while it can."""

    def __init__(self, space: Space, groups: list[Group], fixed: list[Row]) -> None:
        self.space = space
        self.random = random.Random(0).random  # The one method whose sequence Python keeps.
        self.readers = {group: _reader(group) for group in groups}
        axes = range(len(space.sizes))
        self.groups_of = [[group for group in groups if axis in group] for axis in axes]
        self.held: dict[Group, Counter[Row]] = {group: Counter() for group in groups}
        # The largest groups come first, since they settle how many rows there are.
        wanted = sorted(((space.mixes(group), group) for group in groups), key=lambda w: -len(w[0]))
        self.missing = {(group, values): None for mixes, group in wanted for values in mixes}
        self.rows: list[Row] = []
        self.work = 0
        for row in fixed:
            self._count(row, +1)
        self.fewest = max(Counter(group for group, _ in self.missing).values(), default=0)

    def rows_to_add(self) -> list[Row]:
        while self.missing:
            self.rows.append(self._completed(next(iter(self.missing))))
            self._count(self.rows[-1], +1)
        best = list(self.rows)
        while len(best) > self.fewest:
            spare = min(self.rows, key=self._held_alone)
            self.rows.remove(spare)
            self._count(spare, -1)
            if not self._mended():
                break
            best = list(self.rows)
        return best

    def _count(self, row: Row, change: int) -> None:
        for group, read in self.readers.items():
            held, values = self.held[group], read(row)
            held[values] += change
            if held[values]:
                self.missing.pop((group, values), None)
            else:
                self.missing[group, values] = None

    def _held_alone(self, row: Row) -> int:
        return sum(self.held[group][read(row)] == 1 for group, read in self.readers.items())

    def _completed(self, mix: Mix, like: Row | None = None) -> Row:
        """An allowed row that holds the mix, with the values of `like` or else the most useful."""
        row = [-1] * len(self.space.sizes)
        points = self.space.points
        for axis, value in zip(*mix, strict=True):
            row[axis] = value
            points &= self.space.holding[axis][value]

        def merit(axis: int, value: int) -> float:
            if like is not None:
                return value == like[axis]
            row[axis] = value
            mixes = ((group, self.readers[group](row)) for group in self.groups_of[axis])
            return sum(mix in self.missing for mix in mixes) + self.random()

        for axis in sorted(range(len(row)), key=lambda axis: -self.space.sizes[axis]):
            if row[axis] < 0:
                holding = self.space.holding[axis]
                possible = [value for value, holders in enumerate(holding) if holders & points]
                row[axis] = max((merit(axis, value), value) for value in possible)[1]
                points &= holding[row[axis]]
        return tuple(row)

    def _mended(self) -> bool:
        """Move a missing mix into the row that loses least by it, until none is missing."""
        recent: list[int] = []  # Leaving these rows alone keeps a move from being undone.
        for _ in range(_MOVES):
            if not self.missing or not self.rows or self.work > _WORK:
                break
            group, values = mix = list(self.missing)[int(self.random() * len(self.missing))]
            distances = {
                index: sum(map(int.__ne__, self.readers[group](row), values))
                for index, row in enumerate(self.rows)
                if index not in recent
            }
            nearest = min(distances.values())
            moves = [
                (i, self._moved(self.rows[i], mix)) for i in distances if distances[i] == nearest
            ]
            index, row = min(moves, key=lambda m: self._loss(self.rows[m[0]], m[1]) + self.random())
            self._count(row, +1)
            self._count(self.rows[index], -1)
            self.rows[index] = row
            recent = [index, *recent][: min(3, len(self.rows) // 4)]
        return not self.missing

    def _moved(self, row: Row, mix: Mix) -> Row:
        values = dict(zip(*mix, strict=True))
        moved = tuple(values.get(axis, value) for axis, value in enumerate(row))
        return moved if moved in self.space else self._completed(mix, like=row)

    def _loss(self, old: Row, new: Row) -> int:
        changed = [axis for axis, value in enumerate(new) if value != old[axis]]
        groups = {group for axis in changed for group in self.groups_of[axis]}
        self.work += len(groups)
        loss = 0
        for group in groups:
            held, read = self.held[group], self.readers[group]
            loss += (held[read(old)] == 1) - (not held.get(read(new)))
        return loss


def _reader(group: Group) -> Callable[[Sequence[int]], Row]:
    return itemgetter(*group) if len(group) > 1 else lambda row: (row[group[0]],)


def covering(points: Sequence[dict[str, Any]], together: Collection[str] = ()) -> list[int]:
    """Indexes of few points that hold every value of every axis, and of `together` every mix."""
    values = [{(axis, repr(value)) for axis, value in point.items()} for point in points]
    required: list[set[object]] = [
        {*own, frozenset(item for item in own if item[0] in together)} for own in values
    ]
    pairs = [set(combinations(sorted(own), 2)) for own in values]
    uncovered = set().union(*required)
    holders = Counter(item for own in required for item in own)
    seen_pairs: set[object] = set()
    chosen = []

    def cost(index: int) -> tuple[int, Fraction, int, int]:
        """Least for the most new values; then the rarest, which are the hardest to fit in later."""
        new = required[index] & uncovered
        rarity = sum((Fraction(1, holders[item]) for item in new), Fraction())
        return -len(new), -rarity, -len(pairs[index] - seen_pairs), index

    # A cost only ever rises, so the cheapest point is the first whose cost is found unchanged.
    queue = sorted(map(cost, range(len(points))))
    while uncovered:
        best = queue[0][-1]
        if (now := cost(best)) != queue[0]:
            heapq.heapreplace(queue, now)
            continue
        chosen.append(best)
        uncovered -= required[best]
        seen_pairs |= pairs[best]
    return sorted(chosen)
