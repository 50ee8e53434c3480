"""Every collective, bit for bit, in each type and reduction; timed as nccl-tests times it."""

from __future__ import annotations

import functools
import operator
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from harness import Rank, suite
from harness.training.calls import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    COALESCED,
    FUNCTIONAL,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND_RECV,
)
from harness.training.exchange import OPS
from harness.training.sweep import DTYPES, check, check_and_time, check_buffers, chosen
from harness.training.updates import expect_equal
from harness.training.variations import Variations

RANKS: list[int | str] = [2, 3, "node", "all"]
QUICK = {"ranks": ["all"]}
SWEEP = {"ranks": ["node", "all"], "dtype": ["float32"]}
SUM_SWEEP = {**SWEEP, "op": ["sum"]}
# A case loops over these, which is far cheaper than a launch for each. -p picks out one.
TYPES = {"dtype": DTYPES}
CHOICES = {**TYPES, "op": list(OPS)}
UNTIMED: dict[str, Any] = {"quick": {"ranks": [2]}, "bench": {"ranks": []}}


@suite(ranks=RANKS, dtype="all", op="all")
@suite.options(quick={"ranks": [2, "all"]}, bench=SUM_SWEEP, accepts=CHOICES)
def all_reduce(rank: Rank, dtype: str, op: str) -> None:
    """Every rank receives the reduction of all inputs."""
    check_and_time(rank, ALL_REDUCE, dtype, op)


@suite(ranks=RANKS, dtype="all")
@suite.options(quick=QUICK, bench=SWEEP, accepts=TYPES)
def all_gather(rank: Rank, dtype: str) -> None:
    """Every rank receives all inputs, in rank order."""
    check_and_time(rank, ALL_GATHER, dtype)


@suite(ranks=RANKS, dtype="all", op="all")
@suite.options(quick=QUICK, bench=SUM_SWEEP, accepts=CHOICES)
def reduce_scatter(rank: Rank, dtype: str, op: str) -> None:
    """Each rank receives its own block of the reduction."""
    check_and_time(rank, REDUCE_SCATTER, dtype, op)


@suite(ranks=RANKS, dtype="all")
@suite.options(quick=QUICK, bench=SWEEP, accepts=TYPES)
def broadcast(rank: Rank, dtype: str) -> None:
    """Every rank receives the root's input. The root changes from call to call."""
    check_and_time(rank, BROADCAST, dtype)


@suite(ranks=RANKS, dtype="all", op="all")
@suite.options(quick=QUICK, bench=SUM_SWEEP, accepts=CHOICES)
def reduce(rank: Rank, dtype: str, op: str) -> None:
    """The root receives the reduction of all inputs. The root changes from call to call."""
    check_and_time(rank, REDUCE, dtype, op)


@suite(ranks=RANKS, dtype="all")
@suite.options(quick=QUICK, bench=SWEEP, accepts=TYPES)
def all_to_all(rank: Rank, dtype: str) -> None:
    """Each rank receives the block that each other meant for it, in even and uneven sizes."""
    check_and_time(rank, ALL_TO_ALL, dtype)


@suite(ranks=RANKS, dtype="all")
@suite.options(quick=QUICK, bench=SWEEP, accepts=TYPES)
def send_recv(rank: Rank, dtype: str) -> None:
    """Each rank receives the input of the rank before it, by batched and by blocking calls."""
    if rank.world_size == 1:
        rank.skip("send and recv need at least 2 ranks")
    check_and_time(rank, SEND_RECV, dtype)


@suite(ranks=[4, "node", "all"], members=["adjacent", "strided"])
@suite.options(quick=QUICK, bench={"ranks": []})
def subgroups(rank: Rank, members: str) -> None:
    """Two groups, each of half the ranks, run every collective at the same time."""
    everyone, half = list(range(rank.world_size)), (rank.world_size + 1) // 2
    halves = {
        "adjacent": [everyone[:half], everyone[half:]],
        "strided": [everyone[::2], everyone[1::2]],
    }[members]
    with rank.phase("new_group"):
        groups = {tuple(ranks): dist.new_group(ranks) for ranks in halves if ranks}
    mine, group = next(item for item in groups.items() if rank.index in item[0])
    dtypes = ["float32", "bfloat16"]
    for forms in (ALL_REDUCE, REDUCE_SCATTER, REDUCE):
        check(rank, forms, dtypes, ["sum"], group)
    rooted = BROADCAST | GATHER | SCATTER
    for forms in (ALL_GATHER, rooted, ALL_TO_ALL, *([SEND_RECV] if len(mine) > 1 else [])):
        check(rank, forms, dtypes, [None], group)
    zeros = torch.zeros(2**18, device=rank.device)
    rank.measure("all_reduce", lambda: dist.all_reduce(zeros, group=group))


