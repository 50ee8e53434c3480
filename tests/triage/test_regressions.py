"""Triage of slowdowns and divergences, and `run --explore`, on fake nodes."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.model.records import Metric
from tests.support.fake_nodes import FakeCluster, passes, raises

SUITE = """
from harness import suite

@suite
def step(rank): ...

@suite(a=[0, 1, 2], b=["plain", "odd"], c=[False, True], d=[1, 2, 4], e=range(5))
@suite.options(sample=True, where=lambda a, c: a or not c)
def mixed(rank, a, b, c, d, e): ...
"""
STACKS = {"old": {}, "new": {"env": dict.fromkeys("ABCDEF", "1")}}
RUN = "run", "mine.py", "-k", "step", "--matrix", "matrix.yaml", "--out", "run"
TRIAGE = "triage", "run", "step", "--out", "found"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.report.files.write_reports", lambda run: [Path("report")])
    Path("mine.py").write_text(SUITE)
    Path("matrix.yaml").write_text(json.dumps({"stacks": STACKS}))


def measuring(name, unit, value):
    """`value` is given the stack's variables."""

    def play(order, rank):
        metrics = [Metric(rank, name, unit, value(order.stack.env))] * (rank == 0)
        return replace(passes(order, rank), metrics=metrics)

    return FakeCluster(play)


def found():
    return json.loads(Path("found/triage.json").read_text())


@pytest.mark.parametrize(("unit", "power"), [("s", 1), ("tokens/s", -1)])
def test_the_setting_that_costs_the_speed_is_found_through_noise_and_drift(unit, power):
    draw, drift = random.Random(0), (1.005**launch for launch in range(10_000))

    def cost(env):
        disturbed = 2 if draw.random() < 0.02 else 1
        return (1.3 if "D" in env else 1) * math.exp(draw.gauss(0, 0.03)) * next(drift) * disturbed

    cluster = measuring("work", unit, lambda env: cost(env) ** power)
    cluster.rankcheck(*RUN)
    finished = cluster.rankcheck(*TRIAGE)
    assert finished.status == 0, finished.output
    assert "on new is slower than on old (work " in found()["summary"]
    assert "comes back with D unset (stack old) instead of D=1" in found()["summary"]
    assert "--repeat 5 --stack old --stack new" in found()["reproduce"]
    assert harness.load("found").cases.exclusive.all()
    assert "| change | not worse | worse |" in Path("found/bug-report.md").read_text()


def test_a_slowdown_that_was_luck_has_no_remedy():
    draw, lucky = random.Random(0), iter([1.0, 1.0, 2.0, 2.0])
    cluster = measuring("work", "s", lambda env: next(lucky, draw.gauss(1, 0.03)))
    cluster.rankcheck(*RUN)
    assert cluster.rankcheck(*TRIAGE).status == 3
    assert found()["findings"] == [] and "could not be shown again" in found()["summary"]


def test_the_setting_that_moves_the_numbers_is_found():
    cluster = measuring("score", "", lambda env: 2.0 if "B" in env else 1.0)
    cluster.rankcheck(*RUN)
    assert cluster.rankcheck(*TRIAGE).status == 0
    assert found()["summary"].endswith(
        "diverges from old in score, and comes back with B unset (stack old) instead of B=1."
    )


def test_a_case_that_is_no_worse_is_refused():
    cluster = measuring("work", "s", lambda env: 1.0)
    cluster.rankcheck(*RUN)
    assert "Nor is it worse than on old" in cluster.rankcheck(*TRIAGE).output
    assert "Did you mean 'work'" in cluster.rankcheck(*TRIAGE, "--metric", "wrok").output


def faulty(order, rank):
    case = order.case
    params = case.params if case.function else json.loads(case.arguments[0])
    broken = params.get("b") == "odd" and params["d"] > 1
    return raises(order, rank) if broken else passes(order, rank)


def test_exploring_draws_by_the_seed_and_stops_with_the_time():
    def drawn(out, seed):
        words = "run", "mine.py", "--explore", 0, "--seed", seed, "--out", out, "--isolate"
        assert FakeCluster().rankcheck(*words).last_line == "PASSED: 8 passed on gloo."
        return [case["id"] for case in harness.load(out).manifest.cases]

    assert drawn("first", 1) == drawn("again", 1) != drawn("other", 2)


def test_exploring_shrinks_each_kind_of_failure_once_and_writes_its_script():
    words = "run", "mine.py", "-k", "a=2 and e=3", "--explore", 10, "--out", "run", "--isolate"
    finished = FakeCluster(faulty).rankcheck(*words)
    assert (finished.status, finished.last_line) == (1, "FAILED: 8 passed, 4 failed on gloo.")
    assert "[8/8]" in finished.output and "[12/12]" in finished.output  # in two batches
    assert [path.name for path in Path("run").glob("shrunk-*")] == ["shrunk-1"]
    shrunk = json.loads(Path("run/shrunk-1/triage.json").read_text())
    assert "mixed[ranks=1,a=1,b=odd,c=False,d=2,e=0]" in shrunk["reproduce"].replace("a=0", "a=1")
    assert "b=plain instead of odd" in shrunk["summary"] and shrunk["script"]["shows"]
    assert "'b': 'odd', 'c': False, 'd': 2" in Path("run/shrunk-1/reproducer.py").read_text()
