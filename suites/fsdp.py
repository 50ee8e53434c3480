"""Sharded data parallelism: FSDP1, FSDP2 and HSDP, with DDP as the control; FP8 by torchao."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from harness import Rank, suite
from harness.training import (
    QUIRK_MIXES,
    AwkwardTraining,
    Fsdp1Trainer,
    Trainer,
    Training,
    check_fp8_ran,
    checkpoint_blocks,
    compiling,
    require_fsdp2,
    require_torch,
    restart_whole,
    shard_blocks,
)

RANKS: list[int | str] = [2, 4, "node", "all"]
STRATEGIES = ["ddp", "fsdp1", "fsdp2", "hsdp"]
LEFT_OUT: dict[str, Any] = {"ranks": []}
MAX_NORM = 0.25
INDUCTOR_POINT = ("fsdp2", "bf16", True, "none")


def is_possible(ranks: int, strategy: str, precision: str) -> bool:
    if strategy == "hsdp" and (ranks < 4 or ranks % 2):
        return False
    return precision != "fp8" or strategy in ("fsdp2", "hsdp")


@suite(
    ranks=RANKS,
    strategy=STRATEGIES,
    precision=["fp32", "bf16", "fp8"],
    recompute=[False, True],
    needs=lambda precision: ["torchao.float8"] if precision == "fp8" else [],
)
@suite.options(
    where=is_possible,
    bench={"precision": ["bf16", "fp8"], "recompute": [False], "model": ["large"]},
)
def fsdp(rank: Rank, strategy: str, precision: str, recompute: bool, model: str = "tiny") -> None:
    """Each strategy trains as one process does, with and without activation checkpointing."""
    if precision == "fp8":
        job, config = in_fp8(rank, partial(Training, rank, model), "tensorwise", all_gather=False)
        job.run(shard_in_fp8(job, config, mesh_for(rank, strategy), recompute=recompute))
        return

    job = Training(rank, model, precision)
    network = job.model()
    if recompute:
        checkpoint_blocks(network)
    job.run(parallelize(job, network, strategy))


def mesh_for(rank: Rank, strategy: str) -> Any:
    return rank.mesh(replicate=2, shard=-1) if strategy == "hsdp" else rank.mesh(shard=-1)


def parallelize(
    job: Training, network: Any, strategy: str, own: dict[str, Any] | None = None, **options: Any
) -> Trainer:
    """`own` are the strategy's own arguments, and `options` the trainer's."""
    if strategy not in STRATEGIES:
        raise ValueError(f"unknown strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    if strategy == "ddp":
        return DdpTrainer(job, network, own, **options)
    if strategy == "fsdp1":
        return Fsdp1Trainer(job, network, own, **options)
    shard_blocks(job, network, mesh_for(job.rank, strategy), **own or {})
    return job.trainer(network, **options)


class DdpTrainer(Trainer):
    def __init__(
        self, job: Training, network: nn.Module, own: dict[str, Any] | None = None, **options: Any
    ) -> None:
        unused = "unused" in getattr(network, "quirks", ())
        model = nn.parallel.DistributedDataParallel(
            network, find_unused_parameters=unused, **own or {}
        )
        optimizer = job.optimizer(network)
        super().__init__(model, optimizer, scheduler=job.scheduler(optimizer), **options)
        self.device, self.dtype = job.rank.device.type, job.dtype

    def forward(self, inputs: Any) -> torch.Tensor:
        with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
            return super().forward(inputs)


@suite(
    ranks=[2, 3, 4],
    strategy=STRATEGIES,
    precision=["fp32", "bf16", "fp16"],
    accumulation=["none", "synced", "deferred"],
    reduce_in=["default", "fp32"],
    optimizer=["foreach", "sgd"],
    clipping=[False, True],
    recompute=[False, True],
    reshard=[True, False],
    resume=[False, True],
    quirks=QUIRK_MIXES,
)
@suite.options(
    where=lambda ranks, strategy, precision, reduce_in, reshard: (
        ranks in ((2, 4) if strategy == "hsdp" else (2, 3))
        and (strategy != "ddp" or reshard)
        and (reduce_in == "default" or (strategy != "ddp" and precision != "fp32"))
    ),
    sample=True,
    together=("strategy", "precision", "accumulation"),
    quick={
        "ranks": [2],
        "strategy": ["ddp", "fsdp1", "fsdp2"],
        "precision": ["bf16"],
        "accumulation": ["deferred"],
        "optimizer": ["sgd"],
        "clipping": [True],
        "reshard": [True],
        "reduce_in": ["default"],
        "recompute": [False],
        "resume": [True],
        "quirks": ["all"],
    },
    bench=LEFT_OUT,
)
def fsdp_features(
    rank: Rank,
    strategy: str,
    precision: str,
    accumulation: str,
    reduce_in: str,
    optimizer: str,
    clipping: bool,
    recompute: bool,
    reshard: bool,
    resume: bool,
    quirks: str,
) -> None:
    """Features in combination train as one process does, through an overflow and a restart."""
    from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    microbatches = 1 if accumulation == "none" else 3
    job = AwkwardTraining(rank, quirks, precision, microbatches=microbatches, optimizer=optimizer)
    reduce_dtype = torch.float32 if reduce_in == "fp32" else None
    own: dict[str, Any] = {}
    if strategy == "fsdp1":
        own["mixed_precision"] = MixedPrecision(job.dtype, reduce_dtype)
        if not reshard:
            own["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
    elif strategy != "ddp":
        own = {"reduce_in": reduce_dtype} | ({} if reshard else {"reshard_after_forward": False})
    scaler = ShardedGradScaler if strategy == "fsdp1" else torch.amp.GradScaler

    def start() -> Trainer:
        network = job.model()
        if recompute:
            checkpoint_blocks(network)
        return parallelize(
            job,
            network,
            strategy,
            own,
            max_norm=MAX_NORM if clipping else None,
            scaler=scaler(device=rank.device.type) if precision == "fp16" else None,
            defer=accumulation == "deferred",
        )

    trainer = start()
    job.check(trainer, steps=2)
    if precision == "fp16":
        network: Any = getattr(trainer.model, "module", trainer.model)
        job.check_overflow(trainer, network.norm)
    if resume:
        trainer = restart_whole(job, trainer, start)
    job.check(trainer, steps=2 if resume else 1)
    job.record_errors()


# name: the strategies that have it, and the torch that brought it
SETTINGS = {
    "bucket-views": (["ddp"], "2.3"),
    "static-graph": (["ddp"], "2.3"),
    "compression-hook": (["ddp"], "2.3"),
    "no-shard": (["fsdp1"], "2.3"),
    "hybrid": (["fsdp1"], "2.3"),
    "prefetch": (["fsdp1", "fsdp2"], "2.6"),
    "offload": (["fsdp2", "hsdp"], "2.6"),
    "by-columns": (["fsdp2", "hsdp"], "2.6"),
    "reshard-to-fewer": (["fsdp2"], "2.6"),
    "keep-after-backward": (["fsdp2", "hsdp"], "2.6"),
    "defer-all-reduce": (["hsdp"], "2.6"),
    "divide-factor": (["fsdp2", "hsdp"], "2.8"),
    "evaluate": (STRATEGIES, "2.3"),
    "fused-optimizer": (["fsdp2"], "2.6"),
}


def has_setting(ranks: int, setting: str, strategy: str, precision: str, quirks: str) -> bool:
    is_2d = strategy == "hsdp" or setting in ("hybrid", "reshard-to-fewer")
    return (
        strategy in SETTINGS[setting][0]
        and ranks == (4 if is_2d else 2)
        and (setting != "compression-hook" or precision == "bf16")
        and (setting != "static-graph" or quirks == "none")
    )


@suite(
    ranks=[2, 4],
    setting=list(SETTINGS),
    strategy=STRATEGIES,
    precision=["fp32", "bf16"],
    quirks=["none", "all"],
)
@suite.options(
    where=has_setting,
    sample=True,
    quick=LEFT_OUT,
    bench=LEFT_OUT,
)
def fsdp_settings(rank: Rank, setting: str, strategy: str, precision: str, quirks: str) -> None:
    """Each strategy's other switches change how gradients travel, and never what they come to."""
    require_torch(rank, setting, SETTINGS[setting][1])
    optimizer = "fused" if setting == "fused-optimizer" else "sgd"
    job = AwkwardTraining(rank, quirks, precision, microbatches=3, optimizer=optimizer)
    network = job.model()
    # NCCL can't reduce a norm that is on the host.
    max_norm = None if setting == "offload" else MAX_NORM
    own = arguments_for(rank, setting, strategy)
    trainer = parallelize(job, network, strategy, own, max_norm=max_norm)
    switch_on(job, trainer, setting)
    job.check(trainer)
    job.record_errors()


