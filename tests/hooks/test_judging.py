"""Verdicts on made-up curves and timings, where a real job would take too long or vary."""

import math
import random
from dataclasses import astuple, replace

import pytest

from harness.comparison.curves import curve_of, gap_between
from harness.diagnosis.judge import judge
from harness.diagnosis.stragglers import lateness
from harness.model.evidence import RankEvidence
from harness.model.learning import Curve, Learning, Timing
from harness.model.records import Policy
from harness.results.curves import metrics
from harness.results.recording import attempt_of
from tests.hooks.variants import compared, launch_of

FALLING = [5 * 0.9**step for step in range(20)]


def curve(values, first=1):
    return Curve(list(range(first, first + len(values))), list(values))


def job(losses, name="loss", **fields):
    curves = {name: curve(losses), "step": curve([0.1] * len(losses))}
    return Learning(len(losses), curves=curves, model="m", **{"seed": 0, "weights": 1} | fields)


def from_step(step, factor):
    return [loss * (factor if number >= step else 1) for number, loss in enumerate(FALLING, 1)]


def outcome(path, old, new, name="loss", **thresholds):
    launches = [
        launch_of([RankEvidence(0, finished=True, exit_code=0, learning=seen)], stack, repeat)
        for stack, side in (("old", old), ("new", new))
        for repeat, seen in enumerate(side, 1)
    ]
    result = compared(path / "run", launches, policy=Policy(thresholds=thresholds))
    (change,) = (change for change in result.changes if change.metric == name)
    return result.exit_status, change.note


@pytest.mark.parametrize(
    ("factor", "thresholds", "status"),
    [
        (1.019, {}, 0),
        (1.021, {}, 1),
        (0.97, {}, 1),
        (1.04, {"loss": 0.05}, 0),
        (1.01, {"loss": 0.005}, 1),
    ],
)
def test_a_loss_fails_beyond_its_threshold(tmp_path, factor, thresholds, status):
    got, note = outcome(tmp_path, [job(FALLING)], [job(from_step(7, factor))], **thresholds)
    assert got == status
    assert ("at step 7" in note) == bool(status)


LEFT = "leaves the baseline's at step 2: 3 against 2"
OTHER_START = f"{LEFT}; it starts from other weights and batches"


@pytest.mark.parametrize(
    ("name", "values", "fields", "thresholds", "expected"),
    [
        ("loss", [4, 2.02], {}, {}, ("same", 0, "within 1.00% at every step", 1.01)),
        ("loss", [4, 3], {}, {}, ("drift", 1, LEFT, 1.5)),
        ("loss", [4, 3], {"weights": 2, "batches": [1]}, {}, ("drift", 1, OTHER_START, 1.5)),
        ("loss", None, {}, {}, ("missing", 3, "no step in common", None)),
        ("score", None, {}, {}, ("missing", 0, "no step in common", None)),
        ("score", [4, 3], {}, {}, ("drift", 0, LEFT, 1.5)),
        ("score", [4, 2], {}, {}, None),
        ("score", [4, 3], {"weights": 2, "seed": 7}, {}, None),
        ("grad_norm", [4, 3], {}, {}, None),
        ("grad_norm", [4, 3], {}, {"grad_norm": 0.1}, ("drift", 1, LEFT, 1.5)),
    ],
)
def test_the_whole_change_in_a_curve(tmp_path, name, values, fields, thresholds, expected):
    new = job(values or [1], name, **fields)
    new.curves[name] = curve(values) if values else curve([2], first=9)
    launches = [
        launch_of([RankEvidence(0, finished=True, exit_code=0, learning=seen)], stack)
        for stack, seen in {"old": job([4, 2], name), "new": new}.items()
    ]
    result = compared(tmp_path / "run", launches, policy=Policy(thresholds=thresholds))
    changes = [change for change in result.changes if change.metric == name]
    found = [(change.verdict, result.exit_status, change.note, change.ratio) for change in changes]
    assert found == ([expected] if expected else [])