@suite(ranks=RANKS, dtype="all")
@suite.options(**UNTIMED, accepts=TYPES)
def gather_scatter(rank: Rank, dtype: str) -> None:
    """The root receives all inputs, or hands out a block to each rank."""
    if not check(rank, GATHER | SCATTER, chosen("dtype", dtype, DTYPES), [None]):
        rank.skip(f"{rank.backend} in torch {torch.__version__} can't be checked in {dtype}")


@suite(ranks=RANKS, interface=["coalesced", "functional"])
@suite.options(**UNTIMED)
def other_interfaces(rank: Rank, interface: str) -> None:
    """Several buffers in one call; and the calls that DTensor and torch.compile make."""
    forms = COALESCED if interface == "coalesced" else FUNCTIONAL
    check(rank, forms, ["float32", "int64"], ["sum", "max", "avg"])


IN_PLACE = ALL_REDUCE | REDUCE | BROADCAST | SEND_RECV
FORMS = IN_PLACE | ALL_GATHER | REDUCE_SCATTER | ALL_TO_ALL | GATHER | SCATTER | FUNCTIONAL
CALLS = {name.replace(" of a ", "-").replace(" ", "-"): name for name in FORMS}


def has_buffer(call: str, buffer: str) -> bool:
    if CALLS[call] in IN_PLACE:
        return buffer == "both"
    return buffer == "input" if CALLS[call] in FUNCTIONAL else buffer != "both"


@suite(ranks=[2, 3])
@suite.options(**UNTIMED)
def offset_buffers(rank: Rank) -> None:
    """A slice from the middle of a tensor gives the right result, and nothing else is written."""
    check_buffers(rank, FORMS, "offset", "both")


@suite(call=list(CALLS), layout=["strided", "transposed"], buffer=["input", "output", "both"])
@suite.options(
    where=has_buffer,
    sample=True,
    quick={"call": [call for call in CALLS if "gather" in call or "functional" in call]},
    bench={"ranks": []},
)
def strided_buffers(rank: Rank, call: str, layout: str, buffer: str) -> None:
    """A view that isn't contiguous gives the right result, or is refused."""
    check_buffers(rank, {CALLS[call]: FORMS[CALLS[call]]}, layout, buffer)


@suite(ranks=[2, 3, "all"])
@suite.options(**UNTIMED)
def unusual_values(rank: Rank) -> None:
    """Truth values, complex numbers, bits, scalars, empty tensors, and calls that overlap."""
    everyone, ops = range(rank.world_size), dist.ReduceOp
    reductions: dict[str, tuple[Any, Any, Any]] = {
        "bool max": (lambda i: [i == 0, True, False], ops.MAX, operator.or_),
        "bool min": (lambda i: [i == 0, True, False], ops.MIN, operator.and_),
        "complex sum": (lambda i: [i + 2j, 1 - i * 1j], ops.SUM, operator.add),
        "a scalar": (lambda i: i + 1.0, ops.SUM, operator.add),
        "no elements": (lambda i: [], ops.SUM, operator.add),
        "infinities": (lambda i: [-torch.inf, torch.inf if i else 0], ops.MAX, torch.maximum),
    }
    if rank.backend == "gloo":  # NCCL has none of these.
        for name in ("and", "or", "xor"):
            op, fold = getattr(ops, f"B{name.upper()}"), getattr(operator, f"__{name}__")
            reductions[f"bitwise {name}"] = (lambda i: [5 * i + 3, -i], op, fold)

    with Variations(rank) as variations:
        for name, (values, op, fold) in reductions.items():
            inputs = [torch.tensor(values(index), device=rank.device) for index in everyone]
            with variations.attempt(f"all_reduce of {name}"):
                data = inputs[rank.index].clone()
                dist.all_reduce(data, op)
                expect_equal("it", data.tolist(), functools.reduce(fold, inputs).tolist())
            with variations.attempt(f"all_gather of {name}"):
                outputs = [torch.zeros_like(data) for _ in everyone]
                dist.all_gather(outputs, inputs[rank.index])
                expect_equal("it", torch.stack(outputs).tolist(), torch.stack(inputs).tolist())
            with variations.attempt(f"broadcast of {name}"):
                data = inputs[rank.index].clone()
                dist.broadcast(data, everyone[-1])
                expect_equal("it", data.tolist(), inputs[-1].tolist())

        with variations.attempt("overlapping all_reduces"):
            buffers = [torch.full((7**n,), n + rank.index, device=rank.device) for n in range(6)]
            for work in reversed([dist.all_reduce(data, async_op=True) for data in buffers]):
                work.wait()
            expected = [[n * rank.world_size + sum(everyone)] for n in range(6)]
            expect_equal("it", [data.unique().tolist() for data in buffers], expected)


