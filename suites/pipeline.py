"""Pipeline parallelism by torch's schedules and DeepSpeed's engine, replicated over other ranks."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness import Rank, suite
from harness.training import (
    Batch,
    Loss,
    NamedTensors,
    Section,
    Trainer,
    Training,
    require_torch,
    whole,
)
from harness.training.engines import (
    LEARNING_RATE,
    MOMENTUM,
    master_weights,
    new_engine,
    own_deepspeed_groups,
    reloaded,
    rounded,
)
from harness.training.features import require_fsdp2
from harness.training.sequential import BATCH, KINDS, new_batch, new_layers, token_loss
from harness.training.updates import TOLERANCES, Updates, expect_close
from harness.training.variations import Variations

SCHEDULES = {"gpipe": "ScheduleGPipe", "1f1b": "Schedule1F1B"}
#: Schedules with two stages on each rank, and the first torch that has each.
INTERLEAVED = {
    "interleaved-1f1b": ("ScheduleInterleaved1F1B", "2.6"),
    "looped-bfs": ("ScheduleLoopedBFS", "2.6"),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", "2.6"),
    "zero-bubble-v": ("ScheduleZBVZeroBubble", "2.7"),
    "dual-pipe-v": ("ScheduleDualPipeV", "2.9"),
}
NO_BENCH: dict[str, list[int]] = {"ranks": []}


@suite(ranks=[2, 4, "node", "all"], pp=[2, 4], schedule=list(SCHEDULES))
@suite.options(where=lambda ranks, pp: ranks % pp == 0, bench={"model": ["medium"]})
def pipeline(rank: Rank, pp: int, schedule: str, model: str = "tiny") -> None:
    """A model cut into `pp` stages trains as one process does."""
    require_torch(rank, "torch.distributed.pipelining", "2.6")
    if schedule not in SCHEDULES:
        raise ValueError(f"unknown schedule {schedule!r}; choose from {', '.join(SCHEDULES)}")
    # Stages vary slowest, so that they talk across nodes, as they usually do.
    mesh = rank.mesh(pp=pp, dp=-1)
    job = Training(rank, model, data=mesh["dp"].get_group(), microbatches=pp + 1, min_layers=pp)
    job.run(PipelineTrainer(job, schedule, mesh["pp"].get_group(), mesh["dp"].get_group()))


def keep_stage(network: Any, stage: int, stages: int) -> None:
    layers = len(network.blocks)
    for index in range(layers):
        if index * stages // layers != stage:
            network.blocks[index] = nn.Identity()
    if stage > 0:
        network.embedding = nn.Identity()
    if stage < stages - 1:
        network.norm = network.head = nn.Identity()


class PipelineTrainer(Trainer):
    def __init__(
        self, job: Training, schedule: str, stages: dist.ProcessGroup, replicas: dist.ProcessGroup
    ) -> None:
        from torch.distributed import pipelining

        self.job, self.stages, self.replicas = job, stages, replicas
        network = job.model()
        keep_stage(network, stages.rank(), stages.size())
        super().__init__(network, job.optimizer(network))
        self.stage = pipelining.PipelineStage(
            network, stages.rank(), stages.size(), job.rank.device, group=stages
        )
        kind = getattr(pipelining, SCHEDULES[schedule])
        self.schedule = kind(self.stage, job.microbatches, loss_fn=job.loss)
        # Older schedules add up the microbatches' gradients, and newer ones average them.
        averages = "scale_grads" in inspect.signature(kind).parameters
        self.divisor = replicas.size() * (1 if averages else job.microbatches)

    def forward_backward(
        self, batches: Sequence[Batch], loss: Loss, section: Section
    ) -> torch.Tensor:
        inputs, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
        losses: list[torch.Tensor] = []
        with section("forward_backward"):
            self.schedule.step(
                *([inputs] if self.stage.is_first else []),
                **({"target": targets, "losses": losses} if self.stage.is_last else {}),
            )
            for parameter in self.model.parameters():
                if parameter.grad is not None and self.divisor > 1:
                    dist.all_reduce(parameter.grad, group=self.replicas)
                    parameter.grad /= self.divisor
            last = torch.stack(losses).detach() if losses else None
            return self.from_its_stage(last, (len(batches),))

    def gradients(self) -> NamedTensors:
        return self.from_all_stages(dict(super().gradients()))

    def parameters(self) -> NamedTensors:
        return self.from_all_stages(dict(super().parameters()))

    def from_all_stages(self, mine: dict[str, torch.Tensor | None]) -> NamedTensors:
        for name, shape in self.job.shapes.items():
            tensor = mine.get(name)
            if name in mine and tensor is None:  # Tells every stage that it is missing.
                tensor = torch.full(shape, torch.nan, device=self.job.rank.device)
            yield name, self.from_its_stage(tensor, shape)

    def from_its_stage(self, tensor: torch.Tensor | None, shape: Sequence[int]) -> torch.Tensor:
        """One stage holds the tensor, and the others add zeros."""
        total = (
            torch.zeros(shape, device=self.job.rank.device) if tensor is None else tensor.clone()
        )
        dist.all_reduce(total, group=self.stages)
        return total


def mean_loss(model: nn.Module, batches: Sequence[Batch]) -> torch.Tensor:
    return torch.stack([token_loss(model(x.cpu()), y.cpu()) for x, y in batches]).mean()


@suite(
    ranks=[2, 4],
    pp=[2, 4],
    schedule=[*SCHEDULES, *INTERLEAVED],
    model=["plain", "frozen", "unused"],
)
@suite.options(
    where=lambda ranks, pp, model: ranks % pp == 0 and (ranks == 2 or model == "plain"),
    quick={"ranks": [2], "pp": [2], "schedule": list(INTERLEAVED)},
    bench=NO_BENCH,
)
def pipeline_schedule(rank: Rank, pp: int, schedule: str, model: str) -> None:
    """Each schedule, with FSDP2 over the replicas, moves the weights as one process does."""
    name, version = INTERLEAVED.get(schedule) or (SCHEDULES[schedule], "2.6")
    require_torch(rank, name, version)
    from torch.distributed import pipelining
    from torch.distributed.fsdp import fully_shard

    mesh, microbatches = rank.mesh(pp=pp, dp=-1), 2 * pp
    place, replica, replicas = (
        mesh["pp"].get_local_rank(),
        mesh["dp"].get_local_rank(),
        mesh["dp"].size(),
    )
    mine, count = [place], pp
    if schedule in INTERLEAVED:
        count = 2 * pp
        mine.append(count - 1 - place if schedule.endswith("-v") else place + pp)
    layers = new_layers(model, rank.seed, blocks=2 * count - 2)
    reference = Updates(layers, lr=LEARNING_RATE)
    parts = [layers[2 * index : 2 * index + 2].to(rank.device) for index in mine]
    stages = []
    for index, part in zip(mine, parts, strict=True):
        if replicas > 1:
            require_fsdp2(rank)
            fully_shard(part, mesh=mesh["dp"])
        stages.append(
            pipelining.PipelineStage(part, index, count, rank.device, group=mesh["pp"].get_group())
        )
    kind = getattr(pipelining.schedules, name)
    runner = kind(stages if len(stages) > 1 else stages[0], microbatches, loss_fn=token_loss)
    # Older schedules add up the microbatches' gradients, and newer ones average them.
    divisor = 1 if "scale_grads" in inspect.signature(kind).parameters else microbatches
    optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=LEARNING_RATE / divisor)

    with Variations(rank) as variations:
        for step in range(2):
            batches = [
                [new_batch(rank, step, shard, index) for index in range(microbatches)]
                for shard in range(replicas)
            ]
            inputs, targets = (torch.cat(part) for part in zip(*batches[replica], strict=True))
            losses: list[torch.Tensor] = []
            with rank.phase("forward_backward"):
                runner.step(
                    *([inputs] if 0 in mine else []),
                    **({"target": targets, "losses": losses} if count - 1 in mine else {}),
                )
            optimizer.step()
            optimizer.zero_grad()
            with variations.attempt("loss"):
                for index, batch in enumerate(batches[replica] if count - 1 in mine else []):
                    expected = mean_loss(reference.model, [batch]).item()
                    expect_close(f"microbatch {index}'s", losses[index].item(), expected, 1e-4)
            weights: Any = {name: whole(p) for part in parts for name, p in part.named_parameters()}
            with variations.attempt("update"):
                everyone = [batch for own in batches for batch in own]
                reference.check(mean_loss(reference.model, everyone), weights)


def pipeline_engine(
    rank: Rank, layers: Any, pp: int, precision: str, recompute: bool, **config: Any
) -> Any:
    """DeepSpeed's engine for the layers. It names each by its place, as they are named."""
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    specs = list(layers)
    if layers[0].weight is layers[-1].weight:
        shape = layers[0].weight.shape
        specs[0] = TiedLayerSpec("embedding", nn.Embedding, *shape, _weight=layers[0].weight.data)
        specs[-1] = TiedLayerSpec(
            "embedding",
            nn.Embedding,
            *shape,
            _weight=layers[0].weight.data,
            forward_fn=lambda embedding, x: x @ embedding.weight.T,
        )
    module = PipelineModule(
        specs,
        pp,
        loss_fn=token_loss,
        activation_checkpoint_interval=int(recompute),
        checkpointable_layers=["Residual"],
    )
    return new_engine(module, module.parameters(), precision, BATCH, **config)


