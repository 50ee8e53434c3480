"""Cuts a series into the stretches that explain it at the least cost."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def best_segments(
    costs: Floats, penalties: Floats, shortest: int = 1, shortest_last: int = 1
) -> list[tuple[int, int]]:
    """The start and the level of each stretch. It is exact.

    `costs[point, level]` is finite. A stretch that starts at a point also costs
    `penalties[point, level]`, where either dimension may be 1.
    """
    count = len(costs)
    sums = np.zeros((count + 1, costs.shape[1]))
    np.cumsum(costs, axis=0, out=sums[1:])
    entries = penalties - sums[:-1]
    # The least cost of the first so many points. Each pass allows one more stretch.
    least = np.full(count + 1, np.inf)
    least[0] = 0
    least[shortest:] = (sums[shortest:] + entries[0]).min(axis=1)
    while True:
        opened = np.minimum.accumulate(least[:-1, None] + entries, axis=0)
        better = (sums[shortest:] + opened[: count + 1 - shortest]).min(axis=1)
        if np.all(better >= least[shortest:] - 1e-9):
            break
        least[shortest:] = better
    found = []
    end, length = count, shortest_last
    while end:
        level = int(np.argmin(sums[end] + opened[end - length]))
        end = int(np.argmin(least[: end - length + 1] + entries[: end - length + 1, level]))
        found.append((end, level))
        length = shortest
    return found[::-1]
