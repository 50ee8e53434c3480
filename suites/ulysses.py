"""DeepSpeed Ulysses: each rank holds a part of every sequence, and attends with some heads."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness import Rank, suite
from harness.training import check_close
from harness.training.engines import (
    LEARNING_RATE,
    MOMENTUM,
    master_weights,
    new_engine,
    own_deepspeed_groups,
)
from harness.training.sequential import BATCH, VOCABULARY, WIDTH, new_batch, token_loss
from harness.training.updates import Updates
from harness.training.variations import Variations

NEEDS = ["deepspeed"]
HEAD_WIDTH = 4


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch_dim: int = 0) -> Any:
    """Causal attention over whole sequences. The third dimension holds the heads."""
    k, v = (part.repeat_interleave(q.size(2) // part.size(2), dim=2) for part in (k, v))
    q, k, v = (part.movedim((batch_dim, 2), (0, 1)) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.movedim((0, 1), (batch_dim, 2)).contiguous()


def split_attention(group: Any, batch_dim: int = 0) -> Any:
    from deepspeed.sequence.layer import DistributedAttention

    local = functools.partial(attention, batch_dim=batch_dim)
    layer = DistributedAttention(local, group, scatter_idx=2, gather_idx=1 - batch_dim)
    return functools.partial(layer, batch_dim_idx=batch_dim)


@suite(ranks=[2, 4, "all"], heads=["even", "grouped", "uneven"], needs=NEEDS)
@suite.options(
    # Older releases keep an uneven number of heads in a global, for the life of the process.
    start=lambda heads: "fork" if heads == "uneven" else None,
    quick={"ranks": [2], "heads": ["grouped", "uneven"]},
    bench={"ranks": []},
)
def ulysses_attention(rank: Rank, heads: str) -> None:
    """Attention over split sequences has the results and gradients of whole ones."""
    size = rank.world_size
    queries = 2 * size + (heads == "uneven")
    counts = {"q": queries} | dict.fromkeys("kv", size if heads == "grouped" else queries)
    torch.manual_seed(rank.seed)
    with own_deepspeed_groups(rank), Variations(rank) as variations:
        for batch, batch_dim in [(1, 0), (3, 0), (1, 1), (3, 1)]:

            def mine(tensor: Any, along: int = 1 - batch_dim) -> torch.Tensor:
                return tensor.detach().chunk(size, along)[rank.index].contiguous().to(rank.device)

            shape = (batch, 5 * size) if batch_dim == 0 else (5 * size, batch)
            inputs = {
                n: torch.randn(*shape, c, HEAD_WIDTH).requires_grad_() for n, c in counts.items()
            }
            output = attention(**inputs, batch_dim=batch_dim)
            output.backward(weights := torch.randn(output.shape))
            expected = {f"gradient of {name}": mine(t.grad) for name, t in inputs.items()}

            with variations.attempt("attention", f"a batch of {batch} in dimension {batch_dim}"):
                parts = [mine(tensor).requires_grad_() for tensor in inputs.values()]
                result = split_attention(torch.distributed.group.WORLD, batch_dim)(*parts)
                result.backward(mine(weights))
                actual = {name: part.grad for name, part in zip(expected, parts, strict=True)}
                check_close(
                    rank,
                    {"output": result} | actual,
                    {"output": mine(output)} | expected,
                    1e-4,
                    "attention",
                )


class Model(nn.Module):
    def __init__(self, heads: int, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * heads * HEAD_WIDTH, bias=False)
        self.out, self.head = nn.Linear(heads * HEAD_WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, attend: Any = attention) -> torch.Tensor:
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_WIDTH)).unbind(2)
        return self.head(x + self.out(attend(q, k, v).flatten(2)))


@suite(ranks=[2, 4, "all"], sp=[2, 4], stage=[0, 1, 2, 3], needs=NEEDS)
@suite.options(
    where=lambda ranks, sp: ranks % sp == 0,
    quick={"ranks": [2], "sp": [2], "stage": [1, 3]},
    bench={"ranks": []},
)
def ulysses(rank: Rank, sp: int, stage: int) -> None:
    """Under ZeRO, a model whose sequences are split over `sp` ranks trains as one process does."""
    replicas, (replica, place) = rank.world_size // sp, divmod(rank.index, sp)
    model = Model(sp, rank.seed)
    reference = Updates(model, lr=LEARNING_RATE, momentum=MOMENTUM)
    with own_deepspeed_groups(rank):
        config = {"zero_optimization": {"stage": stage}, "gradient_clipping": 0.0}
        engine = new_engine(model, model.parameters(), "fp32", BATCH, (replicas, sp), **config)
        attend = split_attention(engine.get_sequence_parallel_group())
        for step in range(2):
            batches = [new_batch(rank, step, shard, length=3 * sp) for shard in range(replicas)]
            tokens, targets = (part.chunk(sp, dim=1)[place] for part in batches[replica])
            with rank.phase("forward"):
                # DeepSpeed adds up the gradients of a sequence's parts.
                loss = token_loss(engine(tokens, attend), targets) / sp
            with rank.phase("backward"):
                engine.backward(loss)
            with rank.phase("optimizer"):
                engine.step()
            rank.phase("check")
            losses = [token_loss(reference.model(x.cpu()), y.cpu()) for x, y in batches]
            reference.check(torch.stack(losses).mean(), master_weights(model))
