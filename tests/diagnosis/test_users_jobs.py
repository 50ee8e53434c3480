"""Verdicts that only a user's own launch line gives rise to, and the gathering of its nodes."""

from dataclasses import replace
from unittest import mock

import pytest

from harness.diagnosis.judge import judge, judged
from harness.diagnosis.progress import Watch, combined
from harness.model.evidence import CaseEvidence, NodePulse, NodeReport, Pulse, RankReport
from harness.model.orders import Turn
from harness.model.specs import Stack
from tests.diagnosis.scenarios import (
    BACKWARD,
    KEY_ERROR,
    SIZE_LOG,
    launcher,
    left,
    raising,
    ran,
    rank,
    stalled,
)
from tests.diagnosis.test_judge import launch


@pytest.mark.parametrize(
    ("sizes", "warning"),
    [
        ([None, None], None),
        ([2, 2], None),
        ([1], None),
        ([], "never made a process group"),
        ([0, 0], "never made a process group"),
        ([1, 1], "its 2 ranks ran as separate jobs, of at most 1"),
        ([4, 4], "ranks 2-3 of 4 ran out of sight"),
    ],
)
def test_a_job_that_showed_little_passes_with_a_warning(sizes, warning):
    found = judge(launch(ran(*(left(n, world_size=size) for n, size in enumerate(sizes)))))
    assert found.status == "passed"
    assert [warning in said for said in found.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("stack", "other", "fails"),
    [
        ({}, "/other/python", False),
        ({"python": "/own/python"}, None, False),
        ({"python": "/own/python"}, "/other/python", True),
        ({"torch": "2.13.0"}, "/other/python", True),
        ({"pip": ["tqdm"]}, "/other/python", True),
        ({"cuda": "13.0"}, "/other/python", True),
    ],
)
def test_a_launch_line_that_leaves_its_stack_has_not_tested_it(stack, other, fails):
    result = ran(left(0))
    result = replace(result, nodes=[replace(result.nodes[0], other_python=other)])
    with mock.patch("harness.diagnosis.judge.check_loaded", return_value=None):
        found = judge(replace(launch(result), turn=Turn(Stack("s", **stack))))
    assert (found.cause, found.culprits) == ("library-mismatch" if fails else None, [])
    assert ("ran /other/python, which is not the Python of stack s" in found.message) is fails


def test_a_command_that_could_not_start_fails_at_launch_with_the_shells_words():
    found = judge(launch(ran(launchers=[launcher(127, "sh: torchrun: not found")])))
    assert (found.phase, found.message.endswith(": sh: torchrun: not found")) == ("launch", True)


@pytest.mark.parametrize(("in_backward", "culprits"), [(4, [4]), (3, [3, 4]), (2, [0]), (5, [0])])
@pytest.mark.parametrize("calling", [True, False])
def test_few_ranks_in_a_collective_beside_a_backward_skipped_it(in_backward, calling, culprits):
    elsewhere = "site-packages/torch/distributed/c10d.py:9" if calling else "train.py:9"
    stacks = [BACKWARD] * in_backward + [elsewhere] * (5 - in_backward)
    ranks = [replace(rank(n, stack=stack), groups=[]) for n, stack in enumerate(stacks)]
    ranks[0] = replace(ranks[0], exit_code=-6, log=SIZE_LOG)
    usual = judge(launch(ran(replace(ranks[0], stack=""), *map(rank, range(1, 5))))).culprits
    found = judge(launch(ran(*ranks)))
    assert found.culprits == (culprits if calling and culprits != [0] else usual)


def test_ranks_that_are_all_in_a_backward_skipped_nothing():
    ranks = rank(0, stack=BACKWARD, exit_code=-6, log=SIZE_LOG), rank(1, stack=BACKWARD)
    assert "while the others" not in str(judge(launch(ran(*ranks))).details)


def test_half_the_ranks_are_no_minority():
    ranks = (
        rank(0, stack=BACKWARD, exit_code=-6, log=SIZE_LOG),
        rank(1, stack="/torch/distributed/"),
    )
    assert judge(launch(ran(*ranks))).culprits != [1]


def test_a_stale_lock_blames_those_that_wait_for_it_unless_all_do():
    def culprits(*locks):
        return judge(
            launch(stalled(*(rank(n, lock=lock) for n, lock in enumerate(locks))))
        ).culprits

    assert [culprits("", "/lock", ""), culprits("/lock", "/lock")] == [[1], []]


def test_a_diagnosis_that_raises_leaves_the_failure_and_its_error():
    failed = launch(ran(left(0), raising(1, KEY_ERROR)))
    assert judged(failed).culprits == [1]
    with mock.patch("harness.diagnosis.judge.diagnose", side_effect=ZeroDivisionError):
        found = judged(failed)
    assert (found.failure, "ZeroDivisionError" in found.message) == ("exception", True)


@pytest.mark.parametrize(
    ("phases", "may_recover", "limit"), [([], True, 30), ([], False, 10), (["run"], True, 10)]
)
def test_a_command_between_its_ranks_has_as_long_as_a_start(phases, may_recover, limit):
    watch = Watch(10, 100, now=0)
    nodes = [NodePulse([Pulse(p, 0, False, False) for p in phases], False, may_recover=may_recover)]
    watch.stalled(nodes, 0)
    assert (watch.stalled(nodes, 50), watch.limit) == ("stall", limit)


@pytest.mark.parametrize(("chosen", "backend"), [("nccl", "nccl"), ("mpi", "gloo"), (None, "gloo")])
def test_the_nodes_reports_make_one_case(chosen, backend):
    watch, versions = mock.Mock(limit=30, advancing=True), {"torch": "2.13.0"}
    known = RankReport(rank(1), loaded={"versions": versions}, backend=chosen, transports=["NET"])
    nodes = [
        NodeReport("b", [known], launcher=launcher(0), full_directory="/t"),
        NodeReport("a", [RankReport(rank(0))]),
    ]
    expected = [rank(0), rank(1)], "stall", 30, True, backend, ["NET"], [launcher(0)], versions
    assert combined(nodes, "stall", watch, "gloo") == CaseEvidence(*expected, {"b": "/t"})
    assert combined(nodes[1:], "stall", watch, "gloo").versions == {}
