"""A decoder-only transformer that every kind of parallelism can split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness.training.presets import Preset


class Block(nn.Module):
    def __init__(self, preset: Preset, fused_qkv: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(preset.width, bias=False)
        self.attention = Attention(preset, fused_qkv)
        self.mlp_norm = nn.LayerNorm(preset.width, bias=False)
        self.up = nn.Linear(preset.width, 4 * preset.width)
        self.down = nn.Linear(4 * preset.width, preset.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Attention(nn.Module):
    """Infers its head count from its input, so that a rank can hold only some of the heads."""

    def __init__(self, preset: Preset, fused_qkv: bool) -> None:
        super().__init__()
        width = preset.width
        self.head_width, self.fused_qkv = preset.head_width, fused_qkv
        if fused_qkv:
            self.qkv = nn.Linear(width, 3 * width, bias=False)
        else:
            self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, sequence, _ = x.shape
        if self.fused_qkv:
            # Interleaved by head, so that a slice of the rows holds whole heads.
            parts = self.qkv(x).view(batch, sequence, -1, 3, self.head_width).unbind(3)
        else:
            shape = (batch, sequence, -1, self.head_width)
            parts = tuple(layer(x).view(shape) for layer in (self.q, self.k, self.v))
        q, k, v = (part.transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(batch, sequence, -1))


class Transformer(nn.Module):
    """Tokens in, logits out. A pipeline stage replaces the parts it lacks with `nn.Identity`."""

    def __init__(self, preset: Preset, fused_qkv: bool = False) -> None:
        super().__init__()
        self.preset, self.fused_qkv = preset, fused_qkv
        self.embedding = nn.Embedding(preset.vocabulary, preset.width)
        self.blocks = nn.ModuleList(Block(preset, fused_qkv) for _ in range(preset.layers))
        self.norm = nn.LayerNorm(preset.width, bias=False)
        self.head = nn.Linear(preset.width, preset.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def random_text(preset: Preset, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """One microbatch of tokens, and the tokens that follow them."""
    shape = (preset.batch, preset.sequence + 1)
    tokens = torch.randint(preset.vocabulary, shape, generator=generator)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def next_token_loss(output: Any, targets: torch.Tensor | None) -> torch.Tensor:
    """Cross-entropy or, with no targets, the loss that the model worked out from its labels."""
    if targets is None:
        return _part(output, "loss")
    logits = _part(output, "logits")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _part(output: Any, name: str) -> torch.Tensor:
    """Models wrap their result in a dictionary or an object, or put it first in a tuple."""
    if isinstance(output, Mapping):
        output = output.get(name)
    output = getattr(output, name, output)
    if isinstance(output, (tuple, list)):
        # Hugging Face puts the loss before the logits, when it has one.
        tensors = [part for part in output if isinstance(part, torch.Tensor)]
        output = next((part for part in tensors if (part.ndim == 0) == (name == "loss")), None)
    if not isinstance(output, torch.Tensor) or (output.ndim == 0) != (name == "loss"):
        raise ValueError(
            f"the model's output has no {name}; give Training a loss=lambda output, targets: ..."
        )
    return output


def flops_per_token(model: nn.Module, preset: Preset) -> int:
    """Forward and backward matrix products, with attention unmasked and nothing recomputed."""
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    return 6 * weights + 12 * preset.layers * preset.width * preset.sequence
