"""Spreads the built-in transformer over a device mesh, as PyTorch's tutorials do."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from harness.rank.outcome import WrongResult
from harness.training.awkward import AwkwardTransformer, HalfLinear
from harness.training.features import require_fsdp2, require_torch
from harness.training.job import Training
from harness.training.model import Transformer


def shard_blocks(
    job: Training,
    model: Transformer,
    mesh: DeviceMesh,
    reduce_in: torch.dtype | None = torch.float32,
    **options: Any,
) -> None:
    """FSDP2, one group for each block, in the job's precision. A 2-D mesh gives HSDP.

    `options` go to `fully_shard`.
    """
    require_fsdp2(job.rank)
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=job.dtype, reduce_dtype=reduce_in)
    # A group's parameters must all be of one type.
    apart = [module for module in model.children() if isinstance(module, HalfLinear)]
    for module in (*model.blocks, *apart, model):
        try:
            fully_shard(module, mesh=mesh, mp_policy=policy, **options)
        except NotImplementedError as error:
            if "uneven sharding" not in str(error):
                raise
            job.rank.skip(f"torch {torch.__version__}: {error}")


def split_blocks(model: Transformer, mesh: DeviceMesh, *, sequence_parallel: bool = False) -> None:
    """Megatron's tensor parallelism: columns, then rows, in attention and in the MLP."""
    from torch.distributed._tensor import Replicate, Shard  # Public only from torch 2.5.
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        SequenceParallel,
        parallelize_module,
    )

    heads = model.preset.heads
    if heads % mesh.size():
        raise ValueError(f"{heads} attention heads are not divisible by tp={mesh.size()}")
    # How activations are held between the layers.
    between = Shard(1) if sequence_parallel else Replicate()
    plan: dict[str, Any] = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    norms = ["norm"]
    for index in range(len(model.blocks)):
        block = f"blocks.{index}"
        for name in ["qkv"] if model.fused_qkv else ["q", "k", "v"]:
            plan[f"{block}.attention.{name}"] = ColwiseParallel()
        plan[f"{block}.attention.out"] = RowwiseParallel(output_layouts=between)
        plan[f"{block}.up"] = ColwiseParallel(input_layouts=between)
        plan[f"{block}.down"] = RowwiseParallel(output_layouts=between)
        if sequence_parallel:
            plan[f"{block}.attention"] = PrepareModuleInput(
                input_layouts=(between,), desired_input_layouts=(Replicate(),)
            )
        norms += [f"{block}.attention_norm", f"{block}.mlp_norm"]
    if sequence_parallel:
        plan |= {name: SequenceParallel() for name in norms}
    parallelize_module(model, mesh, plan)
    if isinstance(model, AwkwardTransformer):
        model.tie()


def checkpoint_blocks(model: Any) -> None:
    """Each block recomputes its activations in the backward pass."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)


@contextlib.contextmanager
def compiling(job: Training, backend: str) -> Iterator[None]:
    """Around training that uses torch.compile, which falls back to eager mode without a word."""
    import torch._dynamo

    require_torch(job.rank, "torch.compile with parallelism", "2.6")
    if backend == "inductor" and not shutil.which(os.environ.get("CXX", "g++")):
        job.rank.skip("inductor needs a C++ compiler")
    # An earlier case's graphs would count towards the limit on recompilation.
    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    yield
    if counts["unique_graphs"] == before:
        raise WrongResult("torch.compile is off: it captured no graph")
