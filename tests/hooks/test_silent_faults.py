"""The whole verdict on NaNs and parted replicas, from made-up evidence."""

from dataclasses import replace

import pytest

from harness.diagnosis.learning import review, reviewed
from harness.model.causes import Cause
from harness.model.evidence import Diagnosis, RankEvidence
from harness.model.learning import Curve, Learning, NonFinite, Replica, Role, Timing

PLAIN = Learning(3, model="m")


def evidence(ranks):
    return [RankEvidence(rank, learning=seen) for rank, seen in enumerate(ranks)]


def told(*ranks):
    fault = review(evidence(ranks)).fault
    return fault and (fault.culprits, fault.message, *fault.details)


def nan(role=Role.OUTPUT, step=4, backwards=0, position=5, **fields):
    return replace(
        PLAIN, non_finite=NonFinite(step, role, "mlp", "NaN", backwards, position), **fields
    )


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (nan(Role.PARAMETER, step=3, backwards=9), nan()),
        (nan(Role.GRADIENT, position=9), nan(backwards=1)),
        (nan(Role.LOSS, position=9), nan(Role.BACKWARD)),
        (
            nan(position=4),
            nan(Role.INPUT),
        ),  # A second model's input comes after the first's output.
        (nan(Role.GRADIENT, position=4), nan(Role.BACKWARD)),
    ],
)
def test_the_earlier_nan_is_the_culprits(first, later):
    assert told(later, first)[::2] == ([1], "it then spread to rank 0")
    assert told(first, later)[0] == [0]


@pytest.mark.parametrize(
    ("role", "culprit"), [(Role.OUTPUT, 0), (Role.BACKWARD, 1), (Role.GRADIENT, 1)]
)
def test_in_a_pipeline_a_nan_goes_up_the_ranks_and_comes_down(role, culprit):
    ranks = [nan(role, position=9 if rank == culprit else 1, pipelined=True) for rank in (0, 1)]
    assert told(*ranks)[0] == [culprit]


def test_a_nan_that_every_rank_has_is_theirs_unless_a_collective_may_have_brought_it():
    where = "NaN at step 4 on ranks 0-1, born in the"
    assert told(nan(), nan()) == ([0, 1], f"{where} output of module mlp")
    unplaced = "every rank had it by then, so none can be singled out"
    assert told(*[nan(Role.REDUCED)] * 2) == ([], f"{where} gradients of module mlp", unplaced)
    assert told(*[nan(Role.PARAMETER)] * 2)[0] == []
    assert told(nan(Role.REDUCED))[0] == [0]
    assert told(PLAIN, *[nan(Role.REDUCED)] * 2)[0] == [1, 2]


def test_a_fault_fails_a_job_that_exited_well_and_adds_to_another_failure():
    ranks = evidence([nan(model="", unmatched=["x"])])
    found = reviewed(Diagnosis(status="passed", warnings=["earlier"]), ranks)
    assert (found.status, found.failure, found.cause) == ("failed", "wrong-result", "numerical")
    assert (found.phase, found.next) == ("run", Cause.NUMERICAL.live_advice)
    assert [warning.split()[0] for warning in found.warnings] == ["earlier", "--metric"]
    crashed = reviewed(Diagnosis(failure="crash", details=["a signal"]), ranks)
    assert (crashed.failure, crashed.details) == ("crash", ["a signal", found.message])


def test_a_straggler_is_a_warning_with_its_delay():
    def working(seconds):
        steps = [Timing(step, 1, 1 - seconds, {"forward": seconds}) for step in range(1, 20)]
        return replace(PLAIN, timings=steps)

    found = reviewed(Diagnosis(status="passed"), evidence([working(0.5), working(1)]))
    assert (found.status, found.stragglers, found.delays) == ("passed", [1], {0: 0, 1: 0.5})
    assert "rank 1 is a straggler" in found.warnings[0]


def rates(*groups, digest=0, **fields):
    """Step 2 has these learning rates."""
    settings = Curve([1, 2, 3], [[0, [0.1]], *[[hash((groups, digest)), list(groups)]] * 2])
    return replace(PLAIN, settings=settings, **{"data_group": "all"} | fields)


@pytest.mark.parametrize("how", [{}, {"data_group": "", "sharded": True}, {"pipelined": True}])
def test_ranks_that_train_one_model_must_have_one_learning_rate(how):
    usual, odd = rates(0.1, 0.2, 0.5, **how), rates(0.1, 0.3, 0.6, **how)
    said = "at step 2, rank 0 has a learning rate of 0.3, against 0.2 on ranks 1-2"
    assert told(odd, usual, usual) == ([0], said)
    assert review(evidence([odd, usual])).fault.cause == "replica-drift"


def test_other_settings_count_too():
    culprits, message = told(rates(0.1), rates(0.1), *[rates(0.1, digest=1)] * 2)
    assert (culprits, "ranks 2-3 have other optimizer settings" in message) == ([], True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"model": "another"}),
        ({"model": ""}, {"model": ""}),
        ({"data_group": ""}, {"data_group": ""}),
        ({"pipelined": True}, {"pipelined": True, "data_group": "next stage"}),
        ({"pipelined": True, "data_group": "", "sharded": True},) * 2,
    ],
)
def test_ranks_with_other_work_may_have_other_learning_rates(ours, theirs):
    assert told(rates(0.1, **ours), rates(0.2, **theirs)) is None


