"""Verdicts on made-up curves and timings, where a real job would take too long or vary."""

import math
import random
from dataclasses import replace

import pytest

from harness.diagnosis.learning import review
from harness.diagnosis.stragglers import lateness
from harness.model.evidence import RankEvidence
from harness.model.learning import Curve, Learning, NonFinite, Replica, Role, Timing
from harness.model.records import Policy
from harness.results.curves import metrics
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


def reviewed(*ranks):
    return review([RankEvidence(rank, learning=seen) for rank, seen in enumerate(ranks)])


def test_a_nan_is_blamed_where_it_was_born():
    spread = job(FALLING, non_finite=NonFinite(4, Role.REDUCED, "head", "NaN", 1 << 29))
    born = job(FALLING, non_finite=NonFinite(4, Role.OUTPUT, "mlp", "NaN"))
    assert reviewed(spread, spread, born).fault.culprits == [2]
    assert reviewed(spread, spread).fault.culprits == []


def replica(*checksums):
    history = curve([[checksum, 1.0] for checksum in checksums], first=0)
    return job(FALLING, replicas=[Replica("group", True, history, {"w": checksums[-1]})])


def test_replicas_that_part_are_judged_by_majority():
    usual, odd = replica(1, 2, 3), replica(1, 2, 9)
    assert reviewed(odd, usual, usual).fault.culprits == [0]
    assert "no majority" in reviewed(odd, usual).fault.message
    assert reviewed(usual, replica(1, 9, 3)).fault is None  # They meet again, as in local SGD.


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
