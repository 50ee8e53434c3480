"""DeepSpeed ZeRO: every stage with each feature, alone and in combination."""

from __future__ import annotations

import argparse
import contextlib
import copy
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint

from harness import Rank, WrongResult, suite
from harness.training import (
    QUIRK_MIXES,
    AwkwardTraining,
    Batch,
    DeepSpeedTrainer,
    Loss,
    Preset,
    Section,
    Training,
    build_partitioned,
    check_close,
    check_equal,
    save_engine,
    share_files,
    start_deepspeed,
    zero_config,
)
from harness.training.awkward import AwkwardTransformer

RANKS: list[int | str] = [2, 4, "node", "all"]
STAGES = [0, 1, 2, 3]
NEEDS = ["deepspeed"]
LEFT_OUT: dict[str, Any] = {"ranks": []}


@suite(ranks=RANKS, stage=STAGES, precision=["fp32", "bf16", "fp16"], needs=NEEDS)
@suite.options(
    # quick meets fp16 in zero_accumulation and zero_features.
    quick={"precision": ["fp32", "bf16"]},
    bench={"precision": ["bf16"], "model": ["large"]},
)
def zero(rank: Rank, stage: int, precision: str, model: str = "tiny") -> None:
    """Each ZeRO stage trains as one process does."""
    job = Training(rank, model, precision)
    job.run(DeepSpeedTrainer(job, zero_config(job, stage)))


def can_offload(stage: int, offload: str) -> bool:
    return offload == "none" or stage == 3 or (stage > 0 and offload == "optimizer")


@suite(
    ranks=[2, "all"],
    stage=[1, 2, 3],
    offload=["optimizer", "parameters"],
    precision=["fp32", "bf16"],
    needs=NEEDS,
)
@suite.options(
    where=can_offload,
    quick={"ranks": [2], "stage": [2, 3]},
    bench={"ranks": ["all"], "stage": [3], "precision": ["bf16"], "model": ["medium"]},
)
def zero_offload(rank: Rank, stage: int, offload: str, precision: str, model: str = "tiny") -> None:
    """Optimizer state, or that and the parameters, live in host memory."""
    job = Training(rank, model, precision)
    job.run(DeepSpeedTrainer(job, zero_config(job, stage, **offloading(rank, offload))))


def offloading(rank: Rank, offload: str) -> dict[str, Any]:
    sections = {
        "none": [],
        "optimizer": ["offload_optimizer"],
        "parameters": ["offload_optimizer", "offload_param"],
    }
    if offload not in sections:
        raise ValueError(f"unknown offload {offload!r}; choose from {', '.join(sections)}")
    host = {"device": "cpu", "pin_memory": rank.device.type == "cuda"}
    return dict.fromkeys(sections[offload], host)


@suite(ranks=[2, "all"], stage=STAGES, precision=["fp32", "fp16"], needs=NEEDS)
@suite.options(quick={"stage": [1, 2]}, bench=LEFT_OUT)
def zero_accumulation(rank: Rank, stage: int, precision: str) -> None:
    """Gradients that accumulate over microbatches equal those of the whole batch."""
    job = Training(rank, precision=precision, microbatches=3)
    job.run(DeepSpeedTrainer(job, zero_config(job, stage)))


@suite(ranks=[2, "all"], stage=STAGES, precision=["fp32", "bf16"], needs=NEEDS)
@suite.options(quick={"stage": [1, 3]}, bench=LEFT_OUT)
def zero_resume(rank: Rank, stage: int, precision: str) -> None:
    """A new engine picks up the weights and optimizer state that another saved."""
    job = Training(rank, precision=precision)
    first = DeepSpeedTrainer(job, zero_config(job, stage))
    job.check(first, steps=2)

    directory = save_engine(rank, first.engine)

    second = DeepSpeedTrainer(job, zero_config(job, stage))
    second.engine.load_checkpoint(str(directory))
    job.check_restored(second)
    job.run(second, steps=2)


