"""Random points of whole grids, for `run --explore`."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

from harness.model.specs import Case
from harness.plan.cases import Choice, Function


def drawn_cases(
    functions: Sequence[Function], choice: Choice, sizes: Sequence[int], seed: int
) -> Iterator[Case]:
    """Every point once, in an order that the seed settles."""
    draw = random.Random(seed)
    pools = []
    for function in functions:
        if grid := function.grid(choice, sizes):
            space = function.space(grid, choice.expression)
            left = [position for position, digit in enumerate(space.allowed) if digit == "1"]
            pools.append((function, grid, space, left))
    # Large grids have the most that no profile runs, but mustn't crowd out the rest.
    while any(weights := [math.sqrt(len(left)) for *_, left in pools]):
        ((function, grid, space, left),) = draw.choices(pools, weights)
        position = left.pop(draw.randrange(len(left)))
        yield function.case_at(grid.point(space.row(position)))
