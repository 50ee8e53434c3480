"""Lays a collective's buffers out as views of larger tensors, and sees what else it wrote."""

from __future__ import annotations

import torch

from harness.training.exact_inputs import bits

LAYOUTS = ["offset", "strided", "transposed"]
#: A buffer with a layout has rows of this many elements.
COLUMNS = 3
_MARGIN, _FILLER = 5, 77


class Buffers:
    """With no `layout`, a buffer is the plain tensor that it was given.

    `which` is "input", "output" or "both". The other buffers are at an offset, which is harmless.
    """

    def __init__(self, layout: str | None = None, which: str = "both") -> None:
        if layout not in (None, *LAYOUTS):
            raise ValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
        self._layout, self._which = layout, which
        noun = "buffer" if which == "both" else which
        self.description = f" with its {noun} {layout}" if layout else ""
        #: Each buffer's role, the memory round it, a copy of that, and what must not change there.
        self._watched: list[tuple[str, torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def lay_out(self, values: torch.Tensor, role: str) -> torch.Tensor:
        if self._layout is None:
            return values
        rows = len(values) // COLUMNS
        layout = self._layout if self._which in (role, "both") else "offset"
        strides = {"offset": (COLUMNS, 1), "strided": (2 * COLUMNS, 2), "transposed": (1, rows)}
        geometry = (rows, COLUMNS), strides[layout], _MARGIN
        memory = values.new_full((2 * len(values) + 2 * _MARGIN,), _FILLER)
        buffer = memory.as_strided(*geometry).copy_(values.view(rows, COLUMNS))
        fixed = torch.ones_like(memory, dtype=torch.bool)
        fixed.as_strided(*geometry).fill_(role == "input")
        self._watched.append((role, memory, memory.clone(), fixed))
        return buffer

    def damage(self) -> str | None:
        for role, memory, before, fixed in self._watched:
            if changed := int(((bits(memory) != bits(before)) & fixed).sum()):
                where = "of an input, or beside it," if role == "input" else "beside the buffer"
                return f"{changed} elements {where} were overwritten"
        return None