@suite(stage=STAGES, precision=["fp32", "bf16", "fp16"], offload=["none", "optimizer"], needs=NEEDS)
@suite.options(
    where=can_offload,
    quick={"stage": [0], "precision": ["bf16", "fp16"], "offload": ["none"]},
    bench=LEFT_OUT,
)
def zero_uninterrupted(rank: Rank, stage: int, precision: str, offload: str) -> None:
    """A resumed engine goes on as the one that saved does, even where both train wrongly."""
    job = Training(rank, precision=precision)
    config = zero_config(job, stage, **offloading(rank, offload))
    if precision == "fp16":  # Low enough that no step is skipped.
        config["fp16"] = {"enabled": True, "initial_scale_power": 4}

    def train(trainer: DeepSpeedTrainer) -> dict[str, Any]:
        for _ in range(2):
            trainer.forward_backward([job.sample_batch()], job.loss, rank.phase)
            trainer.step()
        return {f"parameter {name}": p.clone() for name, p in trainer.parameters() if p is not None}

    first = DeepSpeedTrainer(job, config)
    train(first)
    directory = save_engine(rank, first.engine)
    second = DeepSpeedTrainer(job, config)
    second.engine.load_checkpoint(str(directory))
    # A GPU's kernels may add up in another order each time, and 16 bits then round otherwise.
    tolerance = 1e-5 if rank.device.type == "cpu" or precision == "fp32" else 5e-3
    check_close(rank, train(second), train(first), tolerance, "two steps after a restart")


def books(trainer: DeepSpeedTrainer) -> dict[str, Any]:
    """What a training loop reads from the engine, and logs."""
    return {
        "global_steps": trainer.engine.global_steps,
        "global_samples": trainer.engine.global_samples,
        "skipped_steps": trainer.engine.skipped_steps,
        "the learning rate": trainer.engine.get_lr(),
        "the loss scale": trainer.loss_scale,
    }


def go_together(
    stage: int, precision: str, offload: str, accumulate_in: str, loss_scale: str, init: bool
) -> bool:
    return (
        can_offload(stage, offload)
        and (accumulate_in == "default" or (stage > 0 and precision != "fp32"))
        and (loss_scale == "default" or precision == "fp16")
        and (stage == 3 or not init)
    )


@suite(
    ranks=[2, 3],
    stage=STAGES,
    precision=["fp32", "bf16", "fp16"],
    offload=["none", "optimizer", "parameters"],
    accumulation=[1, 3],
    accumulate_in=["default", "fp32"],
    optimizer=["adamw", "sgd"],
    clipping=[False, True],
    loss_scale=["default", "static"],
    init=[False, True],
    resume=[False, True],
    buckets=["default", "small"],
    quirks=QUIRK_MIXES,
    needs=NEEDS,
)
@suite.options(
    where=go_together,
    sample=True,
    # These decide which of DeepSpeed's optimizers runs, and where it keeps gradients.
    together=("stage", "precision", "offload", "accumulation", "accumulate_in"),
    # The cases above have one microbatch, and offload parameters.
    quick={
        "ranks": [2],
        "offload": ["none", "optimizer"],
        "accumulation": [3],
        "quirks": ["none", "all"],
    },
    bench=LEFT_OUT,
)
def zero_features(
    rank: Rank,
    stage: int,
    precision: str,
    offload: str,
    accumulation: int,
    accumulate_in: str,
    optimizer: str,
    clipping: bool,
    loss_scale: str,
    init: bool,
    resume: bool,
    buckets: str,
    quirks: str,
) -> None:
    """Features in combination train as one process does, through an overflow and a restart."""
    job = AwkwardTraining(rank, quirks, precision, microbatches=accumulation, optimizer=optimizer)
    zero = {"stage": stage, **offloading(rank, offload)}
    config: dict[str, Any] = {
        "zero_optimization": zero | (SMALL_BUCKETS if buckets == "small" else {}),
        "gradient_clipping": 0.25 if clipping else 0.0,
    }
    if accumulate_in != "default":
        config["data_types"] = {"grad_accum_dtype": accumulate_in}
    if loss_scale == "static":
        config["fp16"] = {"enabled": True, "loss_scale": 1024}

    def start() -> DeepSpeedTrainer:
        return DeepSpeedTrainer(job, config, build_partitioned(job, config) if init else None)

    trainer = start()
    job.check(trainer, steps=2)
    if precision == "fp16":
        skipped = trainer.engine.skipped_steps
        job.check_overflow(trainer, trainer.engine.module.blocks[-1].down)
        check_equal("after an overflow", books(trainer), {"skipped_steps": skipped + 1})
    if resume:
        directory, saved = save_engine(rank, trainer.engine), books(trainer)
        trainer = start()
        trainer.engine.load_checkpoint(str(directory))
        job.check_restored(trainer)
        check_equal("after a restart", books(trainer), saved)
    job.check(trainer, steps=2 if resume else 1)
    job.record_errors()


