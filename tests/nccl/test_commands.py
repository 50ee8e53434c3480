"""A launch line on NCCL, under `exec` and under `watch`."""

import pytest

import harness
from tests.support.cli import REPOSITORY

JOB = REPOSITORY / "tests/jobs/project/train.py"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "planted", "culprits"),
    [(["exec"], [], []), (["exec"], ["hold"], [1]), (["watch", "--kill"], ["hold"], [1])],
)
def test_the_ranks_and_their_gpus_are_found(gpus, command, planted, culprits):
    line = "torchrun", "--nproc-per-node", 2, JOB, *planted
    finished = gpus.rankcheck(*command, "--out", "run", "--stall", 8, "--", *line)
    (attempt,) = harness.load(gpus.cwd / "run").attempts
    assert (finished.status, attempt.culprits) == (len(culprits), culprits), finished.output
    assert (attempt.backend, attempt.warnings) == ("nccl", [])
    assert [rank.gpu for rank in attempt.rank_results] == ["0", "1"]
    assert "is deprecated" not in finished.output
