"""Correct DDP and FSDP2 training of architectures from transformers: any failure is a false alarm.

    rankcheck run benchmarks/architectures.py --reuse

Each model keeps its config's defaults, dropout included, apart from its sizes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from harness import Rank, suite
from harness.training import Preset, Trainer, Training, require_fsdp2

VOCABULARY = 96
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
GATED = TEXT | {"intermediate_size": 64, "num_key_value_heads": 1}
T5 = {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}

# name: its class, and its config
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("BertForMaskedLM", TEXT | {"intermediate_size": 64}),
    "bloom": ("BloomForCausalLM", TEXT),
    "distilbert": ("DistilBertForMaskedLM", TEXT | {"hidden_dim": 64}),
    "gemma2": ("Gemma2ForCausalLM", GATED | {"head_dim": 16}),
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "llama": ("LlamaForCausalLM", GATED),
    "mixtral": ("MixtralForCausalLM", GATED),
    "opt": ("OPTForCausalLM", TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "qwen2": ("Qwen2ForCausalLM", GATED),
    "t5": ("T5ForConditionalGeneration", TEXT | T5),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
    "vit": ("ViTForImageClassification", VIT | {"image_size": 32}),
}


def build(architecture: str, preset: Preset) -> nn.Module:
    import transformers

    name, config = MODELS[architecture]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


def text(preset: Preset, generator: torch.Generator) -> dict[str, torch.Tensor]:
    tokens = torch.randint(VOCABULARY, (2, 16), generator=generator)
    mask = torch.arange(16) < torch.tensor([[16], [11]])
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def images(preset: Preset, generator: torch.Generator) -> dict[str, torch.Tensor]:
    pixels = torch.randn(4, 3, 32, 32, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (4,), generator=generator)}


class Autocast(Trainer):
    def forward(self, inputs: Any) -> Any:
        with torch.autocast(next(self.model.parameters()).device.type, torch.bfloat16):
            return super().forward(inputs)


@suite(
    architecture=list(MODELS),
    strategy=["ddp", "fsdp2"],
    precision=["fp32", "bf16"],
    needs=["transformers.modeling_utils"],
)
def architectures(rank: Rank, architecture: str, strategy: str, precision: str) -> None:
    batch = images if "Image" in MODELS[architecture][0] else text
    job = Training(rank, precision=precision, build=partial(build, architecture), batch=batch)
    model = job.model()
    if strategy == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
        job.run((Autocast if precision == "bf16" else Trainer)(wrapped, job.optimizer(model)))
        return

    require_fsdp2(rank)
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=job.dtype, reduce_dtype=torch.float32)
    mesh = rank.mesh(shard=-1)
    for norm in model.modules():
        if isinstance(
            norm, nn.BatchNorm2d
        ):  # FSDP2 casts no buffers, and the kernel takes one type.
            for buffer in norm.running_mean, norm.running_var:
                buffer.data = buffer.data.to(job.dtype)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for module in (*(layer for stack in reversed(stacks) for layer in stack), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    job.run(model)
