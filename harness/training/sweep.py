"""Checks a collective over types, operations and sizes, and times it as nccl-tests does."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence

import torch
import torch.distributed as dist

from harness.bandwidth import bandwidths
from harness.model.vocabulary import Backend
from harness.rank.context import Rank
from harness.training.buffers import COLUMNS, Buffers
from harness.training.calls import Forms
from harness.training.exchange import OPS, Call, Exchange
from harness.training.variations import Variations

FP8 = "float8_e4m3fn"
DTYPES = ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int32", "int64", FP8)
MIB = 2**20

_IN_BLOCKS = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
# Older releases refuse some of these on gloo; from this one on they have been seen to work.
_LATE_ON_GLOO, _WHOLE_GLOO = ("avg", "reduce_scatter of a list", "all_to_all of a list"), "2.13"
_REFUSED_LAYOUT = re.compile("contiguous|dense", re.IGNORECASE)


def check_and_time(rank: Rank, forms: Forms, dtype: str, op: str | None = None) -> None:
    """`dtype` and `op` are a name or "all". The timings of "all" are of float32 and sum."""
    dtypes, ops = chosen("dtype", dtype, DTYPES), chosen("op", op, list(OPS)) if op else [None]
    if not check(rank, forms, dtypes, ops):
        rank.skip(str(_obstacle(rank, next(iter(forms)), dtypes[0], ops[0])))
    _sweep(rank, forms, getattr(torch, dtypes[0]), ops[0])


def check(
    rank: Rank,
    forms: Forms,
    dtypes: Sequence[str],
    ops: Sequence[str | None],
    group: dist.ProcessGroup | None = None,
) -> int:
    """Check every mix that the backend has, and return how many that was."""
    members = dist.get_world_size(group)
    # Odd counts leave remainders, and NCCL picks its protocol and algorithm by size.
    large = 2**22 if rank.device.type == "cuda" else 2**15
    checked = 0
    left_out: set[str] = set()
    mixes = [
        (name, dtype, op)
        for name in forms
        for dtype, op in itertools.product(dtypes, ops if "reduce" in name else [None])
    ]
    with contextlib.ExitStack() as stack:
        # Groups run apart, so they can't wait for each other after a failure.
        attempt = rank.phase if group else stack.enter_context(Variations(rank)).attempt
        for name, dtype, op in mixes:
            if _obstacle(rank, name, dtype, op):
                left_out.update(late for late in (name, op) if late and _is_too_new(rank, late))
                continue
            blocks = members if any(word in name for word in _IN_BLOCKS) else 1
            first, checked = checked + 1, checked + 3
            with attempt(" ".join(filter(None, [name, "of", dtype, op]))):
                for root, count in enumerate((1, 1021, large // blocks | 1), start=first):
                    exchange = Exchange(rank, group, getattr(torch, dtype), op, count, root)
                    _run_checked(name, exchange, forms[name](exchange))
    for late in sorted(left_out):
        rank.label(f"{late} not checked: gloo in torch {torch.__version__} may lack it")
    return checked


def check_buffers(rank: Rank, forms: Forms, layout: str, buffer: str) -> None:
    """Check each form with its `buffer` in `layout`. To refuse a layout is no fault."""
    with Variations(rank) as variations:
        for root, (name, prepare) in enumerate(forms.items(), start=1):
            op, buffers = "sum" if "reduce" in name else None, Buffers(layout, buffer)
            if obstacle := _obstacle(rank, name, "float32", op):
                rank.label(obstacle)
                continue
            subject = " ".join(filter(None, [name, "of float32", op])) + buffers.description
            with variations.attempt(subject):
                exchange = Exchange(rank, None, torch.float32, op, 7 * COLUMNS, root, buffers)
                try:
                    _run_checked(name, exchange, prepare(exchange))
                except (RuntimeError, ValueError) as error:
                    if layout == "offset" or not _REFUSED_LAYOUT.search(str(error)):
                        raise
                    rank.label(f"{rank.backend} refuses {name}{buffers.description}")


def sweep_counts(
    collective: str, members: int, itemsize: int, asked: Sequence[int]
) -> dict[int, int]:
    """The elements to pass for each size in bytes, both rounded as nccl-tests rounds them."""
    if collective in _IN_BLOCKS:
        blocks = [size // members // 16 * 16 for size in asked]
        return {block * members: block // itemsize for block in blocks if block}
    return {size: size // itemsize for size in asked}


def _sweep(rank: Rank, forms: Forms, dtype: torch.dtype, op: str | None) -> None:
    name, prepare = next(iter(forms.items()))
    asked = [MIB]
    if rank.profile == "bench":
        largest = 1024 * MIB if rank.device.type == "cuda" else 16 * MIB
        asked = [2**power for power in range(3, largest.bit_length())]
    rank.phase("timing")
    for size, count in sweep_counts(name, rank.world_size, dtype.itemsize, asked).items():
        exchange = Exchange(rank, None, dtype, op, count)
        call = prepare(exchange)
        _run_checked(name, exchange, call)
        seconds = rank.measure("time", call.run, size=size)
        algbw, busbw = bandwidths(name, size, seconds, rank.world_size)
        rank.record("algbw", algbw, "GB/s", size=size)
        rank.record("busbw", busbw, "GB/s", size=size)
        # Calls made back to back can race as single ones don't. In place, sums just pile up.
        if name not in ("all_reduce", "reduce"):
            exchange.verify(f"repeated {name}", call)


def _run_checked(name: str, exchange: Exchange, call: Call) -> None:
    call.run()
    exchange.verify(name, call)


def chosen(axis: str, value: str, known: Sequence[str]) -> Sequence[str]:
    if value != "all" and value not in known:
        raise ValueError(f"unknown {axis} {value!r}; choose from all, {', '.join(known)}")
    return known if value == "all" else [value]


def _is_too_new(rank: Rank, feature: str | None) -> bool:
    return (
        rank.backend == Backend.GLOO
        and feature in _LATE_ON_GLOO
        and torch.__version__ < _WHOLE_GLOO
    )


def _obstacle(rank: Rank, name: str, dtype: str, op: str | None) -> str | None:
    if dtype == FP8 and (op or rank.backend == Backend.GLOO or torch.__version__ < "2.7"):
        return "FP8 is checked only without a reduction, on NCCL with torch 2.7 or newer"
    if op == "avg" and "int" in dtype:
        return f"avg is checked only in floating point, not in {dtype}"
    if _is_too_new(rank, name) or _is_too_new(rank, op):
        return f"on gloo, {op or name} is checked only with torch {_WHOLE_GLOO} or newer"
    return None