def arguments_for(rank: Rank, setting: str, strategy: str) -> dict[str, Any]:
    from torch.distributed import fsdp
    from torch.distributed._tensor import Shard

    if setting == "bucket-views":
        return {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.05}
    if setting == "static-graph":
        return {"static_graph": True}
    if setting == "no-shard":
        return {"sharding_strategy": fsdp.ShardingStrategy.NO_SHARD}
    if setting == "hybrid":
        mesh = mesh_for(rank, "hsdp")
        return {"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    if setting == "prefetch" and strategy == "fsdp1":
        return {"forward_prefetch": True, "limit_all_gathers": False}
    if setting == "offload":
        return {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=rank.device.type == "cuda")}
    if setting == "by-columns":  # Only rows may be sharded unevenly.
        return {"shard_placement_fn": lambda p: Shard(int(p.ndim == 2 and p.shape[1] % 8 == 0))}
    return {"reshard_after_forward": 2} if setting == "reshard-to-fewer" else {}


def switch_on(job: Training, trainer: Any, setting: str) -> None:
    model = trainer.model
    sharded = [module for module in model.modules() if hasattr(module, "set_is_last_backward")]
    forward, backward = trainer.forward, trainer.backward

    def evaluate_first(inputs: Any) -> Any:
        with torch.no_grad():
            forward(inputs)
        return forward(inputs)

    def only_at_the_end(switch: Callable[[bool], None], loss: Any, index: int, count: int) -> None:
        switch(index + 1 == count)
        backward(loss, index, count)

    if setting == "compression-hook":
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif setting == "prefetch" and sharded:
        model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:]))
        model.blocks[-1].set_modules_to_backward_prefetch(list(model.blocks[:-1]))
    elif setting == "keep-after-backward":
        trainer.backward = partial(only_at_the_end, model.set_reshard_after_backward)
    elif setting == "defer-all-reduce":
        trainer.backward = partial(only_at_the_end, model.set_requires_all_reduce)
    elif setting == "divide-factor":  # FSDP divides by the count of microbatches too.
        for module in sharded:
            module.set_gradient_divide_factor(float(job.rank.world_size * job.microbatches))
            module.set_force_sum_reduction_for_comms(job.rank.backend == "gloo")
        trainer.backward = lambda loss, index, count: loss.backward()
    elif setting == "evaluate":
        trainer.forward = evaluate_first


