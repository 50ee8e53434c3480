import pytest

import harness
from tests.support.cli import rankcheck

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

# Crashes where a bad communicator does: after the body, the barrier and the destroy.
CRASH_AT_EXIT = """
import atexit, ctypes, os
atexit.register(lambda: os.environ["RANK"] == "1" and ctypes.string_at(0))
"""


def test_the_quick_cases_pass_but_for_torchs_bugs_and_cover_both_meshes(tmp_path):
    chosen = "--ranks", 4, "-p", "device_id=false,true"  # quick alone takes only true
    run = rankcheck("run", "dtensor", "--backend", "gloo", *chosen, "--out", "run", cwd=tmp_path)
    assert run.status == 1, run.output
    cases = harness.load(tmp_path / "run").cases
    others = cases.query("status != 'passed'")
    assert {(family, *bugs) for family, bugs in zip(others.family, others.bugs, strict=True)} == {
        ("indexing", "pytorch:dtensor-embedding"),
        ("chains", "pytorch:dtensor-norm-sum"),
    }, run.output
    assert set(cases["mesh"].dropna()) == {"1d", "2d"}
    assert set(cases["shards"].dropna()) == {"even", "uneven", "empty"}
    assert set(cases["device_id"].dropna()) == {False, True}


def test_a_crash_at_interpreter_exit_fails_mesh_exit(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(CRASH_AT_EXIT)
    stack = f"stacks:\n  crashing: {{env: {{PYTHONPATH: {tmp_path / 'site'}}}}}\n"
    (tmp_path / "matrix.yaml").write_text(stack)
    chosen = "-k", "mesh_exit", "-p", "device_id=true", "--ranks", 2, "--matrix", "matrix.yaml"
    run = rankcheck("run", "dtensor", "--backend", "gloo", *chosen, "--out", "run", cwd=tmp_path)
    assert run.status == 1, run.output
    case = harness.load(tmp_path / "run").cases.iloc[0]
    assert (case["failure"], case["cause"], case["phase"]) == ("crash", "segfault", "teardown")
    assert list(case["culprits"]) == [1]
