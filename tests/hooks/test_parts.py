"""The parts of the hooks that need no job."""

from types import SimpleNamespace

import pytest

from harness.cli.hooks import hook_options
from harness.errors import UsageError
from harness.rank.hooks.guard import Guard
from harness.rank.hooks.printed import Printed
from harness.rank.hooks.thinning import Thinned


def kept(steps):
    series = Thinned(16, head=2)
    for step in range(1, steps + 1):
        series.add(step, step)
    return series.curve().steps


def test_thinning_is_bounded_and_alike_for_jobs_of_any_length():
    assert kept(16) == list(range(1, 17))
    assert kept(100) == [1, 2, *range(8, 100, 8), 100]
    assert len(kept(10_000)) <= 19
    assert {step for step in kept(1000) if step < 300} <= set(kept(300))


@pytest.mark.parametrize(
    ("pattern", "pieces", "values"),
    [
        (r"acc (\S+)", ["acc 0.", "5, and so on\r\n", "acc -1e-3"], [0.5, -0.001]),
        (r"acc (\S+)", ["acc \x1b[32m12%\x1b[0m\racc 1,024.5\n"], [12, 1024.5]),
        (r"top1=[\d.]+", ["top1=3 top1=4\n"], [3, 4]),
        (r"'loss': (\S+)", ["{'loss': '4.17', 'epoch': 1}\n"], [4.17]),
    ],
)
def test_a_metric_is_read_however_it_is_written(pattern, pieces, values):
    printed = Printed({"m": pattern}, lambda: None)
    for piece in pieces:
        printed.written("stdout", piece)
    printed.end()
    assert printed.curves()["m"].values == values


@pytest.mark.parametrize("given", [["acc"], ["=x"], ["acc=("], ["a=1", "a=2"]])
def test_a_metric_that_cannot_be_read_is_refused(given):
    with pytest.raises(UsageError, match="--metric"):
        hook_options(metric=given)


def test_a_hook_that_fails_is_switched_off_and_the_jobs_own_errors_pass():
    guard, calls = Guard(), []

    def failing(*_):
        calls.append(1)
        raise RuntimeError("ours")

    library = SimpleNamespace(invert=lambda x: 1 / x)
    guard.around(library, "invert", guard.safe(failing, "part"))
    assert [library.invert(2), library.invert(4)] == [0.5, 0.25]
    assert (calls, list(guard.errors)) == ([1], ["part"])
    with pytest.raises(ZeroDivisionError):
        library.invert(0)
