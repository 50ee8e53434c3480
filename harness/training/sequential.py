"""A small model that is a plain list of layers, with sizes that no number of ranks divides."""

from __future__ import annotations

import zlib

import torch
import torch.nn.functional as F
from torch import nn

from harness.rank.context import Rank

VOCABULARY, WIDTH, BATCH = 23, 11, 2
KINDS = ["plain", "frozen", "tied", "unused"]


class Residual(nn.Module):
    def __init__(self, unused: bool = False) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 17), nn.Linear(17, WIDTH)
        if unused:
            self.unused = nn.Linear(3, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def new_layers(kind: str, seed: int, blocks: int = 2) -> nn.Sequential:
    """An embedding, the blocks and a head. A slice of it keeps the parameters' names."""
    if kind not in KINDS:
        raise ValueError(f"unknown model {kind!r}; choose from {', '.join(KINDS)}")
    torch.manual_seed(seed)
    embedding, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    nn.init.normal_(embedding.weight, std=0.3)
    middle = [Residual(unused=kind == "unused") for _ in range(blocks)]
    if kind == "tied":
        head.weight = embedding.weight
    elif kind == "frozen":
        for frozen in (embedding, middle[-1].up):
            frozen.requires_grad_(False)
    return nn.Sequential(embedding, *middle, head)


def new_batch(rank: Rank, *place: int, length: int = 6) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and targets. Any rank can make any batch from its `place`, such as step and shard."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{rank.seed} {place}".encode()))
    tokens, targets = torch.randint(VOCABULARY, (2, BATCH, length), generator=generator)
    return tokens.to(rank.device), targets.to(rank.device)


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())