def test_a_curve_that_comes_back_has_still_left(tmp_path):
    spiked = [*FALLING[:9], 9.0, *FALLING[10:]]
    assert outcome(tmp_path, [job(FALLING)], [job(spiked)])[0] == 1


@pytest.mark.parametrize(("factor", "status"), [(1.1, 0), (1.3, 1)])
def test_a_loss_may_differ_as_much_as_the_baselines_launches_do(tmp_path, factor, status):
    old = [job(from_step(3, own)) for own in (0.95, 1.05)]
    assert outcome(tmp_path, old, [job(from_step(3, factor))] * 2)[0] == status


@pytest.mark.parametrize(
    ("start", "status", "said"),
    [
        ({"seed": 7}, 0, "not seeded"),
        ({"unseeded": ["numpy"]}, 0, "numpy with no seed"),
        ({}, 1, "starts from other weights"),
    ],
)
def test_only_chance_excuses_another_start(tmp_path, start, status, said):
    got, note = outcome(tmp_path, [job(FALLING)], [job(from_step(1, 2), weights=2, **start)])
    assert got == status
    assert said in note


@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ([{}], {"batches": [7], "seed": 7}, 0, "seed differs"),
        ([{}], {"draws": True, "seed": 7}, 0, "seed differs"),
        ([{}], {"unseeded": ["numpy"]}, 1, "at step 1"),
        ([{}], {"batches": [7]}, 1, "other batches"),
        ([{"unseeded": ["random"]}], {"weights": 2, "unseeded": ["numpy"]}, 0, "numpy and random"),
        ([{}, {"weights": 2}], {}, 0, "own launches start differently"),
        ([{}, {"batches": [7]}], {}, 0, "own launches start differently"),
        ([{}, {"draws": True, "seed": 7}], {}, 0, "seed differs"),
    ],
)
def test_what_counts_as_chance(tmp_path, old, new, status, said):
    launches = [job(FALLING, **start) for start in old]
    got, note = outcome(tmp_path, launches, [job(from_step(1, 2), **new)] * len(old))
    assert (got, said in note) == (status, True), note


def test_a_baseline_that_repeats_itself_is_seeded_whatever_it_draws(tmp_path):
    old, new = job(FALLING, unseeded=["random"]), job(from_step(1, 2), weights=2)
    assert outcome(tmp_path, [old] * 2, [new] * 2)[0] == 1


@pytest.mark.parametrize(("thresholds", "status"), [({}, 0), ({"accuracy": 0.05}, 1)])
def test_any_number_fails_once_it_has_a_threshold(tmp_path, thresholds, status):
    old, new = job(FALLING, "accuracy"), job(from_step(5, 0.8), "accuracy")
    assert outcome(tmp_path, [old], [new], "accuracy", **thresholds)[0] == status


def test_a_printed_loss_is_not_mixed_with_that_of_ranks_that_print_none():
    silent = job(FALLING, unmatched=["loss"])
    for first, ranks in ((job([3.0]), [0]), (silent, [0, 1])):
        assert [m.rank for m in metrics({0: first, 1: silent}) if m.name == "loss"] == ranks


