"""Where --diverge draws the line between rounding and a fault, on made-up fingerprints."""

import math
from dataclasses import asdict, astuple

import pytest

from harness.model.evidence import RankEvidence
from harness.model.learning import Curve, Fingerprints, Learning
from tests.hooks.variants import compared, launch_of

FP32, BF16, SIZE = 2**-23, 2**-7, 10_000
STEP = ["input", "output a", "output b", "loss", "gradient b", "gradient a", "parameter a"]


def row(norm=0.0, whole=0.0, size=SIZE, bits=None):
    """A tensor whose norm is 2 on the baseline, and that differs from it by these shares."""
    same = not (norm or whole)
    return [size, int(not same) if bits is None else bits, 2 * (1 - norm), 1 + 2 * whole, 2 * whole]


def rank(changes=None, epsilon=FP32, steps=(1, 2, 3), pipelined=False, size=SIZE, moved=0.0):
    """`changes` has rows by step and tensor. Parameters are `moved` from their initial values."""
    names = ["initial-parameter a", *STEP]
    usual = dict.fromkeys(names, row(size=size)) | {names[0]: row(whole=moved, size=size)}
    rows = [
        [
            [index, *(changes or {}).get((step, name), usual[name])]
            for index, name in enumerate(names)
            if index or step == 1
        ]
        for step in steps
    ]
    tensors = [list(name.partition(" ")[::2]) for name in names]
    return Fingerprints(tensors, Curve(list(steps), rows), epsilon, pipelined)


@pytest.fixture
def compare(tmp_path_factory):
    def compare(old, new, **manifest):
        """Each side is a list of launches, each a list of ranks."""

        def evidence(index, prints):
            seen = Learning(3, model="m", weights=1, seed=0, fingerprints=prints)
            return RankEvidence(index, finished=True, exit_code=0, learning=seen)

        launches = [
            launch_of([evidence(*item) for item in enumerate(ranks)], stack, repeat)
            for stack, side in (("old", old), ("new", new))
            for repeat, ranks in enumerate(side, 1)
        ]
        return compared(tmp_path_factory.mktemp("run") / "run", launches, **manifest)

    return compare


@pytest.fixture
def first(compare):
    def first(changes, own=None, **how):
        """The step and tensor that diverge. `own` is how the baseline's second launch differs."""
        old = [[rank(**how)], *([[rank(own, **how)]] if own else [])]
        result = compare(old, [[rank(changes, **how)]])
        found = result.tensors[0].divergence
        assert result.exit_status == bool(found)
        return found and (found.step, f"{found.tensor} {found.module}".strip())

    return first


def test_a_divergence_is_told_whole(compare):
    changes = {(4, "output b"): row(0.01, 0.02), (4, "loss"): row(0.5)}
    steps = {"steps": (1, 2, 4)}
    late = rank({(4, "output b"): row(0.01, 0.01)}, **steps)
    (tensors,) = compare(
        [[rank(**steps)] * 3], [[rank(**steps), rank(changes, **steps), late]]
    ).tensors
    assert asdict(tensors.divergence) == {
        "case": "job[ranks=2]",
        "stack": "new",
        "baseline": "old",
        "step": 4,
        "after_step": 2,
        "module": "b",
        "tensor": "output",
        "rank": 1,
        "difference": pytest.approx(0.01),
    }
    assert (tensors.likeness, tensors.steps) == ("diverged", 3)
    assert tensors.sentence.startswith("job[ranks=2] on new against old: diverges at step 4 (the")


def test_a_divergence_is_a_failing_change(compare):
    (change,) = compare([[rank()]], [[rank({(2, "output a"): row(0.5)})]]).changes
    assert astuple(change)[:5] == ("job[ranks=2]", "new", "old", "tensors", "drift")
    assert (change.unit, change.note, change.fails) == ("", "step 2, output of module a", True)


def test_the_rank_that_differs_far_more_is_named_and_a_norm_that_agrees_hides_nothing(compare):
    ranks = [rank({(1, "input"): row(0.001, share)}) for share in (0.01, 0.025)]
    found = compare([[rank()] * 2], [ranks]).tensors[0].divergence
    assert (found.rank, found.after_step, found.difference) == (1, 0, pytest.approx(0.025))


