"""Plans, from real suite files that a real interpreter collects."""

import pytest

from harness.errors import UsageError
from harness.plan.covering import covering
from harness.plan.planner import planning
from harness.plan.request import Request

GRID = """
from harness import suite

@suite(ranks=[2, "node", "all"], tp=[1, 4], kind=[int, (1, 2)], needs=lambda tp: ["re"] * (tp > 1))
@suite.options(where=lambda ranks, tp: ranks % tp == 0, bench={"tp": [2], "kind": [int]})
def train(rank, tp, kind): ...
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(source=GRID, sizes=(4,), **fields):
        (tmp_path / "mine.py").write_bytes(source.encode())
        with planning(Request(**{"targets": ["mine.py"]} | fields), print) as planner:
            return planner(sizes).cases

    return plan


def test_a_users_grid_is_never_sampled(plan):
    assert [(case.id, case.needs) for case in plan()] == [
        ("train[ranks=2,tp=1,kind=int]", []),
        ("train[ranks=2,tp=1,kind=(1, 2)]", []),
        ("train[ranks=4,tp=1,kind=int]", []),
        ("train[ranks=4,tp=1,kind=(1, 2)]", []),
        ("train[ranks=4,tp=4,kind=int]", ["re"]),
        ("train[ranks=4,tp=4,kind=(1, 2)]", ["re"]),
    ]


def test_a_file_saved_on_windows_reads_like_a_clean_one(plan):
    assert plan("\ufeff" + GRID.replace("\n", "\r\n")) == plan()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [(2, None), (8, None), (64, None)]),
        ({"parameters": {"ranks": ["6", "node"]}}, [(6, None), (8, None)]),
        ({"parameters": {"nodes": ["4"]}}, [(8, 4), (32, 4)]),
        ({"parameters": {"nodes": ["3"]}, "gpus_per_node": 2}, [(6, 3)]),
    ],
)
def test_rank_counts_follow_the_cluster_and_the_options(plan, fields, expected):
    cases = plan(sizes=[8] * 8, profile="bench", **fields)
    assert [(case.ranks, case.nodes) for case in cases] == expected


def test_typed_values_take_the_suites_own_types(plan):
    cases = plan(parameters={"tp": ["2"], "kind": ["int"], "ranks": ["2"]})
    assert [case.params for case in cases] == [{"tp": 2, "kind": "int"}]


def test_a_rank_count_that_no_case_fits_is_a_skip_not_silence(plan):
    (case,) = plan(parameters={"tp": ["4"], "ranks": ["3"]})
    assert case.skip == "train has no case with ranks=3, tp=4"


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        (GRID, {"targets": ["zer0"]}, "unknown suite 'zer0'. Did you mean 'zero'"),
        (GRID, {"targets": ["mien.py"]}, "Did you mean 'mine.py'"),
        (GRID, {"parameters": {"knd": ["1"]}}, "unknown parameter 'knd'. Did you mean 'kind'"),
        (GRID, {"parameters": {"tp": ["two"]}}, "unknown value of tp 'two'"),
        (GRID, {"profile": "ful"}, "Did you mean 'full'"),
        (GRID, {"expression": "trian"}, "selects nothing.*Did you mean 'train'"),
        (GRID, {"stacks": ["curent"]}, "Did you mean 'current'"),
        (GRID, {"repeat": 10**6}, "at most 100,000"),
        (GRID.replace("ranks=[2,", "ranks=[0,"), {}, "train: ranks must be a whole number"),
        (GRID.replace("tp, kind)", "tp)"), {}, r"must take \(rank, tp, kind\)"),
        (GRID.replace("...", "yield"), {}, "would run nothing"),
        (GRID.replace("tp=[1, 4]", "tp=[]"), {}, "gives no values for tp"),
        (GRID + "import nowhere", {}, r"doesn't import: ModuleNotFoundError.*mine.py:7"),
        (GRID + "def f(:", {}, "doesn't import: SyntaxError.*line 7"),
        (GRID + "raise SystemExit", {}, "doesn't import: SystemExit"),
        (GRID + "import ctypes; ctypes.string_at(0)", {}, "Python died of SIGSEGV"),
        ("print('a script')", {}, "declares no case.*rankcheck exec"),
    ],
)
def test_bad_input_names_the_cause_and_the_fix(plan, source, fields, message):
    with pytest.raises(UsageError, match=message):
        plan(source, **fields)


def test_the_sample_holds_every_value_and_every_mix_that_was_typed():
    points = [{"a": a, "b": b, "c": c} for a in range(4) for b in range(3) for c in range(2)]
    sample = [points[index] for index in covering(points)]
    assert len(sample) == 4
    assert [len({point[axis] for point in sample}) for axis in "abc"] == [4, 3, 2]
    typed = [points[index] for index in covering(points, together="bc")]
    assert len({(point["b"], point["c"]) for point in typed}) == len(typed) == 6


def test_planning_reads_an_axis_a_few_times_however_long_it_is(plan):
    source = """
from harness import suite

class Seed(int):
    reads = 0
    def __str__(self):
        Seed.reads += 1
        return f"seed-{int(self)}"

@suite(ranks=1, seed=[Seed(n) for n in range(200)], timeout=lambda: Seed.reads)
def f(rank, seed): ...
"""
    cases = plan(source)
    assert len(cases) == 200 and cases[-1].timeout <= 200 * 10
