"""DTensor on 1-D and 2-D meshes: redistribution, operators, uneven shards, and a clean exit."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness import Rank, WrongResult, suite
from harness.training import Comparison, require_torch, whole
from harness.training.operators import FAMILIES
from harness.training.placements import DTENSOR, OperatorCheck, local_part, spell
from harness.training.updates import expect_equal
from harness.training.variations import Variations

COMMON = [name for name in FAMILIES if name not in ("cumulative", "distances", "assignment")]


@suite(ranks=[2, 3, 4, "node", "all"], mesh=["1d", "2d"], shards=["even", "uneven"])
@suite.options(
    where=lambda ranks, mesh: mesh == "1d" or (ranks >= 4 and ranks % 2 == 0),
    quick={"ranks": [2, "all"]},
    bench={"ranks": []},
)
def redistribute(rank: Rank, mesh: str, shards: str) -> None:
    """From every placement to every other, each rank ends with exactly its own elements."""
    dt: Any = importlib.import_module(DTENSOR)
    devices, size = make_mesh(rank, mesh), rank.world_size
    # With one row more than there are ranks, the last ranks hold none.
    shape = (2 * size, 3 * size) if shards == "even" else (size + 1, 2 * size + 1)
    full = torch.arange(1.0, shape[0] * shape[1] + 1, device=rank.device).view(shape)
    choices = [dt.Replicate(), dt.Shard(0), dt.Shard(1)]
    layouts = list(itertools.product(choices, repeat=devices.ndim))

    def check(when: str, tensor: Any) -> None:
        comparison = Comparison(rank, when)
        for target in layouts:
            with rank.phase(f"{when} to {spell(target)}"):
                local = whole(tensor.redistribute(devices, target).to_local())
            assert local is not None
            expected = local_part(full, devices, target)
            # Releases differ on the shape of an empty shard.
            if expected.numel() == 0:
                local, expected = local.flatten(), expected.flatten()
            comparison.add(f"the shard for {spell(target)}", local, expected)
        comparison.add("the full tensor", whole(tensor), full)
        comparison.settle()

    for source in layouts:
        # Only rank 0's values may count.
        tensor = dt.distribute_tensor(full * (rank.index + 1), devices, source)
        check(f"from {spell(source)}", tensor)

    # Each element is one rank's to supply.
    addend = torch.where(full % size == rank.index, full, 0)
    partial = getattr(dt, "Partial", None) or dt.placement_types._Partial
    check("from partial sums", dt.DTensor.from_local(addend, devices, [partial()] * devices.ndim))
    rank.measure("full_tensor", lambda: whole(tensor))


@suite(ranks=[2, 3, 4], shards=["even", "uneven", "empty"])
@suite.options(quick={"ranks": [2]}, bench={"ranks": []})
def redistribute_backward(rank: Rank, shards: str) -> None:
    """A gradient comes back through any redistribution to the shard that it belongs to."""
    dt: Any = importlib.import_module(DTENSOR)
    devices, size = make_mesh(rank, "2d" if rank.world_size == 4 else "1d"), rank.world_size
    shape = {"even": (size, 2 * size), "uneven": (2 * size - 1, 3 * size - 1), "empty": (1, size)}
    full = torch.arange(1.0, math.prod(shape[shards]) + 1, device=rank.device).view(shape[shards])
    choices = [dt.Replicate(), dt.Shard(0), dt.Shard(1)]
    layouts = list(itertools.product(choices, repeat=devices.ndim))
    with Variations(rank) as variations:
        for source, target in itertools.product(layouts, repeat=2):
            with variations.attempt("redistribute", f"{spell(source)} to {spell(target)}"):
                tensor = dt.distribute_tensor(full, devices, source).requires_grad_()
                moved = tensor.redistribute(devices, target)
                (moved.full_tensor() * full).sum().backward()
                expect_equal("the gradient", tensor.grad.full_tensor().tolist(), full.tolist())


@suite(
    ranks=[2, 4],
    family=list(FAMILIES),
    shards=["even", "uneven", "partial"],
    backward=[False, True],
)
@suite.options(
    where=lambda ranks, shards, backward: ranks == 2 or (shards == "uneven" and not backward),
    quick={"ranks": [2], "family": COMMON, "shards": ["uneven"], "backward": [False]},
    bench={"ranks": []},
)
def operators(rank: Rank, family: str, shards: str, backward: bool) -> None:
    """However its inputs are placed, an operator gives what it gives on plain tensors."""
    require_torch(rank, "DTensor's public interface", "2.5")
    check = OperatorCheck(rank, make_mesh(rank, "2d" if rank.world_size > 3 else "1d"), shards)
    with Variations(rank) as variations:
        for name, operator in FAMILIES[family].items():
            check.run(variations, name, operator, backward)


@suite(ranks=[4, "node", "all"], mesh=["1d", "2d"], device_id=[False, True])
@suite.options(
    # A forked rank would hide a crash in the destructors of what the server had imported.
    start="fresh",
    device_id=lambda device_id: device_id,
    quick={"ranks": ["node"], "mesh": ["2d"], "device_id": [True]},
    bench={"ranks": []},
)
def mesh_exit(rank: Rank, mesh: str, device_id: bool) -> None:
    """A script that makes a DTensor and draws it gets through barrier, destroy and exit."""
    if device_id and rank.backend != "nccl":
        rank.label("device_id= not passed: it is for NCCL")
    create_and_draw(rank, make_mesh(rank, mesh))
    rank.phase("teardown")
    dist.barrier()  # As scripts call it: NCCL takes the device from device_id=, or guesses.
    dist.destroy_process_group()


def create_and_draw(rank: Rank, devices: DeviceMesh) -> None:
    """No collective is made on the mesh, so its groups are destroyed without ever being used."""
    dt: Any = importlib.import_module(DTENSOR)
    shape = (2 * rank.world_size, 2 * rank.world_size)
    placements = [dt.Shard(dim) for dim in range(devices.ndim)]
    tensor = dt.full(shape, 1.25, device_mesh=devices, placements=placements)
    expected = local_part(torch.full(shape, 1.25, device=rank.device), devices, placements)
    torch.testing.assert_close(tensor.to_local(), expected, rtol=0, atol=0)

    if importlib.util.find_spec("tabulate") is None:
        rank.label("visualize_sharding not run: it needs tabulate")
        return
    debug = "debug" if torch.__version__ >= "2.5" else "debug.visualize_sharding"
    with rank.phase("visualize_sharding"), contextlib.redirect_stdout(io.StringIO()) as drawn:
        importlib.import_module(f"{DTENSOR}.{debug}").visualize_sharding(tensor)
    print(drawn.getvalue())
    if rank.index == 0 and drawn.getvalue().count(f"{rank.device.type}:") != rank.world_size:
        message = f"visualize_sharding didn't draw {rank.world_size} shards:\n{drawn.getvalue()}"
        raise WrongResult(message, culprits=[])


def make_mesh(rank: Rank, mesh: str) -> DeviceMesh:
    with rank.phase("mesh"):
        if mesh == "1d":
            return rank.mesh(dp=-1)
        return rank.mesh(dp=1 if rank.world_size % 2 else 2, tp=-1)
