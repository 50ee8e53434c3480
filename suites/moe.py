"""DeepSpeed's mixture of experts: how tokens are routed, and how spread-out experts learn."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from harness import Rank, WrongResult, suite
from harness.training.engines import (
    LEARNING_RATE,
    MOMENTUM,
    master_weights,
    new_engine,
    own_deepspeed_groups,
    reloaded,
    rounded,
)
from harness.training.sequential import BATCH, VOCABULARY, WIDTH, Residual, new_batch, token_loss
from harness.training.updates import TOLERANCES, Updates, expect_close, expect_equal
from harness.training.variations import Variations

NEEDS = ["deepspeed"]
NO_BENCH: dict[str, list[int]] = {"ranks": []}
EXPERTS = 8


class PlainExperts(nn.Module):
    """What DeepSpeed's layer must equal. It holds all experts, and runs each on every token."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k, self.gate = k, nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Residual() for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        chances = self.gate(x).softmax(-1)
        choices = F.one_hot(chances.topk(self.k).indices, EXPERTS).float()
        weights = gate_weights(chances, choices.sum(-2), self.k)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        # GShard's loss for two experts counts only first choices.
        load = (choices[..., :1, :] if self.k == 2 else choices).flatten(0, -2).mean(0)
        balance = EXPERTS * (chances.flatten(0, -2).mean(0) * load).sum()
        return (outputs * weights.unsqueeze(-2)).sum(-1), balance, None


def gate_weights(chances: torch.Tensor, routes: torch.Tensor, k: int) -> torch.Tensor:
    weights = chances * routes
    return weights if k == 1 else weights / weights.sum(-1, keepdim=True).clamp(min=1e-7)


class Model(nn.Module):
    def __init__(self, k: int, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layer: Any = PlainExperts(k)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x, balance, _ = self.layer(self.embedding(tokens))
        return token_loss(self.head(x), targets) + 0.1 * balance


def moe_layer(rank: Rank, gate: nn.Module, experts: Any, ep: int, **options: Any) -> Any:
    """DeepSpeed's layer, with the gate and this rank's share of the experts."""
    from deepspeed.moe.layer import MoE

    # By default a token's second expert is drawn at random.
    layer = MoE(WIDTH, experts[0], EXPERTS, ep, top2_2nd_expert_sampling=False, **options)
    layer.deepspeed_moe.gate.wg.load_state_dict(gate.state_dict())
    for index, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts):
        expert.load_state_dict(experts[first_expert(rank, ep) + index].state_dict())
    return layer


