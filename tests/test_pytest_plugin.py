"""Small projects under real pytest."""

import sys
import textwrap
from importlib.metadata import entry_points
from xml.etree import ElementTree

import pytest

import harness
from tests.support.cli import leftovers, rankcheck

pytestmark = pytest.mark.slow

SUITES = """
import os, signal, time
import pytest, torch
from harness import suite
from mylib import doubled
from .helpers import START

def test_before(tmp_path):
    assert doubled(2) == 4

@suite(ranks=2, n=[1, 2])
def test_sum(rank, n):
    x = torch.tensor([doubled(n) + START])
    torch.distributed.all_reduce(x)
    print("the sum is", x.item())
    assert x.item() == 4 or os.path.exists("mended")

@suite(ranks=2)
def test_segfault(rank):
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    rank.barrier()

@pytest.mark.stuck
@suite(ranks=2)
def test_hang(rank):
    if rank.index == 1:
        time.sleep(600)
    rank.barrier()

@pytest.mark.skip(reason="not today")
@suite(ranks=1)
def test_marked(rank): ...

@pytest.mark.xfail(strict=True)
@suite(ranks=1)
def test_expected(rank):
    raise ValueError

@suite(ranks=1)
def test_skips_itself(rank):
    pytest.importorskip("no_such_module")

@suite(ranks=1)
def not_a_test(rank): ...

def test_after(): ...
"""
NAMESAKE = "from harness import suite\n@suite(ranks=2, n=1)\ndef test_sum(rank, n): ...\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def run_pytest(folder, *arguments):
    return rankcheck("-rA", *arguments, cwd=folder, program=[sys.executable, "-m", "pytest"])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    assert entry_points(group="pytest11", name="rankcheck"), "reinstall: pip install -e ."
    folder = tmp_path_factory.mktemp("project")
    settings = "[pytest]\npythonpath = src\nmarkers = stuck\naddopts = --strict-markers -W error\n"
    files = {
        "pytest.ini": settings + "rankcheck = --stall 3\n",
        "src/mylib.py": "def doubled(x): return 2 * x",
        "checks/__init__.py": "",
        "checks/helpers.py": "START = 0",
        "checks/test_a.py": SUITES,
        "checks/test_b.py": NAMESAKE,
    }
    write(folder, files)
    return folder


@pytest.fixture(scope="module")
def first_run(project):
    return run_pytest(project, "--junitxml=junit.xml", "--rankcheck=--out run")


def collected(project, *arguments):
    output = run_pytest(project, "--collect-only", "-q", *arguments).output
    return [line.partition("::")[2] for line in output.splitlines() if "::" in line]


def test_each_case_is_a_test_and_a_hang_or_a_segfault_costs_one(project, first_run):
    assert first_run.status == 1, first_run.output
    tests = ElementTree.parse(project / "junit.xml").findall(".//testcase")
    results = [(test.get("name"), *(child.tag for child in test)) for test in tests]
    assert results == [
        ("test_before",),
        ("test_sum[ranks=2,n=1]",),
        ("test_sum[ranks=2,n=2]", "failure"),
        ("test_segfault[ranks=2]", "failure"),
        ("test_hang[ranks=2]", "failure"),
        ("test_marked[ranks=1]", "skipped"),
        ("test_expected[ranks=1]", "skipped"),
        ("test_skips_itself[ranks=1]", "skipped"),
        ("test_after",),
        ("test_sum[ranks=2,n=1]",),
    ], first_run.output
    wrong, crash, hang = (test.find("failure").text for test in tests[2:5])
    assert "assert x.item() == 4" in wrong
    assert crash.startswith("CRASH in run: rank 1") and "SIGSEGV" in crash
    assert hang.startswith("HANG in run: rank 1") and "test_a.py" in hang
    assert "rerun: pytest 'checks/test_a.py::test_hang[ranks=2]'" in hang
    assert "the sum is 8" in first_run.output
    assert leftovers(first_run.mark) == []


def test_one_run_directory_holds_them_all(project, first_run):
    run = harness.load(project / "run")
    assert run.cases.status.value_counts().to_dict() == {"failed": 4, "passed": 2, "skipped": 2}
    assert run.cases.case.is_unique
    assert first_run.output.count("results in") == 1
    assert f"rankcheck report: {project}/run/report.html" in first_run.output


def test_selection_and_the_last_failures(project, first_run):
    assert collected(project, "--lf", "-k", "n:2 or segfault or after") == [
        "test_sum[ranks=2,n=2]",
        "test_segfault[ranks=2]",
    ]
    assert collected(project, "-m", "rankcheck and stuck", "--rankcheck=--ranks 2,4") == [
        "test_hang[ranks=2]",
        "test_hang[ranks=4]",
    ]


@pytest.mark.thorough
def test_stopping_at_the_first_failure(project, first_run):
    (project / "mended").touch()
    finished = run_pytest(project, "--lf", "-x", "--rankcheck=--out again")
    assert "1 failed, 1 passed" in finished.output.splitlines()[-1]
    run = harness.load(project / "again")
    assert list(run.cases.status) == ["passed", "failed", "incomplete"]
    assert leftovers(finished.mark) == []


@pytest.mark.thorough
def test_mistakes_are_collection_errors_that_name_the_fix(tmp_path):
    start = "from harness import suite\n"
    files = {
        "test_grid.py": start + "@suite(n=[1])\ndef test_a(rank): ...",
        "test_class.py": start + "class TestB:\n @suite()\n def test_b(self, rank): ...",
    }
    write(tmp_path, files)
    finished = run_pytest(tmp_path)
    assert finished.status == 2
    assert "test_a must take (rank, n)" in finished.output
    assert "test_b is a @suite, which ranks can't find in a class" in finished.output
    assert "--ranks" in run_pytest(tmp_path, "test_grid.py", "--rankcheck=--rnaks 2").output


def test_a_project_without_suites_imports_nothing_and_keeps_its_own_harness(tmp_path):
    test = """
        import sys, harness
        def test_it():
            assert harness.MINE and "pytest_rankcheck" in sys.modules
            assert not {"ray", "torch", "pandas", "typer"} & sys.modules.keys()
    """
    write(tmp_path, {"harness.py": "MINE = True", "test_plain.py": test})
    finished = run_pytest(tmp_path)
    assert finished.status == 0, finished.output