@suite(ranks=[2, 3, "all"])
@suite.options(**UNTIMED)
def differentiable(rank: Rank) -> None:
    """The collectives that autograd can go through send each gradient back to its source."""
    from torch.distributed.nn import functional as through

    me, size, root = rank.index, rank.world_size, rank.world_size - 1
    # Each has the call on one rank's input, and what a rank gets from everyone's inputs.
    calls: dict[str, tuple[Any, Any]] = {
        "all_reduce": (through.all_reduce, lambda xs, at: xs.sum(0)),
        "broadcast": (lambda x: through.broadcast(x, root), lambda xs, at: xs[root]),
        "all_gather": (lambda x: torch.stack(through.all_gather(x)), lambda xs, at: xs),
        "all_to_all": (
            lambda x: through.all_to_all_single(torch.empty_like(x), x),
            lambda xs, at: xs[:, at],
        ),
    }
    with Variations(rank) as variations:
        for name, (call, result) in calls.items():
            inputs = torch.arange(3.0 * size**2, device=rank.device).view(size, size, 3)
            inputs.requires_grad_()
            results = [result(inputs, at) for at in range(size)]
            weights = [own.detach() + at for at, own in enumerate(results)]
            (gradients,) = torch.autograd.grad(results, inputs, weights)
            with variations.attempt(f"differentiable {name}"):
                mine: Any = inputs[me].detach().clone().requires_grad_()
                output = call(mine * 1)
                actual = output.tolist()
                output.backward(weights[me])
                expect_equal("the result", actual, results[me].tolist())
                expect_equal("the gradient", mine.grad.tolist(), gradients[me].tolist())


@suite(ranks=[2, 3, "all"])
@suite.options(**UNTIMED)
def objects(rank: Rank) -> None:
    """Python objects of unequal size arrive whole, and a barrier holds every rank."""
    me, root = rank.index, rank.world_size - 1
    everyone = [{"rank": index, "text": "x" * 999 * (index % 3)} for index in range(root + 1)]

    def empty(count: int) -> list[Any]:
        return [None] * count

    with Variations(rank) as variations:
        with variations.attempt("all_gather_object"):
            dist.all_gather_object(received := empty(root + 1), everyone[me])
            expect_equal("it", received, everyone)
        with variations.attempt("gather_object"):
            gathered = empty(root + 1) if me == root else None
            dist.gather_object(everyone[me], gathered, root)
            expect_equal("it", gathered or everyone, everyone)
        with variations.attempt("broadcast_object_list"):
            dist.broadcast_object_list(
                received := everyone[:] if me == root else empty(root + 1), root
            )
            expect_equal("it", received, everyone)
        with variations.attempt("scatter_object_list"):
            dist.scatter_object_list(received := empty(1), everyone if me == root else None, root)
            expect_equal("it", received, [everyone[me]])
        if root and hasattr(dist, "send_object_list"):  # From torch 2.4.
            with variations.attempt("send_object_list"):
                if me == root:
                    dist.send_object_list(everyone, 0)
                elif me == 0:
                    dist.recv_object_list(received := empty(root + 1), root)
                    expect_equal("it", received, everyone)

        barriers = {"barrier": rank.barrier}
        if rank.backend == "gloo":
            barriers["monitored_barrier"] = dist.monitored_barrier
        for name, barrier in barriers.items():
            with variations.attempt(name):
                # Only ranks on the late one's node can see its mark, so each node has a late one.
                if os.environ["LOCAL_RANK"] == "0":
                    time.sleep(0.05)
                    (rank.scratch / name).touch()
                barrier()
                expect_equal("the late rank's arrival", (rank.scratch / name).exists(), True)
