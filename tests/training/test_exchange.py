from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import WrongResult
from harness.training.buffers import COLUMNS, Buffers
from harness.training.exchange import Call, Exchange, unlike


def reducing(change, op="sum", dtype=torch.float32, **options):
    """A body whose all_reduce gives the right result, and then `change(rank index, output)`."""

    def body(rank):
        exchange = Exchange(rank, None, dtype, op, 8)
        output, expected = exchange.inputs.reduced(8), exchange.inputs.reduced(8)
        change(rank.index, output)
        exchange.verify("all_reduce", Call(lambda: None, output, expected, **options))

    return body


def last_bits(ranks, mask=1):
    def change(index, output):
        output.view(torch.int32)[5:7] ^= mask * (index in ranks)

    return change


@pytest.mark.parametrize(
    ("wrong", "copies", "culprits"), [([1], 2, [1]), ([1], 1, []), ([1, 2], 3, [])]
)
def test_one_wrong_bit_fails_every_member(on_ranks, wrong, copies, culprits):
    for error in on_ranks(3, reducing(last_bits(wrong), copies=copies)):
        assert str(error).startswith("all_reduce of float32 sum: element 5 on rank 1 is ")
        assert str(error).endswith(f"(2 wrong there; {len(wrong)} of 3 ranks are wrong)")
        assert error.culprits == culprits


def test_the_values_and_their_sender_are_named(on_ranks):
    def body(rank):
        call = Call(
            lambda: None, torch.tensor([1.0, 7.0]), torch.tensor([1.0, 2.0]), lambda at: at - 1
        )
        Exchange(rank, None, torch.float32, None, 2).verify("all_gather", call)

    [error] = on_ranks(1, body)
    assert "element 1 on rank 0, sent by rank 0, is 7.0, not 2.0" in str(error)


@pytest.mark.parametrize(
    ("op", "ranks", "mask", "passes"),
    [("sum", 3, 0, True), ("avg", 3, 1, True), ("avg", 3, 64, False), ("avg", 2, 1, False)],
)
def test_only_an_average_that_must_round_has_a_tolerance(on_ranks, op, ranks, mask, passes):
    errors = on_ranks(ranks, reducing(last_bits([0], mask), op))
    assert [type(error) for error in errors] == [type(None) if passes else WrongResult] * ranks


def test_a_tolerance_is_relative_however_small_the_values(on_ranks):
    def body(rank):
        call = Call(lambda: None, torch.tensor([1e-9]), torch.tensor([2e-9]))
        Exchange(rank, None, torch.float32, "avg", 1).verify("all_reduce", call)

    assert all(isinstance(error, WrongResult) for error in on_ranks(3, body))


@pytest.mark.parametrize("spoil", [lambda rows: rows[1].zero_(), lambda rows: rows.reverse()])
def test_a_corrupt_all_gather_can_neither_hide_nor_move_a_fault(on_ranks, spoil):
    for error in on_ranks(2, reducing(last_bits([1])), lambda index, received: spoil(received)):
        assert "arrived corrupted" in str(error) and error.culprits == []


def test_an_output_buffer_starts_out_wrong_in_every_bit():
    expected = torch.tensor([0.0, 1.5])
    assert (unlike(expected).view(torch.int32) ^ expected.view(torch.int32)).tolist() == [-1, -1]


def test_a_corrupt_all_gather_still_tells_each_rank_its_own_finding(on_ranks):
    errors = on_ranks(2, reducing(last_bits([1])), lambda index, received: received.reverse())
    assert [str(error).partition(" on rank")[0] for error in errors] == [
        "all_reduce of float32 sum: the result is right",
        "all_reduce of float32 sum: element 5 is wrong",
    ]


@pytest.mark.parametrize("shaped", [lambda x: x.view(2, 2), lambda x: [x[:1], x[1:].view(3, 1)]])
def test_an_output_of_any_shape_or_in_parts_is_counted_end_to_end(rank, shaped):
    call = Call(lambda: None, shaped(torch.tensor([0.0, 1, 2, 9])), torch.arange(4.0))
    with pytest.raises(WrongResult, match=r"element 3 on rank 0 is 9\.0, not 3\.0"):
        Exchange(rank, None, torch.float32, None, 4).verify("gather", call)


@pytest.mark.parametrize("role", ["input", "output", "both"])
def test_a_write_beside_a_buffer_or_into_an_input_is_wrong_though_the_result_is_right(rank, role):
    values, group = torch.arange(4.0 * COLUMNS), dist.new_group([0])
    exchange = Exchange(rank, group, torch.float32, None, 4, buffers=Buffers("strided", role))
    buffer = getattr(exchange, role)(values)
    assert buffer.stride(1) == 2
    assert torch.equal(buffer.flatten(), values) is (role != "output")
    call = Call(lambda: None, values, values)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as shared:
        exchange.verify("scatter", call)
    assert shared.call_args.kwargs["group"] is group
    buffer.as_strided((1,), (1,), buffer.storage_offset() + (role != "input")).fill_(-7)
    said = (
        r"^scatter of float32 .* in the group of ranks \[0\]: on rank 0, 1 elements .*overwritten"
    )
    with pytest.raises(WrongResult, match=said) as wrong:
        exchange.verify("scatter", call)
    assert wrong.value.culprits == []


def test_a_buffer_that_is_both_input_and_output_has_a_layout_only_when_all_have(rank):
    exchange = Exchange(rank, None, torch.float32, None, 4, buffers=Buffers("strided", "input"))
    assert exchange.both(torch.zeros(COLUMNS)).stride(1) == 1
