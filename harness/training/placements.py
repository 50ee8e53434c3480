"""Runs an operator on DTensors in many placements, against its result on plain tensors."""

from __future__ import annotations

import importlib
import itertools
import random
import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness.rank.context import Rank
from harness.rank.outcome import WrongResult
from harness.training.operators import Operator
from harness.training.trainer import whole
from harness.training.variations import Variations

# Public only from torch 2.5.
DTENSOR = "torch.distributed.tensor" if torch.__version__ >= "2.5" else "torch.distributed._tensor"

#: The most placements of one operator's inputs that are tried.
MOST = 16
TOLERANCE = 1e-4
#: How DTensor says that it lacks an operator, or can't run one without moving its input.
_REFUSAL = re.compile(
    "does not have a sharding strategy|without redistribution|requires? redistribution"
    "|[Pp]lease redistribute|in-place operations that require placement changes"
    "|cannot be evenly sharded|from one partial type"
)
_COMBINED = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def local_part(full: torch.Tensor, devices: DeviceMesh, placements: Sequence[Any]) -> torch.Tensor:
    """This rank's shard, worked out without DTensor."""
    coordinate = devices.get_coordinate() or ()
    for index, parts, placement in zip(coordinate, devices.mesh.shape, placements, strict=True):
        if placement.is_shard():
            length = full.size(placement.dim)
            step = -(-length // parts)
            start = min(index * step, length)
            full = full.narrow(placement.dim, start, min(step, length - start))
    return full


def spell(placements: Sequence[Any]) -> str:
    def one(placement: Any) -> str:
        if placement.is_partial():
            return f"Partial({placement.reduce_op})"
        return f"Shard({placement.dim})" if placement.is_shard() else "Replicate"

    return "/".join(map(one, placements))


class OperatorCheck:
    """`shards` is "even", "uneven", or "partial" for inputs that are yet to be reduced."""

    def __init__(self, rank: Rank, devices: DeviceMesh, shards: str) -> None:
        self._rank, self._devices, self._partial = rank, devices, shards == "partial"
        self._dt: Any = importlib.import_module(DTENSOR)
        # One short of a multiple leaves the last shard shorter, and none empty.
        self._sizes = {
            letter: multiple * rank.world_size - (shards == "uneven")
            for multiple, letter in enumerate("abc", start=2)
        }

    def run(self, variations: Variations, name: str, operator: Operator, backward: bool) -> None:
        """With `backward`, the inputs' gradients are checked as well as the results."""
        shapes, function = operator
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._rank.seed} {name}".encode()))
        inputs = [self._draw(shape, generator) for shape in shapes.split()]
        expected = _evaluate(function, inputs, backward, lambda weights: weights)
        layouts, refused = self._layouts(inputs, backward), 0
        for layout in layouts:
            pairs = list(zip(inputs, layout, strict=True))
            described = (f"{spell(places)} of {'x'.join(map(str, t.shape))}" for t, places in pairs)
            with variations.attempt(name, " and ".join(described)):
                try:
                    placed = [self._place(tensor, places) for tensor, places in pairs]
                    actual = _evaluate(function, placed, backward, self._replicate)
                except (RuntimeError, ValueError, AssertionError) as error:
                    if not _REFUSAL.search(f"{error} {error.__cause__}"):
                        raise
                    refused += 1
                    continue
                # Every rank does all of its communication before any of them can raise.
                problems = [
                    self._problem(what, actual.get(what), t) for what, t in expected.items()
                ]
                if problem := next(filter(None, problems), None):
                    raise WrongResult(problem, culprits=[])
        if refused:
            self._rank.label(f"DTensor refuses {name} in {refused} of {len(layouts)} placements")

    def _draw(self, shape: str, generator: torch.Generator) -> torch.Tensor:
        letters, _, limit = shape.partition("<")
        sizes = torch.Size(self._sizes[letter] for letter in letters)
        if limit:
            # Every value is about as common as any other, whatever the seed.
            return (
                torch.randperm(sizes.numel(), generator=generator).view(sizes) % self._sizes[limit]
            )
        # Distinct, so that a maximum has one place; no whole numbers; and exact in any sum.
        steps = torch.randperm(sizes.numel(), generator=generator).view(sizes)
        return (2 * steps - sizes.numel() // 2 * 2 + 1) / 2 ** (sizes.numel().bit_length() - 2)

    def _layouts(self, inputs: Sequence[torch.Tensor], backward: bool) -> list[tuple[Any, ...]]:
        dt, choices = self._dt, []
        for tensor in inputs:
            places = [dt.Replicate(), *map(dt.Shard, range(tensor.ndim))]
            if self._partial and tensor.is_floating_point():
                places[2:] = map(dt.Partial, ["sum"] if backward else ["sum", "avg", "max"])
            choices.append(list(itertools.product(places, repeat=self._devices.ndim)))
        layouts = list(itertools.product(*choices))
        if self._partial:
            layouts = [one for one in layouts if any(p.is_partial() for own in one for p in own)]
        # The same sample for every seed, so that a stack's bugs always show alike.
        return layouts if len(layouts) <= MOST else random.Random(0).sample(layouts, MOST)

    def _replicate(self, full: torch.Tensor) -> Any:
        return self._place(full, [self._dt.Replicate()] * self._devices.ndim)

    def _place(self, full: torch.Tensor, places: Sequence[Any]) -> Any:
        local = local_part(full, self._devices, places).contiguous()
        for dimension, place in enumerate(places):
            if place.is_partial():
                index, size = self._devices.get_local_rank(dimension), self._devices.size(dimension)
                # Each element is one rank's to supply. The others hold a value that must not show.
                mine = torch.arange(local.numel()).view(local.shape) % size == index
                local = {
                    "sum": torch.where(mine, local - 3 * (size - 1), 3),
                    "avg": local + torch.where(mine, 1 - size, 1),
                    "max": torch.where(mine, local, local - 3),
                }[place.reduce_op]
        local = local.to(self._rank.device, copy=True)
        return self._dt.DTensor.from_local(
            local, self._devices, places, run_check=False, shape=full.shape, stride=full.stride()
        )

    def _problem(self, what: str, tensor: Any, expected: torch.Tensor) -> str | None:
        where = f"{what} on rank {self._rank.index}"
        if not isinstance(tensor, self._dt.DTensor):
            return f"{where} is {'missing' if tensor is None else 'no DTensor'}"
        if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
            return f"{where} is {_kind(tensor)}, not {_kind(expected)}"
        actual, expected = self._comparable(tensor.detach(), expected)
        if actual.numel() == expected.numel() == 0:  # Releases differ on an empty shard's shape.
            return None
        if actual.shape != expected.shape:
            return f"{where} has a shard of {_kind(actual)}, not {_kind(expected)}"
        # The inputs are about 1 in size, and so is the rounding of a result that cancels.
        scale = max(float(expected.double().abs().max()), 1.0)
        error = float((actual.double() - expected.double()).abs().max()) / scale
        if error <= TOLERANCE:
            return None
        return f"{where} has error {error:.3g}, over the tolerance of {TOLERANCE:.3g}"

    def _comparable(self, tensor: Any, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """By hand if possible, so that a faulty collective isn't taken for the operator."""
        dt = self._dt
        if any(type(p) not in (dt.Replicate, dt.Shard, dt.Partial) for p in tensor.placements):
            return _on_cpu(tensor), expected
        local = _on_cpu(tensor.to_local())
        for dimension, place in enumerate(tensor.placements):
            if place.is_partial():
                parts: list[Any] = [None] * self._devices.size(dimension)
                dist.all_gather_object(parts, local, self._devices.get_group(dimension))
                stacked = torch.stack(parts).double()
                combine: Any = _COMBINED.get(place.reduce_op, torch.prod)
                local = combine(stacked, 0).to(local.dtype)
        return local, local_part(expected, self._devices, tensor.placements)


def _evaluate(function: Any, inputs: Sequence[Any], backward: bool, place: Any) -> dict[str, Any]:
    leaves = [t.detach().requires_grad_(backward and t.is_floating_point()) for t in inputs]
    outputs = function(*leaves)
    if isinstance(outputs, torch.Tensor):
        results = {"the result": outputs}
    else:
        results = {f"result {index}": output for index, output in enumerate(outputs)}
    if differentiable := [output for output in results.values() if output.requires_grad]:
        # Unequal weights, so that a gradient in the wrong place shows.
        weights = [
            torch.arange(t.numel(), dtype=t.dtype).cos().view(t.shape) for t in differentiable
        ]
        torch.autograd.backward(differentiable, [place(weight) for weight in weights])
        for index, leaf in enumerate(leaves):
            if leaf.grad is not None:
                results[f"the gradient of input {index}"] = leaf.grad
    return {what: result.detach() for what, result in results.items()}


def _on_cpu(tensor: Any) -> torch.Tensor:
    gathered = whole(tensor)
    assert gathered is not None
    return gathered.cpu()


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