@suite(stage=STAGES, precision=["bf16", "fp16"], init=[False, True], needs=NEEDS)
@suite.options(
    where=lambda stage, init: stage == 3 or not init,
    quick={"stage": [3], "precision": ["bf16"], "init": [True]},
    bench=LEFT_OUT,
)
def zero_adapters(rank: Rank, stage: int, precision: str, init: bool) -> None:
    """A float32 adapter, added to a frozen 16-bit model as PEFT adds it, is all that trains."""

    def adapted(preset: Preset) -> torch.nn.Module:
        model = AwkwardTransformer(preset, frozenset({"uneven"})).requires_grad_(False)
        model.adapter.requires_grad_(True)
        return model

    job = Training(rank, precision=precision, build=adapted, microbatches=2)
    config = {"zero_optimization": {"stage": stage}}
    whole = job.model()
    adapter = copy.deepcopy(whole.adapter)
    network = build_partitioned(job, config, whole) if init else whole.to(job.dtype)
    network.adapter = adapter
    adapter.register_forward_pre_hook(lambda _, inputs: inputs[0].to(adapter.gain.dtype))
    adapter.register_forward_hook(lambda _, __, output: output.to(job.dtype))
    job.check(DeepSpeedTrainer(job, config, network))
    job.record_errors()


# Smaller than the largest parameter, which then takes a path of its own.
SMALL_BUCKETS = {
    "reduce_bucket_size": 10_000,
    "allgather_bucket_size": 10_000,
    "sub_group_size": 30_000,
    "stage3_prefetch_bucket_size": 10_000,
    "stage3_param_persistence_threshold": 100,
    "stage3_max_live_parameters": 30_000,
    "stage3_max_reuse_distance": 30_000,
}

# name: the stages that have it, keys of `zero_optimization`, and other keys of the config
SETTINGS: dict[str, tuple[list[int], dict[str, Any], dict[str, Any]]] = {
    "overlap": ([1, 2], {"overlap_comm": True}, {}),
    "no-overlap": ([3], {"overlap_comm": False}, {}),
    "not-contiguous": ([1, 2, 3], {"contiguous_gradients": False}, {}),
    "all-reduce": ([1, 2, 3], {"reduce_scatter": False}, {}),
    "reduce-by-rank": ([1, 2], {"use_multi_rank_bucket_allreduce": False}, {}),
    "round-robin": ([1, 2], {"round_robin_gradients": True}, {}),
    "fetch-by-all-reduce": ([3], {"stage3_use_all_reduce_for_fetch_params": True}, {}),
    "prescale": ([0], {}, {"prescale_gradients": True}),
    "predivide": (STAGES, {"reduce_scatter": False}, {"gradient_predivide_factor": 4.0}),
    "reduce-in-fp32": (STAGES, {}, {"communication_data_type": "fp32"}),
    "immediate-update": (
        [1],
        {},
        {
            "bf16": {"enabled": True, "immediate_grad_update": True},
            "data_types": {"grad_accum_dtype": "fp32"},
        },
    ),
    "autocast": (
        STAGES,
        {},
        {"bf16": {"enabled": False}, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    ),
    "configured-optimizer": (
        STAGES,
        {},
        {
            "optimizer": {
                "type": "AdamW",
                "params": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1, "torch_adam": True},
            }
        },
    ),
}


def has_setting(stage: int, precision: str, offload: str, setting: str) -> bool:
    stages, _, config = SETTINGS[setting]
    fits = precision == "bf16" or "bf16" not in config
    if setting == "round-robin":  # DeepSpeed's readers fail with it, whatever else is on.
        fits = (precision, offload) == ("fp32", "none")
    return stage in stages and fits and can_offload(stage, offload)


