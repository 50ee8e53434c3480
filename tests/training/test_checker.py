"""The checks of one step, on a model of one weight and one frozen bias: y = 2x + 1."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import WrongResult
from harness.training import PRECISIONS
from harness.training.agreement import AgreementChecker
from harness.training.checker import ReferenceChecker

BATCHES = [(torch.tensor([[x]]), torch.zeros(1, 1)) for x in (1.0, 2.0)]
LOSSES, GRADIENT, UPDATED = [9.0, 25.0], 13.0, 2 - 13 / 16


def model():
    made = nn.Linear(1, 1)
    made.weight.data.fill_(2)
    made.bias.data.fill_(1)
    made.bias.requires_grad_(False)
    return made


def named(weight, bias=1.0, dtype=torch.float32):
    weight = None if weight is None else torch.tensor([[weight]], dtype=dtype)
    return iter([("extra", None), ("weight", weight), ("bias", torch.tensor([bias], dtype=dtype))])


def step(rank, loss=1.0, gradient=GRADIENT, weight=UPDATED, twin=None, precision="fp32"):
    """Each rank has one of the batches. `loss` scales its loss."""
    checker = ReferenceChecker(
        rank,
        model(),
        precision=PRECISIONS[precision],
        loss=F.mse_loss,
        optimizer=functools.partial(torch.optim.SGD, lr=1 / 16),
        twin=twin,
    )
    checker.replicas = range(rank.world_size)
    losses, mine = torch.tensor([LOSSES[rank.index] * loss]), slice(rank.index, rank.index + 1)
    checker.after_backward("step 1", losses, named(gradient, bias=0.0), lambda: (BATCHES, mine))
    checker.after_update("step 1", named(weight))
    return checker


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, None),
        ({"loss": 1 + 2e-6, "gradient": GRADIENT * (1 + 2e-6), "weight": UPDATED + 2e-6}, None),
        ({"loss": 1 + 3e-5}, "step 1: loss on rank 0 has error"),
        ({"gradient": GRADIENT * 1.001}, "step 1: gradient of weight on rank 0 has error"),
        ({"gradient": None}, "step 1: gradient of weight on rank 0 is missing"),
        ({"weight": UPDATED * 1.001}, "step 1: parameter weight on rank 0 has error"),
        ({"weight": None}, "step 1: parameter weight on rank 0 is missing"),
        ({"loss": 1.01, "precision": "fp8"}, None),
        (
            {"loss": 1.01, "precision": "fp8", "twin": lambda made: made.bfloat16()},
            "step 1: loss, against the single-process twin, on rank 0 has error",
        ),
    ],
)
def test_a_step_is_held_against_the_reference(on_ranks, options, complaint):
    for error in on_ranks(2, functools.partial(step, **options)):
        assert str(error).startswith(complaint) if complaint else error is None


@pytest.mark.parametrize(("what", "right"), [("gradient", GRADIENT), ("weight", UPDATED)])
def test_replicas_must_agree_exactly_though_both_are_close(on_ranks, what, right):
    errors = on_ranks(2, lambda rank: step(rank, **{what: right * (1 + 1e-6 * rank.index)}))
    assert all("replicas must hold the same bits" in str(error) for error in errors)


def test_the_worst_errors_are_kept_by_kind(rank):
    checker = step(rank, loss=1 + 2**-18, twin=lambda made: made)
    errors = {"loss_error": 2**-18, "gradient_error": 0, "parameter_error": 0}
    twins = {"twin_loss_error": 2**-18, "twin_gradient_error": 0}
    assert checker.worst == errors | twins
    checker.after_update("step 2", named((UPDATED - 13 / 16) * (1 + 2**-18)))
    assert checker.worst["parameter_error"] == 2**-18


def test_restored_parameters_must_be_the_same_bits(rank):
    checker = step(rank)
    checker.unchanged("restored", named(UPDATED))
    with pytest.raises(WrongResult, match="restored: parameter weight on rank 0 has error"):
        checker.unchanged("restored", named(UPDATED * (1 + 1e-6)))


def test_a_tensor_that_changes_after_its_check_is_not_the_next_steps_start(rank):
    checker, live = step(rank), dict(named(UPDATED - 13 / 16))
    checker.after_update("step 2", iter(live.items()))
    live["weight"] += 1
    checker.unchanged("restored", named(UPDATED - 13 / 16))
    with pytest.raises(WrongResult):
        checker.unchanged("restored", iter(live.items()))


@pytest.mark.parametrize(
    ("loss", "gradients", "parameters", "complaint"),
    [
        (1.0, {"weight": [1, 1]}, {"weight": [1, 1], "bias": [1, 1]}, None),
        (torch.nan, {"weight": [1, 1]}, {}, "step 1: loss on rank 0 is not finite"),
        (1.0, {"bias": [1, 1]}, {}, "step 1: gradient of weight on rank 0 is missing"),
        (1.0, {"weight": [1, 2]}, {}, "step 1: gradient of weight on rank 1 differs"),
        (
            1.0,
            {"weight": [1, 1]},
            {"weight": [1, 1]},
            "step 1: parameter bias on rank 0 is missing",
        ),
    ],
)
def test_without_a_reference_ranks_must_agree(on_ranks, loss, gradients, parameters, complaint):
    def body(rank):
        def own(values):
            return ((name, torch.tensor(by_rank[rank.index])) for name, by_rank in values.items())

        checker = AgreementChecker(rank, model())
        checker.replicas = [0, 1]
        checker.after_backward("step 1", torch.tensor(loss + rank.index), own(gradients), None)
        checker.after_update("step 1", own(parameters))

    for error in on_ranks(2, body):
        assert str(error).startswith(complaint) if complaint else error is None
