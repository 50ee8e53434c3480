import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import WrongResult
from harness.rank.outcome import UNSETTLED
from harness.training import Comparison, check_close, check_equal, relative_error
from harness.training.compare import TensorError, checksum, judge


def test_error_is_relative_to_the_largest_expected_value():
    assert relative_error(torch.tensor([1.5, -4.0]), torch.tensor([1.0, -4.0])) == 0.125


def test_error_against_zeros_is_absolute():
    assert relative_error(torch.tensor([0.25]), torch.zeros(1)) == 0.25


def test_empty_tensors_have_no_error():
    assert relative_error(torch.ones(0), torch.ones(0)) == 0


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match="shapes differ"):
        relative_error(torch.ones(1), torch.ones(3))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("side", ["actual", "expected", "both"])
def test_what_is_not_finite_is_never_close(rank, bad, side):
    good, spoilt = torch.ones(3), torch.tensor([1.0, bad, 1.0])
    actual = good if side == "expected" else spoilt
    expected = good if side == "actual" else spoilt
    with pytest.raises(WrongResult, match="x on rank 0 is not finite"):
        check_close(rank, {"x": actual}, {"x": expected}, math.inf)


@pytest.mark.parametrize(
    ("actual", "complaint"),
    [
        ({}, "is missing"),
        ({"x": None}, "is missing"),
        ({"x": torch.ones(1)}, "has the wrong shape"),
        ({"x": torch.full((2,), 1.5)}, "has error 0.5, over the tolerance of 0.1"),
    ],
)
def test_the_message_says_what_is_wrong(rank, actual, complaint):
    with pytest.raises(WrongResult, match=f"step 2: x on rank 0 {complaint}"):
        check_close(rank, actual, {"x": torch.ones(2)}, 0.1, "step 2")


def test_a_pass_returns_the_worst_error(rank):
    expected = {"x": torch.ones(2), "y": torch.ones(2)}
    assert check_close(rank, {"x": torch.ones(2), "y": torch.ones(2) * 1.25}, expected, 0.5) == 0.25


def tensor(*values, dtype=None):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (tensor(3 + 4j), tensor(3 - 4j), 8 / 5),
        (tensor(3 + 4j), tensor(3.0), 4 / 3),
        (tensor(3.0), tensor(3 + 4j), 4 / 5),
        (tensor(2.0**-30 + 1j, dtype=torch.complex128) + 1, tensor(1 + 1j), 2.0**-30.5),
        (tensor(3e38 + 0j), tensor(-3e38 + 0j), 2),
        (tensor(3 + 4j).conj(), tensor(3 + 4j, dtype=torch.complex128), 8 / 5),
        (tensor(2**60 + 1), tensor(2**60), 2.0**-60),
        (tensor(-(2**60) - 1), tensor(-(2**60)), 2.0**-60),
        (tensor(2**62 + 2**11), tensor(2**62 + 2**11 - 1), 2.0**-62),
        (tensor(2**63 - 1), tensor(-(2**63)), 2.0),
        (tensor(2.0**60), tensor(2**60 + 1), 2.0**-60),
        (tensor(2**60 + 1), tensor(2.0**60), 2.0**-60),
        (tensor(2**64 - 1, dtype=torch.uint64), tensor(2**64 - 2, dtype=torch.uint64), 2.0**-64),
        (tensor(2**64 - 1, dtype=torch.uint64), tensor(-1), 2.0**64),
        (tensor(255, dtype=torch.uint8), tensor(-1, dtype=torch.int8), 256),
        (tensor(1.5), tensor(1), 0.5),
        (tensor(1 + 2.0**-40, dtype=torch.float64), tensor(1.0), 2.0**-40),
        (tensor(True, False), tensor(True, True), 1),
        (tensor(0.0, 3.0).to_sparse(), tensor(0.0, 2.0), 0.5),
        (tensor(1e300, 1e-300, dtype=torch.float64), tensor(1e300, 0, dtype=torch.float64), 5e-324),
    ],
    ids=range(20),
)
def test_no_difference_is_rounded_away(rank, actual, expected, error):
    assert relative_error(actual, expected) == pytest.approx(error, rel=1e-9, abs=0)
    assert check_close(rank, {"x": actual}, {"x": actual.clone()}, 0) == 0
    with pytest.raises(WrongResult, match="x on rank 0 has error"):
        check_close(rank, {"x": actual}, {"x": expected}, 0)


def test_an_expected_tensor_that_is_none_is_refused(rank):
    with pytest.raises(ValueError, match="the expected x is None"):
        check_close(rank, {"x": torch.ones(2)}, {"x": None}, 0)


def test_what_was_added_stays_unsettled_until_it_is_settled(rank):
    first, second = Comparison(rank, "step 1"), Comparison(rank, "step 1")
    for comparison in (first, second):
        comparison.add("x", torch.ones(1), torch.ones(1))
        comparison.add("y", torch.ones(1), torch.ones(1))
    first.settle()
    first.settle()
    assert len(UNSETTLED) == 1 and UNSETTLED[0].startswith("step 1: x")
    second.settle()
    assert not UNSETTLED
    second.add("z", torch.ones(1), torch.zeros(1))
    assert len(UNSETTLED) == 1
    with pytest.raises(WrongResult):
        second.settle()
    assert not UNSETTLED


def test_comparing_nothing_is_no_pass(rank):
    with pytest.raises(ValueError, match="nothing to compare"):
        Comparison(rank, "step 1").settle()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.complex128]), st.data())