@suite(
    strategy=["ddp", "fsdp1", "fsdp2"],
    backend=["aot_eager", "inductor"],
    precision=["fp32", "bf16"],
    recompute=[False, True],
    quirks=["none", "all"],
)
@suite.options(
    # Inductor takes many times as long, and so do shapes that change in a whole model.
    where=lambda strategy, backend, precision, recompute, quirks: (
        (strategy, precision, recompute, quirks) == INDUCTOR_POINT
        or (backend == "aot_eager" and (strategy == "fsdp2" or quirks == "none"))
    ),
    sample=True,
    quick=LEFT_OUT,
    bench=LEFT_OUT,
)
def fsdp_compile(
    rank: Rank, strategy: str, backend: str, precision: str, recompute: bool, quirks: str
) -> None:
    """A compiled model trains as one process does, with accumulation and clipping."""
    # The compiler cuts the graph where DDP's buckets end, and takes none under 1 MB.
    model = "small" if strategy == "ddp" else "tiny"
    job = AwkwardTraining(rank, quirks, precision, model=model, microbatches=2)
    network = job.model()
    if recompute:
        checkpoint_blocks(network)
    with compiling(job, backend):
        if strategy == "fsdp2":
            for block in network.blocks:
                block.compile(backend=backend)
        own = {"bucket_cap_mb": 1} if strategy == "ddp" else None
        trainer = parallelize(job, network, strategy, own, max_norm=MAX_NORM)
        if strategy != "fsdp2":
            trainer.model.compile(backend=backend)
        job.check(trainer)
    job.record_errors()


def can_gather(recipe: str, fp8_all_gather: bool) -> bool:
    """torchao can gather only weights that have a single scale."""
    return recipe == "tensorwise" or not fp8_all_gather