def check_pipeline_engine(
    rank: Rank,
    pp: int,
    microbatches: int,
    stage: int = 0,
    precision: str = "fp32",
    model: str = "plain",
    recompute: bool = False,
    resume: bool = False,
    **config: Any,
) -> None:
    config |= {"gradient_accumulation_steps": microbatches, "zero_optimization": {"stage": stage}}

    def start(seed: int) -> Any:
        layers = rounded(new_layers(model, seed, blocks=2 * pp), precision)
        return Updates(layers, precision, lr=LEARNING_RATE, momentum=MOMENTUM), pipeline_engine(
            rank, layers, pp, precision, recompute, **config
        )

    with own_deepspeed_groups(rank), Variations(rank) as variations:
        reference, engine = start(rank.seed)
        for step in range(3):
            if resume and step == 2:
                engine = reloaded(rank, engine, start(rank.seed + 1)[1])
            # The sequences grow from step to step, which the engine must be told.
            engine.reset_activation_shape()
            batches = [
                [
                    new_batch(rank, step, shard, index, length=5 + step)
                    for index in range(microbatches)
                ]
                for shard in range(engine.dp_world_size)
            ]
            mine = batches[engine.grid.get_data_parallel_id()]
            expected = mean_loss(reference.model, [batch for own in batches for batch in own])
            losses = {}
            if step == 1:
                with rank.phase("eval_batch"):
                    losses["eval_batch"] = engine.eval_batch(iter(mine)).item()
            with rank.phase("train_batch"):
                losses["train_batch"] = engine.train_batch(iter(mine)).item()
            for name, loss in losses.items():
                with variations.attempt(f"{name}'s loss"):
                    expect_close("it", loss, expected.item(), TOLERANCES[precision] / 10)
            weights = {
                name.replace("tied_modules.embedding", "0"): weight
                for name, weight in master_weights(engine.module).items()
            }
            with variations.attempt("update"):
                reference.check(expected, weights, clip=engine.gradient_clipping())


