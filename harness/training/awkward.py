"""The built-in transformer with what real models have, and what libraries tend to get wrong."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness.rank.context import Rank
from harness.training.job import Training
from harness.training.model import Transformer, random_text
from harness.training.presets import Preset
from harness.training.trainer import Batch

QUIRKS = {
    "frozen": "the embedding, the first block and one later weight don't train",
    "tied": "the embedding and the head are one parameter",
    "unused": "one layer is never used, and another only in some microbatches",
    "reused": "the last block runs twice",
    "mixed": "a frozen layer is in bf16, beside buffers of floats and of integers",
    "uneven": "sizes are odd, and a parameter has fewer elements than there are ranks",
    "ragged": "microbatches differ in length, and samples are padded",
}
#: An axis of a grid. Each quirk also runs apart from most others, so that one bug can't hide all.
QUIRK_MIXES = ["none", "frozen+ragged", "unused", "tied+reused", "mixed+uneven", "all"]
_IGNORED = -100  # Cross-entropy's default.


class HalfLinear(nn.Module):
    """Frozen in 16 bits inside a model of another type, as the base of a LoRA layer is."""

    gains: torch.Tensor
    order: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        weight = (torch.randn(size, size) / size**0.5).bfloat16()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("gains", torch.randint(4, 12, (size,)) / 8)
        self.register_buffer("order", torch.randperm(size))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = F.linear(x[..., self.order], self.weight.to(x.dtype))
        return x + mixed * self.gains.to(x.dtype)


class Adapter(nn.Module):
    def __init__(self, size: int, inner: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.narrow, self.widen = nn.Linear(size, inner), nn.Linear(inner, size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.gain.to(x.dtype) * self.widen(self.narrow(x).tanh())


class AwkwardTransformer(Transformer):
    """Its extra layers follow the head, where every layout has whole activations."""

    def __init__(self, preset: Preset, quirks: frozenset[str]) -> None:
        if "uneven" in quirks:
            preset = replace(preset, vocabulary=preset.vocabulary + 3)
        super().__init__(preset)
        self.quirks, size = quirks, preset.vocabulary
        if "unused" in quirks:
            self.idle, self.detour = Adapter(size, 8), Adapter(size, 8)
        if "mixed" in quirks:
            self.base = HalfLinear(size)
        if "uneven" in quirks:
            self.adapter = Adapter(size, 5)
        self.tie()
        self.freeze()

    def freeze(self) -> None:
        if "frozen" in self.quirks:
            self.embedding.requires_grad_("tied" in self.quirks)
            self.blocks[0].requires_grad_(False)
            self.get_parameter(f"blocks.{len(self.blocks) - 1}.up.weight").requires_grad_(False)

    def tie(self) -> None:
        """Call it again after anything that replaces parameters one module at a time."""
        if "tied" in self.quirks:
            self.embedding.weight = self.head.weight

    def forward(self, tokens: torch.Tensor, detour: bool = False) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        if "reused" in self.quirks:
            x = self.blocks[-1](x)
        x = self.head(self.norm(x))
        if detour:
            x = self.detour(x)
        if "mixed" in self.quirks:
            x = self.base(x)
        return self.adapter(x) if "uneven" in self.quirks else x


def ragged_text(preset: Preset, generator: torch.Generator) -> Batch:
    """Lengths divide by 8, for sequence parallelism and FP8."""
    length = 8 * int(torch.randint(1, preset.sequence // 8 + 2, (), generator=generator))
    tokens, targets = random_text(replace(preset, sequence=length), generator)
    kept = torch.randint(length // 2, length + 1, (preset.batch, 1), generator=generator)
    is_padding = torch.arange(length) >= kept
    return tokens.masked_fill(is_padding, 0), targets.masked_fill(is_padding, _IGNORED)


class AwkwardTraining(Training):
    """`quirks` is "none", "all", or names from QUIRKS joined by "+".

    As in most real jobs, the learning rate follows a schedule, and biases and norms have an
    optimizer group of their own.
    """

    def __init__(self, rank: Rank, quirks: str, precision: str = "fp32", **options: Any) -> None:
        names = {"none": [], "all": list(QUIRKS)}.get(quirks, quirks.split("+"))
        if unknown := [name for name in names if name not in QUIRKS]:
            raise ValueError(
                f"unknown quirk {unknown[0]!r}; choose none, all, or some of {'+'.join(QUIRKS)}"
            )
        self.quirks = frozenset(names)
        usual: dict[str, Any] = {
            "build": partial(AwkwardTransformer, quirks=self.quirks),
            "batch": ragged_text if "ragged" in self.quirks else random_text,
            "groups": lambda name: (
                {"weight_decay": 0.0} if "bias" in name or "norm" in name else {}
            ),
            "schedule": lambda steps: 0.8**steps,
        }
        super().__init__(rank, precision=precision, **usual | options)

    def _microbatch(self, generator: torch.Generator, index: int) -> Batch:
        tokens, targets = super()._microbatch(generator, index)
        if "unused" not in self.quirks:
            return tokens, targets
        # A step uses it first, the next never, the third last: a stale gradient would show.
        # All ranks agree, as sharded parameters need them to.
        detour = index == [self.microbatches - 1, 0, None][self._steps % 3]
        return {"tokens": tokens, "detour": detour}, targets
