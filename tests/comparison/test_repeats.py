"""`--repeat auto`, on fake nodes and in simulation."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.comparison.statistics import LOOKS
from harness.model.records import Metric
from tests.support.fake_nodes import FakeCluster, passes
from tests.support.simulated_launches import verdicts_with_peeking

SUITE = """
from harness import suite

@suite(ranks=1, kind=["steady", "noisy", "slowed"])
def timed(rank, kind): ...
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SUITE)
    (tmp_path / "matrix.yaml").write_text("stacks: {old: {}, new: {env: {A: '1'}}}")
    noise = itertools.cycle([0.96, 1.04, 1.0])

    def play(order, rank):
        kind = order.case.params["kind"]
        seconds = next(noise) if kind == "noisy" else 1.0
        seconds *= 1.3 if (kind, order.stack.name) == ("slowed", "new") else 1
        return replace(passes(order, rank), metrics=[Metric(rank, "step", "s", seconds)])

    return FakeCluster(play)


def rounds_of(run):
    return run.cases.groupby("kind").repeat.max().to_dict()


def test_only_what_is_unsettled_is_launched_again(cluster):
    arguments = "run", "mine.py", "--matrix", "matrix.yaml", "--repeat", "auto", "--out", "run"
    finished = cluster.rankcheck(*arguments)
    assert finished.status == 1, finished.output
    run = harness.load("run")
    rounds = rounds_of(run)
    assert rounds["steady"] == rounds["slowed"] == LOOKS[0] < rounds["noisy"]
    assert rounds["noisy"] in LOOKS
    assert len(run.cases) == 2 * sum(rounds.values())
    assert run.cases.exclusive.all()
    assert f"[{len(run.cases)}/{len(run.cases)}] " in finished.output
    changes = harness.compare("run").changes
    assert [change.verdict for change in changes] == ["same", "same", "slower"]
    # Whoever reads the run later must allow for the peeking too.
    unaware = harness.compare(replace(run, manifest=replace(run.manifest, auto_repeat=False)))
    assert changes[2].p == pytest.approx(len(LOOKS) * unaware.changes[2].p)


def test_a_spent_budget_leaves_a_verdict_open_and_resuming_settles_it(cluster):
    arguments = "run", "mine.py", "--matrix", "matrix.yaml", "-k", "noisy", "--repeat", "auto"
    finished = cluster.rankcheck(*arguments, "--budget", 0, "--out", "run")
    assert "the budget of 0 min is spent" in finished.output
    assert "1 inconclusive" in finished.last_line
    assert rounds_of(harness.load("run")) == {"noisy": LOOKS[0]}
    cluster.rankcheck("run", "--resume", "run", "--repeat", "auto")
    assert [change.verdict for change in harness.compare("run").changes] == ["same"]


def test_one_stack_is_launched_until_another_such_run_could_be_judged(cluster):
    assert cluster.rankcheck("run", "mine.py", "--repeat", "auto", "--out", "run").status == 0
    rounds = rounds_of(harness.load("run"))
    assert rounds["steady"] == LOOKS[0] < rounds["noisy"] < LOOKS[-1]


@pytest.mark.parametrize("words", [("--repeat", "often"), ("--repeat", 0), ("--budget", 5)])
def test_misuse(cluster, words):
    finished = cluster.rankcheck("run", "mine.py", *words)
    assert (finished.status, "auto" in finished.output) == (2, True)


def test_peeking_does_not_raise_the_false_alarms():
    """With noise far above the threshold, so that only the test stands in their way."""
    generator = np.random.default_rng(0)
    runs = [verdicts_with_peeking(generator, cases=1, noise=0.5, tails=100)[0] for _ in range(200)]
    assert np.mean([run[0] in ("slower", "faster") for run in runs]) <= 0.05
