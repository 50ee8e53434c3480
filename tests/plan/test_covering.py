"""Covering arrays, and the plans of functions that ask to be sampled."""

import itertools
import random
import re
import shlex

import pytest

from harness.errors import UsageError
from harness.plan.covering import Space, covering_array
from harness.plan.planner import planning
from harness.plan.request import Request, rerun_command

SOURCE = """
from harness import suite

@suite(ranks=[2, 4], stage=[0, 1, 2, 3], precision=["fp32", "bf16", "fp16"], steps=[1, 2],
       offload=[False, True], clip=[None, 0.5], kind=[int, float], optimizer=["sgd", "adam"])
@suite.options(sample=True, together=("stage", "precision", "steps", "clip"), quick={"ranks": [2]},
               where=lambda stage, offload, kind: (stage or not offload) and callable(kind))
def train(rank, stage, precision, steps, offload, clip, kind, optimizer): ...
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(source=SOURCE, **fields):
        (tmp_path / "mine.py").write_text(source)
        with planning(Request(targets=["mine.py"], **fields), print) as planner:
            return planner([4]).cases

    return plan


def mixes(rows, groups):
    return {(group, tuple(row[axis] for axis in group)) for row in rows for group in groups}


def test_an_array_holds_every_allowed_mix_and_no_forbidden_point():
    for seed in range(30):
        draw = random.Random(seed)
        sizes = [draw.randint(1, 4) for _ in range(draw.randint(1, 5))]
        points = list(itertools.product(*map(range, sizes)))
        share, strength = draw.choice([0.05, 0.5, 1]), draw.choice([2, 3])
        allowed = {point for point in points if draw.random() < share}
        space = Space(sizes, "".join("01"[point in allowed] for point in points))
        together = tuple(range(len(sizes)))[:4]
        given = draw.sample(points, 1)
        rows = covering_array(space, strength, [together], given)
        groups = [*itertools.combinations(range(len(sizes)), strength), together]
        assert allowed & set(given) <= set(rows) <= allowed
        assert mixes(rows, groups) == mixes(allowed, groups)


@pytest.mark.parametrize(
    ("sizes", "strength", "fewest"), [([3] * 4, 2, 9), ([2] * 10, 2, 6), ([2] * 10, 3, 12)]
)
def test_arrays_are_as_small_as_the_best_known(sizes, strength, fewest):
    assert len(covering_array(Space(sizes, "1" * sizes[0] ** len(sizes)), strength)) == fewest


def test_rows_do_not_change_since_they_are_case_ids():
    rows = covering_array(Space([3, 2, 2, 2, 2], "1" * 48), 2)
    assert ["".join(map(str, row)) for row in rows] == [
        "00000",
        "01111",
        "10101",
        "11010",
        "20011",
        "21100",
    ]


def test_quick_holds_pairs_and_full_holds_quick_triples_and_what_goes_together(plan):
    quick, full = plan(), plan(profile="full")
    every = plan(re.sub(r"sample=True, together=\(.*?\),", "", SOURCE), profile="full")
    axes = list(every[0].params)

    def held(cases, groups):
        return mixes([case.params for case in cases], list(groups))

    pairs = list(itertools.combinations(axes, 2))
    assert len(quick) == 12 and held(quick, pairs) == held(every, pairs)
    groups = [*itertools.combinations(axes, 3), ("stage", "precision", "steps", "clip")]
    assert len(full) < 80 and held(full, groups) == held(every, groups)
    plain = {"offload": False, "kind": "int", "optimizer": "sgd"}.items()
    assert sum(case.ranks == 2 and plain <= case.params.items() for case in full) == 4 * 3 * 2 * 2
    assert {case.id for case in quick} < {case.id for case in full} < {case.id for case in every}


def test_any_point_can_be_reached_and_rerun(plan):
    wanted = {"stage": 3, "precision": "fp16", "steps": 2, "offload": True, "clip": 0.5}
    wanted |= {"kind": "int", "optimizer": "sgd"}
    typed = {name: [str(value)] for name, value in wanted.items()}
    (case,) = plan(parameters=typed)
    assert case.params == wanted
    words = shlex.split(rerun_command(Request(), case, "current"))
    assert plan(expression=words[words.index("-k") + 1]) == [case]
    # Some of these add no pair to the others.
    ids = [case.id for case in plan(profile="full") if case.ranks == 2]
    assert [case.id for case in plan(expression=" or ".join(ids))] == ids


def test_a_selection_keeps_the_cases_that_were_listed(plan):
    listed = plan()
    assert plan(expression="train") == listed
    chosen = plan(expression="stage=3")
    assert all(case.params["stage"] == 3 for case in chosen)
    assert all(case in chosen for case in listed if case.params["stage"] == 3)


def test_typed_values_that_no_point_has_are_a_skip(plan):
    (case,) = plan(parameters={"stage": ["0"], "offload": ["true"]})
    assert case.skip == "train has no case with ranks=2, stage=0, offload=True"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('("stage",', '("stag",', "'stag' in `together`, but its axes are ranks, stage"),
        ("sample=True,", "", "means nothing without sample=True"),
        ("steps=[1, 2]", "steps=range(30_000)", "at most 5,000,000 can be sampled"),
    ],
)
def test_bad_declarations_name_the_cause(plan, old, new, message):
    with pytest.raises(UsageError, match=message):
        plan(SOURCE.replace(old, new))