@suite(ranks=[2, 4, "all"], pp=[2, 4], microbatches=[1, 3], needs=["deepspeed"])
@suite.options(
    where=lambda ranks, pp: ranks % pp == 0,
    quick={"ranks": [2], "pp": [2], "microbatches": [3]},
    bench=NO_BENCH,
)
def deepspeed_pipeline(rank: Rank, pp: int, microbatches: int) -> None:
    """A PipelineModule, unclipped, moves the weights as one process does."""
    check_pipeline_engine(rank, pp, microbatches, gradient_clipping=0.0)


@suite(
    ranks=[2, 4],
    stage=[0, 1],
    precision=["fp32", "bf16", "fp16"],
    model=KINDS,
    clip=[False, True],
    recompute=[False, True],
    resume=[False, True],
    needs=["deepspeed"],
)
@suite.options(
    # Reentrant recomputation needs an input with a gradient, which a frozen embedding doesn't give.
    where=lambda model, recompute: not (model == "frozen" and recompute),
    sample=True,
    together=("ranks", "stage", "precision"),
    quick={"ranks": [2], "stage": [1], "precision": ["fp32", "bf16"]},
    bench=NO_BENCH,
)
def deepspeed_pipeline_mix(
    rank: Rank, stage: int, precision: str, model: str, clip: bool, recompute: bool, resume: bool
) -> None:
    """Two stages meet ZeRO, 16 bits, awkward models, clipping, recomputation and a resume."""
    options = {"gradient_clipping": 0.1 * clip}
    check_pipeline_engine(rank, 2, 3, stage, precision, model, recompute, resume, **options)