@suite(
    setting=list(SETTINGS),
    stage=STAGES,
    precision=["fp32", "bf16"],
    offload=["none", "optimizer"],
    quirks=["none", "all"],
    needs=NEEDS,
)
@suite.options(
    where=has_setting,
    sample=True,
    quick=LEFT_OUT,
    bench=LEFT_OUT,
)
def zero_settings(
    rank: Rank, setting: str, stage: int, precision: str, offload: str, quirks: str
) -> None:
    """The config's other switches change how gradients travel, and never what they come to."""
    import deepspeed

    _, zero, others = SETTINGS[setting]
    known = deepspeed.runtime.zero.config.DeepSpeedZeroConfig.model_fields
    if any(key.removeprefix("stage3_") not in known for key in zero) or (
        setting == "autocast" and not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled")
    ):
        rank.skip(f"DeepSpeed {deepspeed.__version__} has no such setting")
    job = AwkwardTraining(rank, quirks, precision, microbatches=3)
    zero = {"stage": stage, **SMALL_BUCKETS, **offloading(rank, offload), **zero}
    config = {"zero_optimization": zero, "gradient_clipping": 0.25, **others}
    job.check(DeepSpeedTrainer(job, config))
    job.record_errors()


class Evaluating(DeepSpeedTrainer):
    """Evaluates in the middle of a step, and so changes the order in which layers are needed."""

    def forward(self, inputs: Any) -> Any:
        if self.engine.micro_steps % 2:
            self.engine.eval()
            with torch.no_grad():
                super().forward(inputs)
            self.engine.train()
        return super().forward(inputs)


class PlainBackward(DeepSpeedTrainer):
    """Calls the loss's own `backward`."""

    def backward(self, loss: torch.Tensor, index: int, count: int) -> None:
        self.engine.scale(loss).backward()
        if index + 1 < count:
            self.engine.step()


class OwnBoundary(DeepSpeedTrainer):
    """Says itself where a step ends, as accelerate does."""

    def backward(self, loss: torch.Tensor, index: int, count: int) -> None:
        self.engine.set_gradient_accumulation_boundary(index + 1 == count)
        self.engine.backward(loss / count, scale_wrt_gas=False)


class Unsynchronized(OwnBoundary):
    def backward(self, loss: torch.Tensor, index: int, count: int) -> None:
        with self.engine.no_sync() if index + 1 < count else contextlib.nullcontext():
            super().backward(loss, index, count)


class OneBackward(DeepSpeedTrainer):
    """Runs several forward passes before one backward pass, as preference training does."""

    def forward_backward(
        self, batches: Sequence[Batch], loss: Loss, section: Section
    ) -> torch.Tensor:
        self.engine.set_gradient_accumulation_boundary(True)
        with section("forward"):
            losses = torch.stack([loss(self.forward(x), targets) for x, targets in batches])
        with section("backward"):
            self.engine.backward(losses.sum())
        return losses.detach()


# name: its trainer, and a method of the engine that older releases lack
LOOPS: dict[str, tuple[type[DeepSpeedTrainer], str]] = {
    "recompute": (DeepSpeedTrainer, "backward"),
    "recompute-reentrant": (DeepSpeedTrainer, "backward"),
    "leaf-modules": (DeepSpeedTrainer, "backward"),
    "evaluate": (Evaluating, "backward"),
    "plain-backward": (PlainBackward, "scale"),
    "own-boundary": (OwnBoundary, "no_sync"),
    "undeclared-accumulation": (OwnBoundary, "no_sync"),
    "no-sync": (Unsynchronized, "no_sync"),
    "one-backward": (OneBackward, "backward"),
}


def has_loop(loop: str, stage: int, offload: str, quirks: str) -> bool:
    if loop == "recompute-reentrant" and quirks == "all":
        return False  # torch gives no gradients to a block whose input needs none.
    stages = {"leaf-modules": [3], "plain-backward": [1, 2, 3], "no-sync": [0, 1]}.get(loop, STAGES)
    return stage in stages and can_offload(stage, offload)


