"""Who waits for whom, in the corners that whole verdicts don't show."""

from dataclasses import replace

import pytest

from harness.diagnosis.judge import judge
from harness.diagnosis.mismatches import mismatches_of
from harness.diagnosis.waits import Wait, deadlock_minority, streams_of, waits_of
from harness.model.evidence import Group
from tests.diagnosis.scenarios import BACKWARD, CHECK, KEY_ERROR, done, op, rank, stalled
from tests.diagnosis.test_judge import launch


def waits(*ranks):
    return [(wait.waiting, wait.missing) for wait in waits_of(streams_of(ranks), ranks, ())]


def test_a_rank_with_a_later_call_queued_has_reached_the_one_before():
    assert waits(
        rank(0, op(group="pp")), rank(1, done(group="pp"), op(2, group="pp", queued=True))
    ) == [([0], [])]


def test_a_group_of_one_hides_no_other():
    alone = done(group="self")
    assert waits(rank(0, alone, op(group="pp")), rank(1)) == [([0], [1])]
    ranks = rank(0, alone, done(group="pp")), rank(1, done(name="barrier", group="pp"))
    assert len(list(mismatches_of(streams_of(ranks)))) == 1


def test_only_an_outdated_record_is_overruled_by_a_peer_that_got_through():
    assert waits(rank(0, op()), rank(1, op(), responsive=False), rank(2, done())) == [([0], [])]


@pytest.mark.parametrize("odd", range(8))
def test_the_smaller_side_of_a_deadlock_went_astray_whichever_it_is(odd):
    rest = [index for index in range(8) if index != odd]
    cycle = [Wait(None, op(), [odd], rest), Wait(None, op(), rest, [odd])]
    assert deadlock_minority(cycle) == [odd]


@pytest.mark.parametrize(("skipper", "partner"), [(0, 1), (1, 0)])
def test_the_rank_that_is_missing_from_a_backward_skipped_it(skipper, partner):
    groups = [Group("0", (0, 1, 2)), Group("pp", (0, 1))]
    ranks = [rank(n, op(), stack=BACKWARD) for n in (partner, 2)] + [rank(skipper, op(group="pp"))]
    ranks = sorted((replace(r, groups=groups) for r in ranks), key=lambda r: r.rank)
    assert judge(launch(stalled(*ranks))).culprits == [skipper]


@pytest.mark.parametrize("error", [KEY_ERROR, replace(CHECK, culprits=(2,))])
def test_a_handlers_call_explains_a_mismatch_though_other_ranks_are_deadlocked(error):
    groups = [Group("0", (0, 1, 2)), Group("a", (0, 1)), Group("b", (0, 1))]
    ranks = [rank(0, done(), op(group="a")), rank(1, done(), op(group="b"))]
    ranks.append(rank(2, done(name="barrier", handling=error)))
    found = judge(launch(stalled(*(replace(r, groups=groups) for r in ranks))))
    assert (found.culprits, "the exception was hidden" in found.details[0]) == ([2], True)


def test_two_ranks_that_wait_for_each_other_are_a_tie_even_in_a_backward():
    groups = [Group("a", (0, 1)), Group("b", (0, 1))]
    ranks = [replace(rank(n, op(group="ab"[n]), stack=BACKWARD), groups=groups) for n in (0, 1)]
    assert judge(launch(stalled(*ranks))).culprits == []