def test_any_one_bit_changes_the_checksum(dtype, data):
    tensor = torch.linspace(-3, 3, 49).to(dtype)
    flipped = tensor.clone()
    raw = flipped.view(torch.uint8)
    raw[data.draw(st.integers(0, raw.numel() - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum(flipped) != checksum(tensor) == checksum(tensor.clone())


def test_an_even_number_of_flipped_signs_changes_the_checksum():
    values = torch.arange(1.0, 9.0, dtype=torch.float64)
    assert checksum(values) != checksum(-values)


def test_order_changes_the_checksum():
    assert checksum(torch.arange(8.0)) != checksum(torch.arange(8.0).roll(4))


def finding(error=1e-7, bits=7, replicas=0):
    return TensorError(error, 1e-5, bits, replicas)


@pytest.mark.parametrize(
    ("findings", "culprits"),
    [
        ([finding(), finding(1e-2, 8)], [1]),
        ([finding(math.nan, 8), finding()], [0]),
        ([finding(), finding(), finding(bits=8)], [2]),
        ([finding(9.5e-6), finding(1e-4, 8)], [1]),
        # Two are wrong, so the first may be the other's victim.
        ([finding(1.0, 8), finding(), finding(1.0, replicas=2)], []),
        # Everyone received the wrong sum, so anyone may have sent it.
        ([finding(1e-2), finding(1e-2)], []),
        # The other is wrong too, though just within the tolerance.
        ([finding(9e-6), finding(2e-5, 8)], []),
        # Two that disagree within the tolerance: either may be right.
        ([finding(), finding(bits=8)], []),
        # With no replica to vouch for its inputs, a peer may have spoilt them.
        ([finding(replicas=-1), finding(1e-2, replicas=-1)], []),
        ([finding(replicas=0), finding(1e-2, replicas=1)], []),
    ],
)
def test_only_a_rank_that_is_alone_at_fault_is_blamed(findings, culprits):
    with pytest.raises(WrongResult) as caught:
        judge("x", findings)
    assert caught.value.culprits == culprits


def test_only_replicas_must_hold_the_same_bits():
    judge("x", [finding(bits=1), finding(bits=2, replicas=1), finding(bits=1)])
    with pytest.raises(WrongResult, match="rank 2 differs from rank 0's copy"):
        judge("x", [finding(bits=1), finding(bits=2, replicas=1), finding(bits=2)])


def comparing(values, replicas=(), **options):
    """A body in which each rank adds its own of `values`, with nothing expected."""

    def body(rank):
        comparison = Comparison(rank, "step 1", replicas)
        comparison.add("x", values[rank.index], **options)
        comparison.settle()

    return body


def test_every_rank_learns_of_a_replica_that_differs_in_one_bit(on_ranks):
    same = torch.linspace(1, 2, 1000)
    other = same.clone()
    other.view(torch.int32)[0] ^= 1
    errors = on_ranks(3, comparing([same, other, same], [0, 1, 2]))
    assert [error.culprits for error in errors] == [[1]] * 3
    assert on_ranks(2, comparing([same, same], [0, 1])) == [None] * 2
    assert on_ranks(2, comparing([same, other], [0, 1], replicated=False)) == [None] * 2
    assert on_ranks(2, comparing([same, other])) == [None] * 2


@pytest.mark.parametrize(("bad", "words"), [(None, "missing"), (tensor(math.inf), "not finite")])
@pytest.mark.parametrize(("replicas", "culprits"), [([0, 1], [1]), ([], [])])
def test_with_nothing_expected_a_tensor_must_be_finite(on_ranks, bad, words, replicas, culprits):
    for error in on_ranks(2, comparing([tensor(1.0), bad], replicas)):
        assert f"x on rank 1 is {words} (1 of 2 ranks are wrong)" in str(error)
        assert error.culprits == culprits


def test_a_tensor_that_is_not_replicated_blames_no_rank(on_ranks):
    errors = on_ranks(2, comparing([tensor(1.0), None], [0, 1], replicated=False))
    assert [error.culprits for error in errors] == [[], []]


def test_a_corrupt_all_gather_cannot_hide_a_ranks_own_error(on_ranks):
    def spoil(index, received):
        received[1].copy_(received[0])

    right, wrong = on_ranks(2, comparing([tensor(1.0), tensor(math.nan)]), spoil)
    assert right is None and isinstance(wrong, WrongResult)


def test_a_name_cannot_be_added_twice(rank):
    comparison = Comparison(rank, "step 1")
    comparison.add("x", None)
    with pytest.raises(ValueError, match="x was already added"):
        comparison.add("x", torch.ones(1))


def test_a_checksum_is_a_whole_number_that_a_float_holds_exactly():
    large = torch.full((4099,), 2**31 - 1, dtype=torch.int32)
    assert checksum(large) == 4099**2 * (2**31 - 1) % (2**53 - 111)


def test_every_set_of_replicas_is_checked():
    with pytest.raises(WrongResult, match="rank 2 differs from rank 1's copy"):
        judge("x", [finding(), finding(bits=1, replicas=1), finding(bits=2, replicas=1)])


def test_a_librarys_own_books_must_be_equal():
    check_equal("restored", {"steps": 2, "other": 1}, {"steps": 2})
    with pytest.raises(WrongResult, match=r"^restored: steps is 3, not 2$"):
        check_equal("restored", {"steps": 3}, {"steps": 2})