@suite(
    loop=list(LOOPS),
    stage=STAGES,
    precision=["fp32", "bf16"],
    offload=["none", "optimizer"],
    quirks=["none", "all"],
    needs=NEEDS,
)
@suite.options(
    where=has_loop,
    sample=True,
    # Each loop meets each path on the plain model too, where no quirk's bug can hide its own.
    together=("loop", "stage", "offload", "quirks"),
    quick=LEFT_OUT,
    bench=LEFT_OUT,
)
def zero_loops(
    rank: Rank, loop: str, stage: int, precision: str, offload: str, quirks: str
) -> None:
    """Other ways to write the training loop give the same steps."""
    import deepspeed

    kind, method = LOOPS[loop]
    if not hasattr(deepspeed.DeepSpeedEngine, method):
        rank.skip(f"DeepSpeed {deepspeed.__version__} has no engine.{method}")
    job = AwkwardTraining(rank, quirks, precision, microbatches=3, optimizer="sgd")
    network = job.model()
    if loop.startswith("recompute"):
        for block in network.blocks:
            block.forward = partial(
                torch.utils.checkpoint.checkpoint, block.forward, use_reentrant="reentrant" in loop
            )
    elif loop == "leaf-modules":  # Each block's parameters are fetched together.
        deepspeed.utils.set_z3_leaf_modules(network, [type(network.blocks[0])])
    config = zero_config(job, stage, **offloading(rank, offload))
    if loop == "undeclared-accumulation":  # Only the loop knows how many microbatches there are.
        config["gradient_accumulation_steps"] = 1
    job.check(kind(job, config, network))
    job.record_errors()


@suite(stage=STAGES, precision=["fp32", "bf16"], needs=NEEDS)
@suite.options(quick={"stage": [2], "precision": ["bf16"]}, bench=LEFT_OUT)
def zero_start(rank: Rank, stage: int, precision: str) -> None:
    """`initialize` gives every rank the first one's weights, and trains nothing."""
    job = AwkwardTraining(rank, "all", precision)
    network = job.model()
    for parameter in network.parameters():
        parameter.data += rank.index
    trainer = DeepSpeedTrainer(job, zero_config(job, stage), network)
    check_equal(
        "after deepspeed.initialize",
        {"the optimizer's count of steps": trainer.idle_steps},
        {"the optimizer's count of steps": 0},
    )
    job.check_restored(trainer)


@suite(stage=STAGES, offload=["none", "optimizer"], grows=[False, True], needs=NEEDS)
@suite.options(
    where=can_offload,
    quick={"stage": [2], "offload": ["none"], "grows": [False]},
    bench=LEFT_OUT,
)
def zero_loss_scale(rank: Rank, stage: int, offload: str, grows: bool) -> None:
    """A loss scale that starts too high comes down, grows again, and never changes an update."""
    job = Training(rank, precision="fp16", optimizer="sgd")
    scaling = {"enabled": True, "initial_scale_power": 22, "loss_scale_window": 2, "hysteresis": 1}
    config = zero_config(job, stage, **offloading(rank, offload))
    trainer = DeepSpeedTrainer(job, config | {"fp16": scaling, "gradient_clipping": 0.0})
    job.check(trainer, steps=1)
    # Twice lower, so that the next steps have room.
    for _ in range(2):
        before = trainer.loss_scale
        job.check_overflow(trainer, trainer.engine.module.embedding)
        check_equal("after an overflow", books(trainer), {"the loss scale": before / 2})
    job.check(trainer, steps=3 if grows else 1)
    if grows:
        check_equal("three steps after an overflow", books(trainer), {"the loss scale": before})


@suite(
    export=["16-bit", "fp32", "weights", "universal"],
    stage=STAGES,
    precision=["fp32", "bf16"],
    quirks=["none", "frozen+mixed", "tied+uneven"],
    needs=NEEDS,
)
@suite.options(
    where=lambda export, stage: stage > 0 or export in ("16-bit", "weights"),
    sample=True,
    quick={"export": ["fp32"], "stage": [3], "precision": ["bf16"], "quirks": ["frozen+mixed"]},
    bench=LEFT_OUT,
)
def zero_export(rank: Rank, export: str, stage: int, precision: str, quirks: str) -> None:
    """Each way to take a model out of a run gives the weights that were trained."""
    job = AwkwardTraining(rank, quirks, precision)
    config = zero_config(job, stage, stage3_gather_16bit_weights_on_model_save=True)
    trainer = DeepSpeedTrainer(job, config)
    job.check(trainer, steps=2)
    if export == "16-bit":
        job.check_exported(trainer.saved_whole(rank))
        job.check(trainer, steps=1)
        return

    directory = save_engine(rank, trainer.engine)
    if export == "fp32":
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        job.check_exported(get_fp32_state_dict_from_zero_checkpoint(str(directory)))
    elif export == "weights":
        second = DeepSpeedTrainer(job, config)
        second.engine.load_checkpoint(str(directory), load_optimizer_states=False)
        # The next step would start from the float32 copies, so those must have been loaded too.
        masters = {name: p.to(job.dtype) for name, p in second.parameters() if p is not None}
        state = second.saved_whole(rank)
        job.check_exported(state and state | masters)
    elif export == "universal":
        make_universal(rank, directory)
        second = DeepSpeedTrainer(job, config | {"checkpoint": {"load_universal": True}})
        second.engine.load_checkpoint(str(directory), tag="universal")
        job.check_restored(second)
        job.check(second, steps=2)
    else:
        raise ValueError(f"unknown export {export!r}; choose from 16-bit, fp32, weights, universal")


