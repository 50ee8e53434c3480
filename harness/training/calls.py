"""Every way to call each collective, with its inputs and the result that it must give."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from harness.training.exchange import OPS, Call, Exchange, joined, unlike

#: The ways to call one collective, by name. The first is the one that is timed.
Forms = dict[str, Callable[[Exchange], Call]]


def _renamed(module: Any, new: str, old: str) -> Any:
    """Recent releases have the new name, and warn of the old."""
    return getattr(module, new, None) or getattr(module, old)


def reduced_everywhere(x: Exchange) -> Call:
    data = x.both(x.inputs.of(x.me, x.count))
    expected = x.inputs.reduced(x.count)
    return Call(lambda: dist.all_reduce(data, x.op, x.group), data, expected, copies=x.size)


def reduced_at_root(x: Exchange) -> Call:
    data = x.both(x.inputs.of(x.me, x.count))
    # What is left in the other ranks' buffers is undefined.
    defined = x.count if x.me == x.root else 0
    expected = x.inputs.reduced(defined)
    return Call(lambda: dist.reduce(data, x.ranks[x.root], x.op, x.group), data[:defined], expected)


def reduced_in_blocks(x: Exchange, as_list: bool = False) -> Call:
    values = x.inputs.of(x.me, x.size * x.count)
    expected = x.inputs.reduced(x.count, start=x.me * x.count)
    data = [x.input(block) for block in values.chunk(x.size)] if as_list else x.input(values)
    single = _renamed(dist, "reduce_scatter_single", "reduce_scatter_tensor")
    function, output = dist.reduce_scatter if as_list else single, x.output(expected)
    return Call(lambda: function(output, data, x.op, x.group), output, expected)


def _all_inputs(x: Exchange) -> torch.Tensor:
    return joined([x.inputs.of(member, x.count) for member in range(x.size)])


def gathered(x: Exchange, as_list: bool = False) -> Call:
    data, expected = x.input(x.inputs.of(x.me, x.count)), _all_inputs(x)
    output = (
        [x.output(block) for block in expected.chunk(x.size)] if as_list else x.output(expected)
    )
    single = _renamed(dist, "all_gather_single", "all_gather_into_tensor")
    function = dist.all_gather if as_list else single
    return Call(
        lambda: function(output, data, x.group),
        output,
        expected,
        sender=lambda element: element // x.count,
        copies=x.size - 1,
    )


def gathered_at_root(x: Exchange) -> Call:
    data, expected = x.input(x.inputs.of(x.me, x.count)), _all_inputs(x)
    output = [x.output(block) for block in expected.chunk(x.size)]
    run = functools.partial(dist.gather, data, dst=x.ranks[x.root], group=x.group)
    if x.me != x.root:
        return Call(run, expected[:0], expected[:0])
    return Call(lambda: run(gather_list=output), output, expected, lambda at: at // x.count)


def scattered(x: Exchange) -> Call:
    blocks = x.inputs.of(x.root, x.size * x.count).chunk(x.size)
    data = [x.input(block) for block in blocks] if x.me == x.root else None
    expected = blocks[x.me].clone()
    output = x.output(expected)
    return Call(
        lambda: dist.scatter(output, data, x.ranks[x.root], x.group),
        output,
        expected,
        lambda _: x.root,
    )


def sent_by_root(x: Exchange) -> Call:
    expected = x.inputs.of(x.root, x.count)
    data = x.both(expected.clone() if x.me == x.root else unlike(expected))
    return Call(
        lambda: dist.broadcast(data, x.ranks[x.root], x.group),
        data,
        expected,
        sender=lambda _: x.root,
        copies=x.size - 1,
    )


def transposed(x: Exchange, as_list: bool = False, uneven: bool = False) -> Call:
    def sent_by(member: int) -> list[int]:
        # Uneven blocks are empty, whole or doubled, as when tokens are routed to experts.
        return [x.count * ((member + 2 * to + 1) % 3 if uneven else 1) for to in range(x.size)]

    sent = sent_by(x.me)
    blocks = [
        x.inputs.of(member, sizes[x.me], start=sum(sizes[: x.me]))
        for member, sizes in enumerate(map(sent_by, range(x.size)))
    ]
    received = [len(block) for block in blocks]
    values, expected = x.inputs.of(x.me, sum(sent)), joined(blocks)
    output: Any
    if as_list:
        output, parts = list(map(x.output, blocks)), list(map(x.input, values.split(sent)))
        run = functools.partial(dist.all_to_all, output, parts, x.group)
    else:
        output, data = x.output(expected), x.input(values)
        row = data.shape[1:].numel()
        ins, outs = ([n // row for n in sizes] if uneven else None for sizes in (sent, received))
        run = functools.partial(dist.all_to_all_single, output, data, outs, ins, x.group)
    ends = list(accumulate(received))
    return Call(run, output, expected, sender=lambda element: bisect.bisect(ends, element))


def passed_on(x: Exchange, blocking: bool = False) -> Call:
    before = (x.me - 1) % x.size
    source, destination = x.ranks[before], x.ranks[(x.me + 1) % x.size]
    data, expected = x.input(x.inputs.of(x.me, x.count)), x.inputs.of(before, x.count)
    output = x.output(expected)
    batch = [
        dist.P2POp(dist.isend, data, destination, x.group),
        dist.P2POp(dist.irecv, output, source, x.group),
    ]

    def run() -> None:
        if not blocking:
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        elif x.me % 2:  # If every rank sent first, all would wait for ever.
            dist.recv(output, source, x.group)
            dist.send(data, destination, x.group)
        else:
            dist.send(data, destination, x.group)
            dist.recv(output, source, x.group)

    return Call(run, output, expected, sender=lambda _: before)


def _results_of(function: Callable[[], Any], expected: torch.Tensor) -> Call:
    """For a collective that makes its outputs: one tensor, or a list of them."""
    outputs: list[torch.Tensor] = []

    def run() -> None:
        result = function()
        parts = result if isinstance(result, list) else [result]
        outputs.extend(part.wait() if hasattr(part, "wait") else part for part in parts)

    return Call(run, outputs, expected)


def _reduction(x: Exchange) -> str:
    return next(name for name, op in OPS.items() if op == x.op)


def _world(x: Exchange) -> Any:
    return x.group or dist.group.WORLD


def functional_all_reduce(x: Exchange, coalesced: bool = False) -> Call:
    values = x.inputs.of(x.me, x.count)
    function = functional.all_reduce_coalesced if coalesced else functional.all_reduce
    data: Any = [part.clone() for part in values.chunk(3)] if coalesced else x.input(values)
    return _results_of(lambda: function(data, _reduction(x), _world(x)), x.inputs.reduced(x.count))


def functional_all_gather(x: Exchange, dimension: int = 0) -> Call:
    data, expected = x.input(x.inputs.of(x.me, x.count)), _all_inputs(x)
    if dimension:
        data = data.view(len(data), -1)
        expected = torch.cat(
            [part.view(data.shape) for part in expected.chunk(x.size)], 1
        ).flatten()
    function = _renamed(functional, "all_gather_single", "all_gather_tensor")
    return _results_of(lambda: function(data, dimension, _world(x)), expected)


def functional_reduce_scatter(x: Exchange) -> Call:
    data = x.input(x.inputs.of(x.me, x.size * x.count))
    function = _renamed(functional, "reduce_scatter_single", "reduce_scatter_tensor")
    expected = x.inputs.reduced(x.count, start=x.me * x.count)
    return _results_of(lambda: function(data, _reduction(x), 0, _world(x)), expected)


def functional_all_to_all(x: Exchange) -> Call:
    data = x.input(x.inputs.of(x.me, x.size * x.count))
    blocks = [x.inputs.of(member, x.count, start=x.me * x.count) for member in range(x.size)]
    return _results_of(
        lambda: functional.all_to_all_single(data, None, None, _world(x)), joined(blocks)
    )


def functional_broadcast(x: Exchange) -> Call:
    data, expected = x.input(x.inputs.of(x.me, x.count)), x.inputs.of(x.root, x.count)
    return _results_of(lambda: functional.broadcast(data, x.root, _world(x)), expected)


def coalesced_all_gather(x: Exchange) -> Call:
    counts = [x.count, 2]
    data = [x.inputs.of(x.me, count) for count in counts]
    blocks = [x.inputs.of(member, count) for count in counts for member in range(x.size)]
    function = _renamed(
        functional, "all_gather_single_coalesced", "all_gather_into_tensor_coalesced"
    )
    return _results_of(lambda: function(data, _world(x)), joined(blocks))


def coalesced_reduce_scatter(x: Exchange) -> Call:
    counts = [x.count, 2]
    data = [x.inputs.of(x.me, x.size * count) for count in counts]
    blocks = [x.inputs.reduced(count, start=x.me * count) for count in counts]
    function = _renamed(
        functional, "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"
    )
    return _results_of(lambda: function(data, _reduction(x), [0, 0], _world(x)), joined(blocks))


ALL_REDUCE: Forms = {"all_reduce": reduced_everywhere}
REDUCE: Forms = {"reduce": reduced_at_root}
BROADCAST: Forms = {"broadcast": sent_by_root}
GATHER: Forms = {"gather": gathered_at_root}
SCATTER: Forms = {"scatter": scattered}
REDUCE_SCATTER: Forms = {
    "reduce_scatter": reduced_in_blocks,
    "reduce_scatter of a list": lambda x: reduced_in_blocks(x, as_list=True),
}
ALL_GATHER: Forms = {
    "all_gather": gathered,
    "all_gather of a list": lambda x: gathered(x, as_list=True),
}
ALL_TO_ALL: Forms = {
    "all_to_all": transposed,
    "all_to_all of a list": lambda x: transposed(x, as_list=True),
    "all_to_all of uneven blocks": lambda x: transposed(x, uneven=True),
}
SEND_RECV: Forms = {
    "send_recv": passed_on,
    "blocking send_recv": lambda x: passed_on(x, blocking=True),
}
FUNCTIONAL: Forms = {
    "functional all_reduce": functional_all_reduce,
    "functional all_gather": functional_all_gather,
    "functional all_gather of columns": lambda x: functional_all_gather(x, dimension=1),
    "functional reduce_scatter": functional_reduce_scatter,
    "functional all_to_all": functional_all_to_all,
    "functional broadcast": functional_broadcast,
}
COALESCED: Forms = {
    "coalesced all_reduce": lambda x: functional_all_reduce(x, coalesced=True),
    "coalesced all_gather": coalesced_all_gather,
    "coalesced reduce_scatter": coalesced_reduce_scatter,
}
