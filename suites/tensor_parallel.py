"""PyTorch tensor parallelism, alone and with FSDP2 across the remaining ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import Rank, suite
from harness.training import (
    QUIRK_MIXES,
    AwkwardTraining,
    Batch,
    Loss,
    Preset,
    Section,
    Trainer,
    Training,
    Transformer,
    check_close,
    checkpoint_blocks,
    compiling,
    require_torch,
    restart_whole,
    shard_blocks,
    split_blocks,
    whole,
)
from harness.training.trainer import by_mesh

LEFT_OUT: dict[str, Any] = {"ranks": []}
MAX_NORM = 0.25


@suite(
    ranks=[2, 4, "node", "all"],
    tp=[2, 4, 8],
    sequence_parallel=[False, True],
    fused_qkv=[False, True],
    precision=["fp32", "bf16"],
)
@suite.options(
    where=lambda ranks, tp: ranks % tp == 0,
    bench={"fused_qkv": [True], "precision": ["bf16"], "model": ["large"]},
)
def tensor_parallel(
    rank: Rank,
    tp: int,
    sequence_parallel: bool,
    fused_qkv: bool,
    precision: str,
    model: str = "tiny",
) -> None:
    """A model split over `tp` ranks, and replicated over the rest, trains as one process does."""
    mesh = rank.mesh(dp=-1, tp=tp)
    build = partial(Transformer, fused_qkv=fused_qkv)
    job = Training(rank, model, precision, data=mesh["dp"].get_group(), build=build)
    network = job.model()
    split_blocks(network, mesh["tp"], sequence_parallel=sequence_parallel)
    # FSDP2 also supplies the mixed precision, so bf16 needs it even with one replica.
    if mesh["dp"].size() > 1 or precision != "fp32":
        shard_blocks(job, network, mesh["dp"])
    job.run(network)


@suite(
    ranks=[2, 4],
    sequence_parallel=[False, True],
    loss_parallel=[False, True],
    precision=["fp32", "bf16"],
    accumulation=[1, 2],
    optimizer=["foreach", "sgd"],
    clipping=[False, True],
    recompute=[False, True],
    resume=[False, True],
    quirks=QUIRK_MIXES,
)
@suite.options(
    sample=True,
    quick={
        "ranks": [2],
        "sequence_parallel": [True],
        "precision": ["fp32"],
        "accumulation": [2],
        "optimizer": ["sgd"],
        "clipping": [True],
        "recompute": [False],
        "resume": [False],
        "loss_parallel": [True],
        "quirks": ["all"],
    },
    bench=LEFT_OUT,
)
def tensor_parallel_features(
    rank: Rank,
    sequence_parallel: bool,
    loss_parallel: bool,
    precision: str,
    accumulation: int,
    optimizer: str,
    clipping: bool,
    recompute: bool,
    resume: bool,
    quirks: str,
) -> None:
    """Features in combination train as one process does, alone and with FSDP2."""
    mesh = rank.mesh(dp=-1, tp=2)
    data = mesh["dp"].get_group()
    job = AwkwardTraining(
        rank, quirks, precision, data=data, microbatches=accumulation, optimizer=optimizer
    )

    def start() -> Trainer:
        network = job.model()
        split_blocks(network, mesh["tp"], sequence_parallel=sequence_parallel)
        network.freeze()  # After the split. tensor_parallel_frozen has the other order.
        if recompute:
            checkpoint_blocks(network)
        if mesh["dp"].size() > 1 or precision != "fp32":
            shard_blocks(job, network, mesh["dp"])
        max_norm = MAX_NORM if clipping else None
        if loss_parallel:
            return LossParallelTrainer(job, network, mesh["tp"], max_norm)
        return job.trainer(network, max_norm=max_norm)

    trainer = start()
    job.check(trainer, steps=2)
    if resume:
        trainer = restart_whole(job, trainer, start)
    job.check(trainer, steps=1)
    job.record_errors()


@suite(sequence_parallel=[False, True])
@suite.options(quick={"sequence_parallel": [False]}, bench=LEFT_OUT)
def tensor_parallel_frozen(rank: Rank, sequence_parallel: bool) -> None:
    """What was frozen before the split stays frozen."""
    mesh = rank.mesh(dp=-1, tp=2)
    job = AwkwardTraining(rank, "frozen", data=mesh["dp"].get_group())
    network = job.model()
    split_blocks(network, mesh["tp"], sequence_parallel=sequence_parallel)
    if mesh["dp"].size() > 1:
        shard_blocks(job, network, mesh["dp"])
    job.check(job.trainer(network), steps=1)


class LossParallelTrainer(Trainer):
    """Each rank works out the cross-entropy from its own part of the vocabulary."""

    def __init__(self, job: Training, network: Any, mesh: Any, max_norm: float | None) -> None:
        optimizer = job.optimizer(network)
        super().__init__(network, optimizer, scheduler=job.scheduler(optimizer), max_norm=max_norm)
        self.mesh = mesh

    def forward_backward(
        self, batches: Sequence[Batch], loss: Loss, section: Section
    ) -> torch.Tensor:
        from torch.distributed._tensor import DTensor, Replicate, Shard
        from torch.distributed.tensor.parallel import loss_parallel

        def in_parts(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            whole = DTensor.from_local(logits, self.mesh, [Replicate()], run_check=False)
            value: Any = loss(whole.redistribute(placements=[Shard(2)]), targets)
            return value.to_local()

        with loss_parallel():
            return super().forward_backward(batches, in_parts, section)


@suite(
    ranks=[2, 4], sequence_parallel=[False, True], precision=["fp32", "bf16"], wait=[True, False]
)
@suite.options(
    where=lambda ranks, precision, wait: wait or (ranks, precision) == (2, "fp32"),
    quick=LEFT_OUT,
    bench=LEFT_OUT,
)
def tensor_parallel_compile(
    rank: Rank, sequence_parallel: bool, precision: str, wait: bool, backend: str = "aot_eager"
) -> None:
    """Compiled blocks, with their collectives in the graph, train as one process does.

    Without `wait`, the first block is given a tensor whose collective is still under way.
    """
    mesh = rank.mesh(dp=-1, tp=2)
    job = AwkwardTraining(rank, "none", precision, data=mesh["dp"].get_group())
    network = job.model()
    split_blocks(network, mesh["tp"], sequence_parallel=sequence_parallel)
    if wait:
        network.embedding.register_forward_hook(lambda _, inputs, output: output.clone())
    with compiling(job, backend):
        for block in network.blocks:
            block.compile(backend=backend)
        if mesh["dp"].size() > 1 or precision != "fp32":
            shard_blocks(job, network, mesh["dp"])
        job.check(job.trainer(network, max_norm=MAX_NORM), steps=2)
    job.record_errors()


@suite(ranks=[4, 8], precision=["fp32", "bf16"], quirks=["none", "all"])
@suite.options(quick=LEFT_OUT, bench=LEFT_OUT)
def three_dimensions(rank: Rank, precision: str, quirks: str) -> None:
    """Replicas of shards of split layers, with accumulation and clipping. Shards need 8 ranks."""
    require_torch(rank, "HSDP with tensor parallelism", "2.6")
    mesh = rank.mesh(replicate=2, shard=-1, tp=2)
    data = rank.mesh(dp=-1, tp=2)["dp"].get_group()
    job = AwkwardTraining(rank, quirks, precision, data=data, microbatches=2)
    network = job.model()
    split_blocks(network, mesh["tp"], sequence_parallel=True)
    network.freeze()  # After the split. tensor_parallel_frozen has the other order.
    shard_blocks(job, network, mesh["replicate", "shard"])
    job.check(job.trainer(network, max_norm=MAX_NORM), steps=2)
    job.record_errors()


@suite(ranks=[2, 4], layout=["fsdp2", "tp", "sequence"], norm=["1", "2", "3", "inf", "value"])
@suite.options(
    # torch refuses to clamp the partial sums that sequence parallelism leaves.
    where=lambda ranks, layout, norm: (
        norm in ("2", "inf") or (ranks == 2 and (layout, norm) != ("sequence", "value"))
    ),
    quick={"ranks": [2], "layout": ["sequence"], "norm": ["inf"]},
    bench=LEFT_OUT,
)
def tensor_parallel_clipping(rank: Rank, layout: str, norm: str) -> None:
    """Shards of unequal size are clipped as whole gradients are. Four ranks add a dimension."""
    mesh = rank.mesh(dp=-1, tp=2)
    job = Training(rank, build=odd_vocabulary, data=mesh["dp"].get_group())
    network = job.model()
    if layout != "fsdp2":
        split_blocks(network, mesh["tp"], sequence_parallel=layout == "sequence")
    if layout == "fsdp2" or mesh["dp"].size() > 1:
        shard_blocks(job, network, mesh if layout == "fsdp2" else mesh["dp"])
    tokens, targets = job.sample_batch()
    # torch clips the tensors of one mesh at a time.
    split = max(by_mesh(network.parameters()), key=lambda group: sum(p.numel() for p in group))
    names = {parameter: name for name, parameter in network.named_parameters()}

    def clipped(parameters: list[Any], foreach: bool) -> dict[str, Any]:
        found = {}
        if norm == "value":
            torch.nn.utils.clip_grad_value_(parameters, 0.01, foreach=foreach)
        else:
            total = torch.nn.utils.clip_grad_norm_(parameters, 0.01, float(norm), foreach=foreach)
            found["gradient norm"] = whole(total)
        pairs = zip(split, parameters, strict=True)
        return found | {f"gradient of {names[named]}": whole(p.grad) for named, p in pairs}

    for foreach in (False, True):
        rank.phase("backward")
        network.zero_grad()
        job.loss(network(tokens), targets).backward()
        rank.phase("check")
        plain = [torch.zeros(p.shape, device=rank.device) for p in split]
        for copy, parameter in zip(plain, split, strict=True):
            copy.grad = parameter.grad.full_tensor().clone()
        expected = clipped(plain, foreach=False)
        check_close(rank, clipped(split, foreach), expected, 1e-4, f"clipped with {foreach=}")


def odd_vocabulary(preset: Preset) -> Transformer:
    return Transformer(replace(preset, vocabulary=preset.vocabulary + 3))