def make_universal(rank: Rank, directory: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    arguments = argparse.Namespace(
        input_folder=str(directory / "saved"),
        output_folder=str(directory / "universal"),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    if rank.index == 0:
        ds_to_universal.main(arguments)
    share_files(rank, directory)


WARMUP, TOTAL = 4, 12
# name: its parameters, and the share of the highest rate at a share of the way from warm to done
SCHEDULES: dict[str, tuple[dict[str, Any], Any]] = {
    "WarmupLR": ({"warmup_max_lr": [0.1, 0.2]}, lambda done: 1.0),
    "WarmupDecayLR": (
        {"warmup_max_lr": [0.1, 0.2], "total_num_steps": TOTAL},
        lambda done: 1 - done,
    ),
    "WarmupCosineLR": (
        {"cos_min_ratio": 0.0, "total_num_steps": TOTAL},
        lambda done: (1 + math.cos(math.pi * done)) / 2,
    ),
}


@suite(schedule=list(SCHEDULES), stage=[0, 2, 3], needs=NEEDS)
@suite.options(quick={"schedule": ["WarmupDecayLR"], "stage": [2]}, bench=LEFT_OUT)
def zero_schedule(rank: Rank, schedule: str, stage: int) -> None:
    """DeepSpeed's own schedules move each group at its rate, with accumulation and a restart."""
    import deepspeed

    start_deepspeed(rank)
    parameters, decay = SCHEDULES[schedule]
    warmup = {"warmup_num_steps": WARMUP, "warmup_type": "linear"}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
        "scheduler": {"type": schedule, "params": parameters | warmup},
    }

    def start() -> Any:
        layer = torch.nn.Linear(1, 1)
        groups = [{"params": [layer.weight], "lr": 0.1}, {"params": [layer.bias], "lr": 0.2}]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        return deepspeed.initialize(model=layer, optimizer=optimizer, config=config)[0]

    def values(engine: Any) -> torch.Tensor:
        with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
            return torch.cat([p.detach().flatten() for p in engine.module.parameters()]).cpu()

    def rates(engine: Any, steps: int) -> list[list[float]]:
        """Both gradients are 1, so each parameter falls by its learning rate."""
        seen = [values(engine)]
        for _ in range(steps):
            for _ in range(2):
                engine.backward(engine(torch.ones(1, 1, device=rank.device)).sum())
                engine.step()
            seen.append(values(engine))
        return (-torch.stack(seen).diff(dim=0)).tolist()

    def share(step: int) -> float:
        return max(step, 0) / WARMUP if step < WARMUP else decay((step - WARMUP) / (TOTAL - WARMUP))

    first = start()
    used = rates(first, WARMUP + 2)
    directory = save_engine(rank, first)
    later = rates(first, 4)
    for step, pair in enumerate(used + later):
        for rate, highest in zip(pair, (0.1, 0.2), strict=True):
            # Schedules differ by one in what they call the first step.
            near = [highest * share(step + offset) for offset in (-1, 0, 1)]
            if not min(near) - 1e-5 <= rate <= max(near) + 1e-5:
                raise WrongResult(
                    f"step {step + 1}: the group whose highest learning rate is {highest} moved at "
                    f"{rate:.3g}, where {schedule} gives {near[1]:.3g}"
                )
    second = start()
    second.load_checkpoint(str(directory))
    subject = "the learning rate"
    resumed = {subject: torch.tensor(rates(second, 4))}
    check_close(rank, resumed, {subject: torch.tensor(later)}, 1e-4, "after a restart")
