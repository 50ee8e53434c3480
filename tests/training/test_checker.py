"""The checks of one step, on a model of one weight and one frozen bias: y = 2x + 1."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import WrongResult
from harness.training import PRECISIONS
from harness.training.agreement import AgreementChecker
from harness.training.checker import ReferenceChecker
from harness.training.reference import Evaluation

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


def backward(rank, loss=1.0, gradient=GRADIENT, precision="fp32", made=model, bias=0.0, **options):
    """Each rank has one of the batches. `loss` scales its loss."""
    checker = ReferenceChecker(
        rank,
        made(),
        precision=PRECISIONS[precision],
        optimizer=functools.partial(torch.optim.SGD, lr=1 / 16),
        loss=F.mse_loss,
        **{"twin": None} | options,
    )
    checker.replicas = range(rank.world_size)
    losses, mine = torch.tensor([LOSSES[rank.index]]) * loss, slice(rank.index, rank.index + 1)
    checker.after_backward("step 1", losses, named(gradient, bias), lambda: (BATCHES, mine))
    return checker


def step(rank, weight=UPDATED, clip=(), frozen=1.0, **options):
    """`clip` is the most that the norm may be, and what the run says that it was."""
    checker = backward(rank, **options)
    checker.after_update("step 1", named(weight, frozen), *clip)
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
        ({"bias": 1e-9}, "step 1: gradient of bias, which is frozen, on rank 0 has error"),
        ({"frozen": 1 + 1e-6}, "step 1: parameter bias, which is frozen, on rank 0 has error"),
        ({"frozen": 1.1, "tolerances": {"parameter bias": 0.2}}, None),
        ({"loss": 1.1, "tolerances": {"loss": 0.2}}, None),
        ({"clip": (20,)}, None),
        ({"clip": (1,), "weight": 2 - 1 / 16}, None),
        ({"clip": (1,)}, "step 1: parameter weight on rank 0 has error"),
        ({"clip": (None, GRADIENT * 1.00004)}, None),
        ({"clip": (None, GRADIENT * 1.00006)}, "step 1: gradient norm on rank 0 has error"),
        ({"clip": (None, GRADIENT * 1.007), "precision": "bf16"}, None),
        ({"clip": (8, 16), "weight": 2 - 13 / 32, "tolerances": {"gradient norm": 1}}, None),
        ({"schedule": lambda steps: 0.5, "weight": 2 - 13 / 32}, None),
        ({"grouped": lambda made: [{"params": [made.weight], "lr": 0}], "weight": 2}, None),
        ({"device": torch.device("cpu")}, None),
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


def test_losses_and_reported_norms_need_not_be_the_same_bits(on_ranks):
    errors = on_ranks(2, lambda rank: step(rank, clip=(None, GRADIENT + 1e-5 * rank.index)))
    assert errors == [None, None]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"gradient": GRADIENT * 2}, "; the gradients are 2 times the reference's"),
        ({"weight": 2 - 13 / 32}, "; the updates are 0.5 times the reference's"),
        ({"weight": 2 - 13 / 8, "frozen": 1.3}, "; the updates are 2 times the reference's"),
        ({"weight": 2 - 13 / 8, "frozen": 1.35}, "; the updates' norm is 2.05 of the reference's"),
        ({"weight": 2 - 13 / 16 * 1.2, "frozen": 1.09}, "are 1.2 times the reference's"),
        ({"weight": 2 - 13 / 16 * 1.2, "frozen": 1.1}, "norm is 1.21 of the reference's"),
        ({"gradient": None, "bias": 0.0}, "is missing"),
        ({"gradient": torch.nan}, "is not finite"),
    ],
)
def test_a_failure_says_how_the_whole_compares_since_known_bugs_go_by_it(rank, options, ending):
    with pytest.raises(WrongResult) as wrong:
        step(rank, **options)
    assert ending in str(wrong.value)
    assert str(wrong.value).count("reference's") == ending.count("reference's")


def test_the_rank_with_the_wrong_update_is_the_culprit(on_ranks):
    errors = on_ranks(2, lambda rank: step(rank, weight=UPDATED + rank.index))
    assert [list(error.culprits) for error in errors] == [[1], [1]]


def test_a_loss_in_16_bits_may_be_off_by_two_of_its_steps(rank):
    def check(loss):
        checker = backward(rank)
        losses, mine = torch.tensor([loss], dtype=torch.bfloat16), slice(1)
        checker.after_backward("", losses, named(GRADIENT, 0.0), lambda: (BATCHES, mine))

    check(9.125)
    with pytest.raises(WrongResult, match="loss on rank 0 has error"):
        check(9.1875)


@pytest.mark.parametrize(
    ("precision", "state", "complaint"),
    [
        ("fp32", {"weight": UPDATED, "bias": 1}, None),
        ("fp32", {"weight": 2, "bias": 1}, "saved: weight on rank 0 has error"),
        ("fp32", {"weight": UPDATED}, "saved: bias on rank 0 is missing"),
        ("fp32", None, "saved: weight on rank 0 is missing"),
        ("bf16", {"weight": UPDATED + 1e-6, "bias": 1}, None),
    ],
)
def test_an_export_holds_the_checked_weights_on_rank_0(on_ranks, precision, state, complaint):
    def body(rank):
        checker = step(rank, UPDATED + 1e-6 * (precision == "bf16"), precision=precision)
        shapes, dtype = {"weight": (1, 1), "bias": (1,)}, PRECISIONS[precision].dtype
        whole = state and {n: torch.full(shapes[n], v, dtype=dtype) for n, v in state.items()}
        checker.exported("saved", None if rank.index else whole)

    for error in on_ranks(2, body):
        assert str(error).startswith(complaint) if complaint else error is None


def test_an_export_may_be_rounded_only_to_the_runs_own_type_and_keeps_its_buffers(rank):
    def counting():
        made = model()
        made.register_buffer("count", torch.zeros(()))
        return made

    checker = step(rank, UPDATED + 1e-6, made=counting)
    state = dict(named(UPDATED + 1e-6))
    checker.exported("saved", state | {"count": torch.ones(())})
    with pytest.raises(WrongResult, match="count on rank 0 is missing"):
        checker.exported("saved", state)
    with pytest.raises(WrongResult, match="weight on rank 0 has error"):
        checker.exported("saved", dict(named(UPDATED, dtype=torch.bfloat16)))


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


def watched(seen):
    """A model that tells the weight and input of each call, to itself or to a copy."""
    made = model()
    made.register_forward_pre_hook(lambda own, inputs: seen.append((own.weight.data * 1, *inputs)))
    return made


@pytest.mark.parametrize(
    ("device", "dtype", "draws"),
    [(None, torch.float64, 16), (torch.device("cpu"), torch.float32, 4)],
)
def test_the_reference_is_in_float64_unless_it_has_a_device(rank, device, dtype, draws):
    seen = []
    checker = backward(rank, made=lambda: watched(seen), device=device)
    assert seen[0][0].dtype == checker.optimizer.weights["weight"].dtype == dtype
    seen.clear()
    with pytest.raises(WrongResult):
        checker.after_backward("", torch.zeros(2), named(0), lambda: (BATCHES, slice(2)))
    assert len(seen) == len(BATCHES) * (1 + draws)


def test_the_reference_rounds_inputs_as_the_run_does_and_its_draws_round_weights_too(rank):
    seen, nearly = [], 1 + 2**-12
    checker = backward(rank, made=lambda: watched(seen), precision="bf16")
    checker.weights["weight"] *= nearly
    seen.clear()
    batches = [(x * nearly, y) for x, y in BATCHES]
    with pytest.raises(WrongResult):
        checker.after_backward("", torch.zeros(2), named(0), lambda: (batches, slice(2)))
    assert [[t.item() for t in seen[call]] for call in (0, 2)] == [[2 * nearly, 1], [2, 1]]


def plain_checker(rank, made, twin=None):
    options = {"precision": PRECISIONS["fp32"], "loss": F.mse_loss, "twin": twin}
    return ReferenceChecker(rank, made, optimizer=torch.optim.SGD, **options)


def test_a_twin_is_made_from_a_copy(rank):
    made = nn.Sequential(model())
    plain_checker(rank, made, twin=lambda copy: copy.bfloat16())
    assert made[0].weight.dtype == torch.float32


def test_inputs_take_the_models_widest_type_and_only_dropout_leaves_training_mode(rank):
    seen, made = [], nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(), nn.Tanh().eval())
    made.counts = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
    made.narrow = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    made.register_forward_pre_hook(
        lambda own, _: seen.append(([m.training for m in own], int(own[0].num_batches_tracked)))
    )
    checker = plain_checker(rank, made)
    for names in (["1"], []):
        seen.clear()
        assert checker.stop_dropout(torch.randn(8, 1, dtype=torch.float64)) == names
    assert seen[0] == ([True, False, False], 0)


def limits(rank, found, expected, exact_size, is_twin, loss_type=torch.float32):
    """Each subject's tolerance, where calibration gives a gradient 0.25 and the factor 0.5."""
    calibration = mock.Mock(sizes={"weight": exact_size, "bias": 1})
    calibration.gradient.return_value, calibration.factor.return_value = 0.25, 0.5
    sides = (
        Evaluation(torch.ones(1, dtype=loss_type), {"weight": torch.tensor(values)})
        for values in (found, expected)
    )
    pairs = backward(rank)._pairs(*sides, calibration, is_twin)
    return [(pair.actual, pair.tolerance()) for pair in pairs[1:]]


@pytest.mark.parametrize(
    ("exact", "twin", "tolerance"), [(4, 2.0, 0.5), (1, 8.0, 0.1), (0, 0.5, 0.5), (2, 0.0, 0.5)]
)
def test_against_a_twin_a_gradient_may_be_as_far_off_as_against_the_reference(
    rank, exact, twin, tolerance
):
    assert limits(rank, [twin], [twin], exact, is_twin=True)[0][1] == tolerance


def test_the_common_factor_allows_for_the_losss_rounding_and_a_tenth_of_the_rest(rank):
    _, (factor, tolerance) = limits(rank, [2.0, 1.0], [1.0, 0.0], 1, False, torch.bfloat16)
    assert (factor, tolerance) == (2, pytest.approx(2**-8 + 0.1 + 0.5))


@pytest.mark.parametrize(("tolerance", "noise"), [(0.5, set()), (1, {"gradient of weight"})])
def test_the_share_of_a_tolerance_that_was_used_is_kept(rank, tolerance, noise):
    checker = backward(rank, gradient=GRADIENT * 1.25, tolerances={"gradient of w*": tolerance})
    assert (checker.tolerance_used, checker.mere_noise) == (0.25 / tolerance, noise)