@suite(
    ranks=RANKS,
    recipe=["tensorwise", "rowwise"],
    fp8_all_gather=[False, True],
    needs=["torchao.float8"],
)
@suite.options(
    where=can_gather,
    bench={"model": ["large"]},
)
def fsdp_fp8(rank: Rank, recipe: str, fp8_all_gather: bool, model: str = "tiny") -> None:
    """FSDP2 with each FP8 recipe, gathering the weights in bf16 or in FP8."""
    # FP8 all-gather needs even shards, and every preset's rows divide by 64.
    shards = math.gcd(rank.world_size, 64) if fp8_all_gather else rank.world_size
    if shards == rank.world_size:
        mesh = rank.mesh(shard=-1)
    elif shards > 1:
        mesh = rank.mesh(replicate=-1, shard=shards)
    else:
        rank.skip(f"FP8 all-gather needs even shards, which {rank.world_size} ranks can't give")
    job, config = in_fp8(rank, partial(Training, rank, model), recipe, all_gather=fp8_all_gather)
    job.run(shard_in_fp8(job, config, mesh))


@suite(
    recipe=["tensorwise", "rowwise"],
    fp8_all_gather=[False, True],
    accumulation=["none", "deferred"],
    recompute=[False, True],
    resume=[False, True],
    quirks=["none", "frozen+ragged", "all"],
    needs=["torchao.float8"],
)
@suite.options(
    where=can_gather,
    sample=True,
    quick={
        "recipe": ["tensorwise"],
        "fp8_all_gather": [True],
        "accumulation": ["none"],
        "recompute": [False],
        "resume": [False],
        "quirks": ["all"],
    },
    bench=LEFT_OUT,
)
def fsdp_fp8_features(
    rank: Rank,
    recipe: str,
    fp8_all_gather: bool,
    accumulation: str,
    recompute: bool,
    resume: bool,
    quirks: str,
) -> None:
    """FP8 with awkward models, accumulation, clipping and a restart."""
    microbatches = 1 if accumulation == "none" else 2
    make_job = partial(AwkwardTraining, rank, quirks, microbatches=microbatches)
    job, config = in_fp8(rank, make_job, recipe, all_gather=fp8_all_gather)
    start = partial(
        shard_in_fp8,
        job,
        config,
        rank.mesh(shard=-1),
        recompute=recompute,
        max_norm=MAX_NORM,
        defer=accumulation == "deferred",
    )
    trainer = start()
    job.check(trainer, steps=2)
    if resume:
        trainer = restart_whole(job, trainer, start)
        precompute_scales(trainer.model)
        job.check(trainer, steps=1)
    job.record_errors()


def in_fp8(
    rank: Rank, make_job: Callable[..., Training], recipe: str, *, all_gather: bool
) -> tuple[Training, Any]:
    """A job with a twin that rounds as the recipe does, and torchao's config for the run."""
    from torchao import float8

    require_fsdp2(rank)
    if not hasattr(float8.Float8LinearConfig, "from_recipe_name"):
        rank.skip("this torchao is too old to have FP8 recipes")
    emulated = not has_fp8_hardware(rank, recipe)
    if emulated:
        rank.label("fp8 emulated")
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=emulated)

    def twin(network: Any) -> nn.Module:
        network.to(torch.bfloat16)
        if all_gather:  # Those weights go from float32 to FP8 without passing through bf16.
            for layer in linear_layers(network):
                layer.weight.data = layer.weight.data.float()
        float8.convert_to_float8_training(network.blocks, config=config)
        return network

    job = make_job(precision="fp8", twin=twin)
    return job, replace(config, enable_fsdp_float8_all_gather=all_gather)


def shard_in_fp8(
    job: Training, config: Any, mesh: Any, *, recompute: bool = False, **options: Any
) -> Trainer:
    from torchao import float8

    all_gather = config.enable_fsdp_float8_all_gather
    network = job.model()
    float8.convert_to_float8_training(network.blocks, config=config)
    layers = linear_layers(network)
    if recompute:
        checkpoint_blocks(network)
    shard_blocks(job, network, mesh)
    check_fp8_ran(job, network, layers, emulated=config.emulate, gathered_in_fp8=all_gather)

    trainer = job.trainer(network, **options)
    if all_gather:
        trainer.optimizer.register_step_post_hook(lambda *_: precompute_scales(network))
    return trainer


def precompute_scales(network: nn.Module) -> None:
    """Due whenever weights that are gathered in FP8 have changed."""
    from torchao import float8

    float8.precompute_float8_dynamic_scale_for_fsdp(network)


def has_fp8_hardware(rank: Rank, recipe: str) -> bool:
    if rank.device.type != "cuda":
        return False
    return torch.cuda.get_device_capability() >= ((8, 9) if recipe == "tensorwise" else (9, 0))


def linear_layers(network: Any) -> list[nn.Linear]:
    """Those of the blocks. The output layer stays in bf16, as is usual."""
    return [layer for layer in network.blocks.modules() if isinstance(layer, nn.Linear)]