def test_alike_stacks_are_identical_or_within_rounding_in_any_launch(compare):
    def likeness(*launches):
        result = compare([[rank()]], [[launch] for launch in launches])
        (tensors,) = result.tensors
        return result.exit_status, tensors.likeness, tensors.steps, tensors.largest

    rounded, wrong = (rank({(2, "loss"): row(1e-6, share)}) for share in (2e-6, 1))
    assert likeness(rank()) == (0, "bit-identical", 3, 0)
    assert likeness(rank({(2, "loss"): row(bits=1)})) == (0, "within rounding", 3, 0)
    assert likeness(rounded, rank()) == (0, "within rounding", 3, pytest.approx(2e-6))
    assert likeness(rank(), rounded, wrong)[:2] == (1, "diverged")


def test_a_checksum_that_agrees_by_chance_hides_no_other_norm(first):
    assert first({(2, "loss"): row(0.1, bits=0)}) == (2, "loss")


@pytest.mark.parametrize(
    ("old", "new"), [(rank(), rank(steps=(4, 5))), (rank(), None), (None, rank()), (None, None)]
)
def test_what_was_asked_for_and_cannot_be_compared_is_no_pass(compare, old, new):
    result = compare([[old]], [[new]], request={"hooks": {"diverge": True}})
    assert (result.exit_status, result.tensors[0].likeness) == (3, "not compared")


def test_a_stack_or_rank_that_kept_no_fingerprints_is_left_out(compare):
    assert compare([[rank()]], [[None]]).tensors == []
    assert compare([[rank(), rank()]], [[rank(), None]]).tensors[0].likeness == "bit-identical"


def test_in_a_pipeline_a_later_stages_output_comes_before_an_earlier_ones_parameters(compare):
    changes = [{(2, "parameter a"): row(0.5)}, {(2, "output b"): row(0.5)}]
    old, new = ([[rank(own, pipelined=True) for own in side]] for side in ([{}, {}], changes))
    assert compare(old, new).tensors[0].divergence.tensor == "output"


def test_only_an_input_diverges_by_its_size(first):
    assert first({(2, "output a"): row(0.5, size=8)}) is None
    assert first({(2, "input"): row(size=8)}) == (2, "input")


def test_what_is_not_finite_diverges_unless_it_is_so_on_both(compare, first):
    overflow = {(2, "gradient a"): [SIZE, 1, math.inf, math.nan, 0]}
    assert first(overflow) == (2, "gradient a")
    other = {(2, "gradient a"): [SIZE, 2, math.inf, 0, 0]}
    (tensors,) = compare([[rank(overflow)]], [[rank(other)]]).tensors
    assert (tensors.likeness, tensors.largest) == ("within rounding", 0)
    assert compare([[rank(overflow)]], [[rank(overflow)]]).tensors[0].likeness == "bit-identical"


def test_a_difference_is_a_share_of_the_larger_norm(compare):
    def difference(old, new):
        sides = ([[rank({(2, "loss"): [1, bits, norm, 0, 0]})]] for bits, norm in (old, new))
        (tensors,) = compare(*sides).tensors
        return tensors.divergence.difference if tensors.divergence else tensors.likeness

    assert difference((0, 1), (1, 4)) == difference((0, 4), (1, 1)) == 0.75
    assert difference((0, 0), (1, 0)) == "within rounding"
    assert difference((0, 1), (0, 1 + 1e-6)) == "bit-identical"  # GPUs add up a norm in any order.


def test_the_coarser_stack_and_rank_set_the_precision(compare):
    def diverges(old, new):
        changes = [{}, {(2, "loss"): row(0, 0.01)}]
        ours = [rank(epsilon=epsilon) for epsilon in old]
        return compare([ours], [list(map(rank, changes, new))]).exit_status

    fine, coarse = [FP32, FP32], [BF16, FP32]
    assert [diverges(fine, fine), diverges(coarse, fine), diverges(fine, coarse)] == [1, 0, 0]


