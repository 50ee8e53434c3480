"""DeepSpeed's automatic tensor parallelism on a Hugging Face Llama, with each ZeRO stage."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness import Rank, WrongResult, suite
from harness.training import (
    DeepSpeedTrainer,
    NamedTensors,
    Preset,
    Training,
    check_close,
    save_engine,
    start_deepspeed,
    zero_config,
)

NEEDS = ["deepspeed", "transformers.models.llama.modeling_llama"]
KEY_VALUE_HEADS = 8


@suite(
    ranks=[2, 4, "node", "all"],
    tp=[2, 4, 8],
    stage=[0, 1, 2, 3],
    precision=["fp32", "bf16"],
    needs=NEEDS,
)
@suite.options(
    start="fork",  # DeepSpeed keeps its first tensor-parallel groups for the life of the process.
    where=lambda ranks, tp: ranks % tp == 0,
    bench={"stage": [1], "precision": ["bf16"], "model": ["large"]},
)
def autotp(rank: Rank, tp: int, stage: int, precision: str, model: str = "tiny") -> None:
    """A Llama split over `tp` ranks, with ZeRO over the rest, trains as one process does."""
    tp_group, dp_group = make_groups(rank, tp)
    job = Training(rank, model, precision, data=dp_group, build=llama)
    job.run(split(job, stage, tp_group))


@suite(
    ranks=[2, 4],
    stage=[0, 1, 2],
    precision=["fp32", "bf16"],
    family=["llama", "tied", "biased"],
    needs=NEEDS,
)
@suite.options(
    start="fork",
    where=lambda ranks, precision, family: (
        ranks == 2 if precision == "fp32" else family == "biased"
    ),
    quick={"ranks": []},
    bench={"ranks": []},
)
def autotp_features(rank: Rank, stage: int, precision: str, family: str) -> None:
    """AutoTP with accumulation, clipping, a restart and an export."""
    tp_group, dp_group = make_groups(rank, 2)
    biased = family == "biased"
    build = partial(
        llama, tie_word_embeddings=family == "tied", attention_bias=biased, mlp_bias=biased
    )
    job = Training(
        rank,
        precision=precision,
        data=dp_group,
        build=build,
        batch=labelled,
        microbatches=2,
        optimizer="sgd",
    )
    first = split(job, stage, tp_group, gradient_clipping=0.25)
    job.check(first, steps=2)
    directory = save_engine(rank, first.engine)
    second = split(job, stage, tp_group, gradient_clipping=0.25)
    second.engine.load_checkpoint(str(directory))
    job.check_restored(second)
    job.check(second, steps=1)
    rank.phase("save")
    whole = second.engine._consolidated_16bit_state_dict()  # What transformers' Trainer saves.
    job.check_exported(whole if rank.index == 0 else None)
    job.record_errors()


def labelled(preset: Preset, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """The model works out its own loss, since DeepSpeed may leave its logits split."""
    tokens = torch.randint(preset.vocabulary, (preset.batch, preset.sequence), generator=generator)
    return {"input_ids": tokens, "labels": tokens.clone()}


def make_groups(rank: Rank, tp: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """DeepSpeed's own tensor-parallel and data-parallel groups."""
    import deepspeed
    from deepspeed.utils import groups

    if not hasattr(groups, "_init_tp_mesh_device"):
        rank.skip(f"DeepSpeed {deepspeed.__version__} has no tensor-parallel training")
    if KEY_VALUE_HEADS % tp:
        raise ValueError(f"{KEY_VALUE_HEADS} key-value heads are not divisible by tp={tp}")
    start_deepspeed(rank)
    # The engine would make these groups and use them at once, hiding which of them is stuck.
    rank.phase("groups")
    groups._init_tp_mesh_device(tensor_model_parallel_size=tp)
    tp_group, dp_group = groups.get_tensor_model_parallel_group(), groups.get_data_parallel_group()
    first_broadcast(rank, "tp", tp_group)
    first_broadcast(rank, "dp", dp_group)
    return tp_group, dp_group


def split(job: Training, stage: int, group: dist.ProcessGroup, **config: Any) -> AutoTpTrainer:
    from deepspeed import __version__

    try:
        return AutoTpTrainer(job, stage, group, **config)
    except AssertionError as refusal:
        if "has not been validated" in str(refusal):
            job.rank.skip(f"DeepSpeed {__version__} has no AutoTP with ZeRO stage {stage}")
        raise


def first_broadcast(rank: Rank, name: str, group: dist.ProcessGroup) -> None:
    """NCCL connects a group at its first collective, so this is where a bad link hangs."""
    rank.phase(f"first-{name}-broadcast")
    source = dist.get_global_rank(group, 0)
    positions = torch.arange(2**16, dtype=torch.float32)
    values = (positions + rank.index).to(rank.device)
    dist.broadcast(values, source, group=group)
    subject = f"the {name} group's first broadcast"
    check_close(rank, {subject: values}, {subject: positions + source}, 0, "before training")


def llama(preset: Preset, **options: Any) -> nn.Module:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=preset.vocabulary,
        hidden_size=preset.width,
        intermediate_size=3 * preset.width,
        num_hidden_layers=preset.layers,
        num_attention_heads=2 * KEY_VALUE_HEADS,
        num_key_value_heads=KEY_VALUE_HEADS,
        head_dim=preset.head_width,
        max_position_embeddings=preset.sequence,
        initializer_range=(3 * preset.width) ** -0.5,
        use_cache=False,
        **options,
    )
    return LlamaForCausalLM(config)


class AutoTpTrainer(DeepSpeedTrainer):
    """DeepSpeed undoes ZeRO's sharding when it is read, but not tensor parallelism's."""

    def __init__(self, job: Training, stage: int, group: dist.ProcessGroup, **config: Any) -> None:
        config["tensor_parallel"] = {"autotp_size": group.size()}
        super().__init__(job, zero_config(job, stage) | config)
        self.shapes, self.group = job.shapes, group

    def gradients(self) -> NamedTensors:
        return self.joined(super().gradients())

    def parameters(self) -> NamedTensors:
        return self.joined(super().parameters())

    def joined(self, shards: NamedTensors) -> NamedTensors:
        for name, shard in shards:
            if shard is None or shard.shape == self.shapes[name]:
                if shard is not None and name.endswith("_proj.weight") and self.group.size() > 1:
                    raise WrongResult(f"tensor parallelism is off: {name} is whole")
                yield name, shard
                continue
            parts = [torch.empty_like(shard) for _ in range(self.group.size())]
            dist.all_gather(parts, shard.contiguous(), group=self.group)
            yield name, torch.cat(parts, dim=int(shard.shape[0] == self.shapes[name][0]))