def first_expert(rank: Rank, ep: int) -> int:
    return rank.index % ep * (EXPERTS // ep)


def plain_name(name: str, first: int) -> str:
    name = name.replace("deepspeed_moe.", "").replace("gate.wg", "gate")
    return re.sub(r"deepspeed_experts\.(\d+)", lambda local: str(first + int(local[1])), name)


def check_training(
    rank: Rank,
    ep: int,
    stage: int,
    k: int = 1,
    precision: str = "fp32",
    accumulation: int = 1,
    clip: bool = False,
    resume: bool = False,
) -> None:
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

    def start(seed: int) -> Any:
        model = rounded(Model(k, seed), precision)
        plain = model.layer
        model.layer = moe_layer(rank, plain.gate, plain.experts, ep, k=k, drop_tokens=False)
        everything = {"params": list(model.parameters()), "name": "parameters"}
        return new_engine(
            model,
            split_params_into_different_moe_groups_for_optimizer(everything),
            precision,
            BATCH,
            zero_optimization={"stage": stage},
            gradient_accumulation_steps=accumulation,
            gradient_clipping=0.1 * clip,
        )

    model = rounded(Model(k, rank.seed), precision)
    reference = Updates(model, precision, lr=LEARNING_RATE, momentum=MOMENTUM)
    with own_deepspeed_groups(rank), Variations(rank) as variations:
        engine = start(rank.seed)
        for step in range(3):
            if resume and step == 2:
                engine = reloaded(rank, engine, start(rank.seed + 1))
            # The gate must see what DeepSpeed's sees, or a close choice could go the other way.
            rounded_weights = {
                name: p + (p.to(next(engine.parameters()).dtype).float() - p).detach()
                for name, p in reference.model.named_parameters()
            }
            expected = {}
            for shard, index in itertools.product(range(rank.world_size), range(accumulation)):
                batch = new_batch(rank, step, shard, index, length=12 + shard % 2)
                on_cpu = tuple(part.cpu() for part in batch)
                expected[shard, index] = torch.func.functional_call(
                    reference.model, rounded_weights, on_cpu
                )
            for index in range(accumulation):
                with rank.phase("forward"):
                    loss = engine(
                        *new_batch(rank, step, rank.index, index, length=12 + rank.index % 2)
                    )
                with rank.phase("backward"):
                    engine.backward(loss)
                with rank.phase("optimizer"):
                    engine.step()
                with variations.attempt("loss"):
                    right = expected[rank.index, index].item()
                    expect_close(
                        f"rank {rank.index}'s", loss.item(), right, TOLERANCES[precision] / 10
                    )
            first = first_expert(rank, ep)
            weights = {plain_name(n, first): w for n, w in master_weights(engine.module).items()}
            with variations.attempt("update"):
                reference.check(torch.stack([*expected.values()]).mean(), weights, clip=0.1 * clip)


@suite(ranks=[2, 4, "all"], ep=[1, 2, 4], stage=[0, 1, 2], needs=NEEDS)
@suite.options(
    where=lambda ranks, ep: ranks % ep == 0, quick={"ranks": [2], "ep": [2]}, bench=NO_BENCH
)
def moe(rank: Rank, ep: int, stage: int) -> None:
    """Experts spread over `ep` ranks, with unequal numbers of tokens, learn as in one process."""
    check_training(rank, ep, stage)


@suite(
    ranks=[2, 4],
    stage=[0, 1, 2],
    k=[1, 2, 3],
    precision=["fp32", "bf16"],
    accumulation=[1, 2],
    clip=[False, True],
    resume=[False, True],
    needs=NEEDS,
)
@suite.options(
    sample=True,
    together=("ranks", "stage", "precision"),
    quick={"ranks": [2], "stage": [1, 2], "k": [2]},
    bench=NO_BENCH,
)
def moe_mix(
    rank: Rank, stage: int, k: int, precision: str, accumulation: int, clip: bool, resume: bool
) -> None:
    """Experts on pairs of ranks meet several routes, bf16, accumulation, clipping and a resume."""
    check_training(rank, 2, stage, k, precision, accumulation, clip, resume)


@suite(ranks=[2, 4], k=[1, 2, 3], capacity=["unlimited", "tight", "ample"], needs=NEEDS)
@suite.options(sample=True, quick={"ranks": [2]}, bench=NO_BENCH)
def moe_routing(rank: Rank, k: int, capacity: str) -> None:
    """A token reaches its best experts and comes back. Only an expert that is full drops it."""
    torch.manual_seed(rank.seed)
    gate = nn.Linear(WIDTH, EXPERTS, bias=False)
    # Each expert signs a token: it copies the token's last element to a place of its own.
    experts = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(EXPERTS)]
    for index, expert in enumerate(experts):
        nn.init.zeros_(expert.weight).data[index, -1] = 1
    factor = 2.0 if capacity == "ample" else 0.5
    options = {"k": k, "drop_tokens": capacity != "unlimited", "capacity_factor": factor}

    with own_deepspeed_groups(rank), Variations(rank) as variations:
        layer = moe_layer(rank, gate, experts, rank.world_size, **options).to(rank.device)
        layer.set_deepspeed_parallelism()
        torch.manual_seed(rank.seed + 1 + rank.index)
        for tokens in (64, 37):
            x = torch.randn(tokens, WIDTH)
            x[:, -1] = 1 + torch.rand(tokens)
            rank.phase("forward")
            output, _, counts = layer(x.to(rank.device))
            room = max(math.ceil(tokens / EXPERTS * factor * k), 4)
            with variations.attempt("routing", f"{tokens} tokens"), torch.no_grad():
                weights = output.cpu()[:, :EXPERTS] / x[:, -1:]
                check_routes(
                    weights,
                    gate(x).softmax(-1),
                    counts,
                    k,
                    tokens if capacity == "unlimited" else room,
                )


def check_routes(
    weights: torch.Tensor, chances: torch.Tensor, counts: torch.Tensor, k: int, room: int
) -> None:
    """`weights` is how much of each expert's answer each token got."""
    wanted, routes = F.one_hot(chances.topk(k).indices, EXPERTS).sum(1), weights != 0
    if strays := int((routes & (wanted == 0)).sum()):
        raise WrongResult(f"{strays} routes go to experts that the gate didn't choose", [])
    expect_equal("the experts' demand", counts.tolist(), wanted.sum(0).tolist())
    expect_equal(
        "the experts' load", routes.sum(0).tolist(), wanted.sum(0).clamp(max=room).tolist()
    )
    error = (weights - gate_weights(chances, routes, k)).abs().max()
    if not error <= 1e-4:
        raise WrongResult(f"an expert's answer has a weight that is off by {error:.3g}", [])