def test_only_parameters_tell_how_far_an_update_went(compare):
    large = {(2, "output a"): row(0, 1)}
    new = rank(large | {(2, "parameter a"): row(1e-4)})
    assert compare([[rank(large)]], [[new]]).exit_status == 1


@pytest.mark.parametrize(
    ("tensor", "culprit"), [("output a", 0), ("loss", 0), ("gradient a", 1), ("parameter a", 0)]
)
def test_in_a_pipeline_a_difference_goes_up_the_ranks_and_comes_down(compare, tensor, culprit):
    changed = [{(2, tensor): row(0.1)}, {(2, tensor): row(0.9)}][:: 1 - 2 * culprit]
    changed[1 - culprit] |= (
        {(2, "gradient b" if culprit else "input"): row(0.9)} if tensor != "parameter a" else {}
    )
    old, new = ([[rank(own, pipelined=True) for own in side]] for side in ([{}, {}], changed))
    found = compare(old, new).tensors[0].divergence
    assert (found.rank, f"{found.tensor} {found.module}".strip()) == (culprit, tensor)


EARLIER = {(1, "output a"): row(5e-5, 2e-4)}
GRADIENTS = {(1, "gradient b"): row(1e-4, 4e-4)}
BOTH = EARLIER | {(1, "gradient b"): row(4e-3, 1e-2)}


@pytest.mark.parametrize(
    ("tensor", "norm", "whole", "earlier", "how"),
    [
        ("output b", 1e-4, 3e-4, {}, {}),
        ("output b", BF16 * 0.52, BF16 * 8, {}, {"epsilon": BF16}),
        ("output b", BF16 * 1.5, BF16 * 8, {}, {"epsilon": BF16, "size": 4}),
        ("output b", 5e-4, 2e-3, EARLIER, {}),
        ("output b", 2e-4, 2e-3, {(1, "output a"): row(0, 2e-4, size=16)}, {"size": 16}),
        ("output b", 1.5e-4, 3e-3, {(1, "input"): row(0, 2.9e-4, size=240)}, {"size": 240}),
        ("output b", 1e-4, 3e-4, GRADIENTS, {}),
        ("gradient a", 2e-4, 9e-4, {}, {}),
        ("gradient a", 1e-3, 4e-3, GRADIENTS, {}),
        ("gradient a", 5e-3, 3e-2, EARLIER, {}),
        ("gradient a", 4e-2, 1e-1, BOTH, {}),
        ("parameter a", 5e-6, 5e-6, {}, {}),
        ("parameter a", BF16 * 0.52, BF16 * 8, {}, {"epsilon": BF16}),
        ("parameter a", 4.05e-4, 4.05e-4, EARLIER, {}),
        ("parameter a", 1.05e-4, 1.05e-4, {}, {"moved": 0.1}),
        ("parameter a", 1.005e-3, 1.005e-3, {}, {"moved": 5}),
        ("parameter a", 8.1e-3, 8.1e-3, GRADIENTS, {"moved": 0.1}),
    ],
)
def test_the_limits_of_rounding(first, tensor, norm, whole, earlier, how):
    def at(*shares):
        return first(earlier | {(2, tensor): row(*shares, size=how.get("size", SIZE))}, **how)

    assert at(norm * 0.95, whole * 0.95) is None
    assert at(norm * 1.05, 0) == at(0, whole * 1.05) == (2, tensor)


@pytest.mark.parametrize(
    ("own", "share", "diverges"),
    [
        ((2, "loss"), 0.039, False),
        ((2, "loss"), 0.041, True),
        ((1, "loss"), 0.039, False),
        ((3, "loss"), 0.039, True),
        ((1, "gradient a"), 0.039, True),
    ],
)
def test_stacks_may_differ_four_times_as_much_as_the_baselines_launches_have(
    first, own, share, diverges
):
    for unsteady in (row(0.01, 0), row(0, 0.01)):
        others = {(2, "parameter a"): row(1e-6), (3, "input"): row(0.5)}
        found = first({(2, "output a"): row(share)}, {own: unsteady} | others)
        assert bool(found) is diverges