def gap(old, new, threshold=0.02):
    sides = ([dict(enumerate(values, 1)) for values in side] for side in (old, new))
    return (found := gap_between(*sides, threshold)) and astuple(found)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([[4, 2, 1]], [[4, 2.5, 2]], (2, 2, 2.5, 0.25, True)),
        ([[4, -2]], [[4, -2.5]], (2, -2, -2.5, 0.25, True)),
        ([[4, 2, 1]], [[4.04, 2.03, 1]], (2, 2, 2.03, 0.015, False)),
        ([[4, 2]], [[4, 2], [4, 2], [4, math.nan]], (2, 2, math.nan, math.inf, True)),
        ([[4, math.nan, 1]], [[4, 9, 2]], (3, 1, 2, 1, True)),
        ([[math.nan, 2]], [[4, 3]], (2, 2, 3, 0.5, True)),
        ([[-100, 1e-6]], [[-100, 0.010001]], (2, 1e-6, 0.010001, 0.01, False)),
        ([[4, 1e-6]], [[4, 0.004001]], (2, 1e-6, 0.004001, 0.1, True)),
        ([[0, 0]], [[0, 0]], (1, 0, 0, 0, False)),
        ([[0, 1e-6]], [[0, 2e-6]], (2, 1e-6, 2e-6, 1, True)),
        ([[3, 2], [5, 2]], [[4, 2.9]], (2, 2, 2.9, 0.45, False)),
        ([[3, 2], [5, 2]], [[4, 0.9]], (2, 2, 0.9, 0.55, True)),
        ([[4, 3], [4, 5]], [[4, 6.8]], (2, 4, 6.8, 0.7, False)),
        ([[4, 3], [4, 5]], [[4, 1.2]], (2, 4, 1.2, 0.7, False)),
        ([[1] * 200], [[1] * 100 + [0.9, 1.1, 1.1, 0.9] * 25], (1, 1, 1, 0, False)),
        ([[1] * 200], [[1] * 100 + [1.03, 0.97] + [1, 1.5] * 49], (103, 1, 1.25, 0.25, True)),
    ],
)
def test_the_gap_between_curves(old, new, expected):
    assert gap(old, new) == pytest.approx(expected, nan_ok=True)


def test_curves_with_no_number_in_common_have_no_gap():
    assert gap([[]], [[1]]) is gap([[math.nan]], [[1]]) is None


def test_a_curve_is_the_mean_over_ranks():
    ranks = [RankEvidence(rank, learning=job([4 + rank, 2])) for rank in range(2)]
    launch = launch_of(ranks)
    attempt = attempt_of(launch, judge(launch), number=1, folder=None, rerun="")
    assert curve_of(attempt, "loss") == {1: 4.5, 2: 2}


def timed(work, seed=0, noise=0.03, steps=20):
    """`work` gives the seconds of a rank in a step."""
    generator, ranks = random.Random(seed), {rank: [] for rank in range(4)}
    for step in range(1, steps + 1):
        own = [work(rank, step) * generator.lognormvariate(0, noise) for rank in ranks]
        for rank, seconds in enumerate(own):
            ranks[rank].append(Timing(step, max(own), max(own) - seconds, {"forward": seconds}))
    return lateness({rank: replace(job([]), timings=rows) for rank, rows in ranks.items()})


@pytest.mark.parametrize("seed", range(10))
def test_a_straggler_is_late_in_step_after_step(seed):
    def stragglers(work, **how):
        return {rank: late.delay for rank, late in timed(work, seed, **how).items() if late.warning}

    assert stragglers(lambda rank, _: 0.1 + 0.02 * (rank == 2)) == {
        2: pytest.approx(0.02, rel=0.25)
    }
    assert not stragglers(lambda *_: 0.1, noise=0.3)
    assert not stragglers(lambda rank, step: 0.1 + (rank == 0 and step % 5 == 0))  # evaluation
    assert not stragglers(lambda rank, _: 0.001 * (1 + (rank == 0)))


def test_too_few_steps_give_no_delay():
    assert timed(lambda rank, _: math.exp(rank), steps=4) == {}


@pytest.mark.parametrize(("steps", "late"), [(8, False), (20, True)])
def test_a_few_milliseconds_make_a_straggler_only_as_they_add_up(steps, late):
    found = timed(lambda rank, _: 0.012 + 0.005 * (rank == 0), noise=0, steps=steps)
    assert found[0].delay == pytest.approx(0.005)
    assert bool(found[0].warning) == late


def test_the_steps_that_are_left_out_still_count_as_noise():
    extra = [0, 0, -0.2, 0.17, 0.19, 0.21, 0.25, 0.6]
    found = timed(lambda rank, step: 1 + extra[step - 1] * (rank == 0), noise=0, steps=8)
    assert (found[0].delay, found[0].warning) == (pytest.approx(0.2), None)
