"""`Exchange`: one use of a collective, from its inputs to a verdict that all members share."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness.rank.context import Rank
from harness.rank.outcome import WrongResult
from harness.training.buffers import Buffers
from harness.training.exact_inputs import ExactInputs, bits

OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "avg": dist.ReduceOp.AVG,
}


@dataclass
class Call:
    """A collective that is ready to run, and what it must leave in `output` on this rank."""

    run: Callable[[], object]
    #: Several buffers count as one, end to end. A list may be filled by `run`.
    output: torch.Tensor | Sequence[torch.Tensor]
    expected: torch.Tensor
    #: The member that an element of the output came from, where it is just one.
    sender: Callable[[int], int] | None = None
    #: How many members receive the same data. If several do, a lone wrong copy is the culprit's.
    copies: int = 1


class WrongElements(NamedTuple):
    """How many of one member's elements are wrong, and the first. Values are held as bits."""

    wrong: int = 0
    element: int = 0
    actual: int = 0
    expected: int = 0
    sender: int = -1


class Exchange:
    """`count` is the elements of a buffer, or of each member's block where there are blocks."""

    def __init__(
        self,
        rank: Rank,
        group: dist.ProcessGroup | None,
        dtype: torch.dtype,
        op: str | None,
        count: int,
        root: int = 0,
        buffers: Buffers | None = None,
    ) -> None:
        self.group, self.count, self.buffers = group, count, buffers or Buffers()
        #: The global rank of each member. `me` and `root` are indexes into it.
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.size, self.me = len(self.ranks), self.ranks.index(rank.index)
        self.root = root % self.size
        self.op: Any = OPS.get(str(op))
        self._device = rank.device
        self._what = " ".join(filter(None, [str(dtype).removeprefix("torch."), op]))
        seed = f"{rank.seed} {self.ranks} {self._what} {count} {root}"
        self.inputs = ExactInputs(self.size, dtype, op, rank.device, seed)

    def input(self, values: torch.Tensor) -> torch.Tensor:
        return self.buffers.lay_out(values, "input")

    def output(self, expected: torch.Tensor) -> torch.Tensor:
        return self.buffers.lay_out(unlike(expected), "output")

    def both(self, values: torch.Tensor) -> torch.Tensor:
        """The buffer of a collective that works in place."""
        return self.buffers.lay_out(values, "both")

    def verify(self, name: str, call: Call) -> None:
        """Raise WrongResult on every member if any holds a wrong element."""
        subject = f"{name} of {self._what}{self.buffers.description}"
        if self.group is not None:
            subject += f" in the group of ranks {self.ranks}"
        findings = self._share(subject, self._inspect(call))
        wrong = [member for member, finding in enumerate(findings) if finding.wrong]
        if not wrong:
            if damage := self.buffers.damage():
                raise WrongResult(f"{subject}: on rank {self.ranks[self.me]}, {damage}", [])
            return
        first = findings[wrong[0]]
        values = torch.tensor([first.actual, first.expected]).to(bits(call.expected).dtype)
        actual, expected = values.view(call.expected.dtype).tolist()
        origin = "" if first.sender < 0 else f", sent by rank {self.ranks[first.sender]},"
        raise WrongResult(
            f"{subject}: element {first.element} on rank {self.ranks[wrong[0]]}{origin} "
            f"is {actual}, not {expected} ({first.wrong} wrong there; "
            f"{len(wrong)} of {self.size} ranks are wrong)",
            culprits=[self.ranks[wrong[0]]] if len(wrong) == 1 and call.copies > 1 else [],
        )

    def _inspect(self, call: Call) -> WrongElements:
        parts = call.output
        output = parts.flatten() if isinstance(parts, torch.Tensor) else joined(parts)
        actual, expected = bits(output), bits(call.expected)
        if tolerance := self.inputs.tolerance:
            differs = ~torch.isclose(output, call.expected, rtol=tolerance, atol=0)
        else:
            differs = actual != expected
        if not differs.any():
            return WrongElements()
        at = int(differs.view(torch.uint8).argmax())
        sender = call.sender(at) if call.sender else -1
        return WrongElements(
            int(differs.count_nonzero()), at, int(actual[at]), int(expected[at]), sender
        )

    def _share(self, subject: str, mine: WrongElements) -> list[WrongElements]:
        sent = torch.tensor([*mine, _seal(self.me, mine)], device=self._device)
        received = [torch.zeros_like(sent) for _ in self.ranks]
        dist.all_gather(received, sent, group=self.group)
        rows = torch.stack(received).tolist()
        # Collectives are under test, so this one can't be allowed to hide or invent a finding.
        if any(row[-1] != _seal(member, row[:-1]) for member, row in enumerate(rows)):
            here = f"element {mine.element} is wrong" if mine.wrong else "the result is right"
            raise WrongResult(
                f"{subject}: {here} on rank {self.ranks[self.me]}, and the all_gather "
                "that tells it what the other ranks found arrived corrupted",
                culprits=[],
            )
        return [WrongElements(*row[:-1]) for row in rows]


def unlike(expected: torch.Tensor) -> torch.Tensor:
    """An output buffer that is wrong in every bit, so that an element never written shows."""
    return (~bits(expected)).view(expected.dtype)


def joined(blocks: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cat`, which not every release has for FP8."""
    return torch.cat([bits(block).flatten() for block in blocks]).view(blocks[0].dtype)


def _seal(member: int, finding: Sequence[int]) -> int:
    return zlib.crc32(repr([member, *finding]).encode())
