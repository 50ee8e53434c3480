"""The figures of calibration, on made-up evaluations."""

import math

import pytest
import torch

from harness.training.precision import PRECISIONS, Precision
from harness.training.reference import Evaluation
from harness.training.tolerances import Calibration, Overrides, Rounding, fit, largest

BF16, FP16, FP32 = (PRECISIONS[name] for name in ("bf16", "fp16", "fp32"))


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def evaluation(loss=2.0, **gradients):
    return Evaluation(doubles(loss, 1, 1, 1), {n: doubles(*g) for n, g in gradients.items()})


EXACT = evaluation(w=(4, 0), zero=(0,))


def tolerances(calibration):
    return calibration.loss(2), *map(calibration.gradient, ("w", "zero")), calibration.factor()


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        (BF16, (5e-3, 5 * 2**-8, 0, 2**-9)),
        (FP16, (1e-3, 5 * 2**-11, 2**-23, 2**-12)),
        (FP32, (1e-5, 5 * 2**-19, 0, 1e-5)),
        (Precision(torch.float32, 0.25, 0.5), (0.25, 0.5, 0.5, 0.5)),
    ],
)
def test_before_any_draw_a_tolerance_is_what_adding_up_rounds(precision, expected):
    calibration = Calibration(precision, EXACT, lambda index: EXACT)
    assert tolerances(calibration) == expected
    assert calibration.draw() is bool(precision.rounding)


def test_a_tolerance_is_three_times_the_furthest_draw_that_did_not_overflow():
    draws = [
        evaluation(2.1, w=(4.1, 0.1), zero=(0.1,)),
        evaluation(math.inf, w=(math.nan, 0), zero=(math.inf,)),
        evaluation(1.5, w=(3, 0.5), zero=(-0.25,)),
        evaluation(w=(4, 0)),
    ]
    calibration = Calibration(BF16, EXACT, draws.__getitem__, draws=4)
    assert (calibration.draw(), calibration.gradient("zero")) == (True, 0)
    assert [calibration.draw() for _ in draws] == [True, True, True, False]
    assert tolerances(calibration) == (0.75, 0.75, 0.75, 0.75)
    assert calibration.loss(0) == 1.5


def test_the_fit_is_over_the_gradients_that_both_have_in_one_shape():
    expected = {"a": doubles(3), "b": doubles(4, 0), "absent": doubles(9), "odd": doubles(9)}
    actual = {"a": doubles(6).float().to_sparse(), "b": doubles(8, 2.5), "odd": doubles(1, 1)}
    assert fit(actual, expected) == (2, 0.5)
    assert fit(actual, actual | {"a": doubles(6)}) == (1, 0)
    assert fit(actual, {"a": doubles(0)}) == (1, 0)
    assert (largest(doubles(1, -2)), largest(doubles())) == (2, 0)


def test_the_first_matching_override_holds():
    overrides = Overrides({"parameter w": 0, "parameter *": 1}, ["w", "v"])
    assert [overrides.get(name, 7) for name in ("parameter w", "parameter v", "loss")] == [0, 1, 7]
    assert Overrides({"gradient norm": 2}, ["w"]).get("gradient norm") == 2
    with pytest.raises(ValueError, match="give 0 or more"):
        Overrides({"loss": "1"}, [])


def moved(size, seed=0, precision=BF16, dtype=torch.float32, gradient=1.0):
    """By what share an operator's result, and its gradient, differ from what they should be."""
    x = torch.full((size,), 3.0, dtype=dtype, requires_grad=True)
    with Rounding(precision, seed):
        y = torch.mul(x, other=1)
    y.backward(torch.full_like(y, gradient))
    return y.detach().double() / 3 - 1, x.grad.double() / gradient - 1


@pytest.mark.parametrize("size", [4000, 200_000])
def test_rounding_moves_results_and_gradients_both_ways_by_up_to_its_share(size):
    result, gradient = moved(size)
    for shares in (result, gradient):
        assert (shares.min(), shares.max()) == pytest.approx((-(2**-8), 2**-8), rel=0.01)
    assert abs(torch.corrcoef(torch.stack([result, gradient]))[0, 1]) < 0.1
    assert torch.equal(moved(size)[0], result) and not torch.equal(moved(size, 1)[0], result)


def test_rounding_is_no_finer_than_the_type_and_knows_that_fp16_underflows():
    assert 0 < moved(1000, precision=FP32, dtype=torch.bfloat16)[0].abs().max() < 2**-7
    assert (moved(10, precision=FP16, gradient=1e-9)[1] == -1).all()
    assert moved(10, gradient=1e-9)[1].abs().max() < 2**-7


def test_rounding_leaves_what_nothing_rounds():
    x = torch.ones(4, 8, requires_grad=True)
    y = x * 1
    with Rounding(BF16, 0):
        kept = [y.t(), torch.t(input=y), y.contiguous(), y.mean(), y.detach() * 1, y.cfloat()]
        kept.append(y.to_sparse())
        values, indices = y.max(0)
    assert all((tensor.to_dense() == 1).all() for tensor in kept)
    assert (values != 1).any() and (indices == 0).all()


def test_rounding_lets_a_sparse_gradient_through():
    weight = torch.ones(4, 2, requires_grad=True)
    with Rounding(BF16, 0):
        scaled = weight * 1
    torch.nn.functional.embedding(torch.tensor([1]), scaled, sparse=True).sum().backward()
    assert weight.grad.to_dense().sum(1).tolist() == [0, 2, 0, 0]