def test_ranks_that_hold_other_groups_of_parameters_are_not_compared():
    assert told(rates(0.1), rates(0.1, 0.2)) is None


def copy(*checksums, steps=(0, 1, 2), group="all", exact=True, norm=1.0, gradients=(), **fields):
    states = [[checksum, norm if step else 1.0] for step, checksum in enumerate(checksums)]
    latest = {"w": checksums[-1], "b": 0}
    norms = Curve(list(range(1, len(gradients) + 1)), list(gradients))
    return replace(
        PLAIN,
        replicas=[Replica(group, exact, Curve(list(steps), states), latest)],
        curves={"grad_norm": norms} if gradients else {},
        **fields,
    )


def test_drift_is_told_with_its_step_and_parameters():
    usual, drifted = copy(1, 2, 3), "data-parallel replicas drifted apart"
    assert told(usual, usual, copy(1, 2, 9)) == (
        [2],
        f"{drifted} at step 2: rank 2 differs from ranks 0-1",
        "by step 2 they differ in 1 parameter (w)",
    )
    assert told(copy(1, 8, 8), copy(1, 9, 9), usual, usual)[:2] == (
        [0, 1],
        f"{drifted} at step 1: ranks 0-1 differ from ranks 2-3",
    )
    sparse = (0, 4, 8)
    assert told(copy(1, 2, 3, steps=sparse), copy(1, 2, 9, 9, steps=(*sparse, 16))) == (
        [],
        f"{drifted} between steps 5 and 8: ranks 0-1 hold 2 different copies, with no majority",
    )
    assert review(evidence([usual, copy(1, 2, 9)])).fault.cause == "replica-drift"


def test_replicas_may_start_apart_and_other_groups_and_models_may_stay_apart():
    assert told(copy(1, 2, 3), copy(9, 2, 4))[0] == []  # The start is no parting to come back from.
    assert told(copy(1, 2, 3), copy(9, 2, 3)) is None
    assert told(copy(1, 2, 3), copy(1, 2, 9, group="other")) is None
    assert told(copy(1, 2, 3), copy(1, 2, 9, model="other")) is None


def test_replicas_that_meet_again_excuse_no_others():
    local = copy(1, 2, 3, group="local"), copy(1, 9, 3, group="local")
    assert told(*local, copy(1, 2, 3), copy(1, 2, 3), copy(1, 2, 9))[0] == [4]


@pytest.mark.parametrize(("norm", "fails"), [(1 + 5e-6, False), (1 + 2e-5, True)])
def test_copies_that_no_collective_keeps_equal_may_differ_by_rounding(norm, fails):
    assert bool(told(copy(1, 2, 3, exact=False), copy(1, 2, 9, exact=False, norm=norm))) is fails


@pytest.mark.parametrize(
    ("ours", "theirs", "fails"),
    [
        ({}, {}, True),
        ({}, {"gradients": (0.5, 0.7)}, False),  # Each rounds for itself.
        ({}, {"gradients": (0.5, 0.7), "norm": 2}, True),
        ({}, {"gradients": (0.4, 0.6), "norm": 2}, False),
        ({}, {"start": 7}, False),
        ({"gradients": (0, 0.6)}, {"gradients": (0, 0.6)}, False),
        ({"gradients": ()}, {"gradients": ()}, False),
        ({"sharded": True}, {"sharded": True}, False),
    ],
)
def test_with_no_library_ranks_are_replicas_by_their_start_and_gradient(ours, theirs, fails):
    def unwrapped(last, start=1, gradients=(0.5, 0.6), **how):
        return copy(start, 2, last, group="", exact=False, gradients=gradients, **how)

    assert bool(told(unwrapped(3, **ours), unwrapped(9, **theirs))) is fails


def test_such_replicas_must_have_one_learning_rate():
    def unwrapped(rate):
        return copy(1, 2, 3, group="", gradients=[0.5], settings=rates(rate).settings)

    assert told(unwrapped(0.1), unwrapped(0.1), unwrapped(0.2))[0] == [2]


@pytest.mark.parametrize(("step", "culprit", "other"), [(1, 0, "data-parallel"), (3, 2, "NaN")])
def test_of_two_faults_the_earlier_is_the_cause(step, culprit, other):
    born = copy(1, 2, 3, non_finite=nan(step=step).non_finite)
    culprits, *_, last = told(born, copy(1, 2, 3), copy(1, 2, 9))
    assert (culprits, last.split()[:2]) == ([culprit], ["and", other])


def test_in_one_step_a_nan_comes_before_the_drift_that_it_causes():
    born = copy(1, 2, 9, non_finite=nan(step=2).non_finite)
    assert told(copy(1, 2, 3), copy(1, 2, 3), born)[1].startswith("NaN at step 2 on rank 2")


def test_each_model_is_checked_for_its_own_settings():
    late = replace(rates(0.2), settings=Curve([3], [[1, [0.2]]]))
    others = [rates(rate, model="other") for rate in (0.1, 0.1, 0.2)]
    assert told(*[rates(0.1)] * 3, late, *others)[0] == [6]


def test_of_three_learning_rates_the_commonest_two_are_told():
    assert "0.2, against 0.1" in told(*[rates(0.1)] * 3, *[rates(0.2)] * 2, rates(0.3))[1]


def test_drift_before_the_first_reading_is_told_from_step_1():
    ranks = copy(1, steps=[2]), copy(2, steps=[2])
    assert "between steps 1 and 2" in told(*ranks)[1]
