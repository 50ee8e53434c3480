import os
import subprocess
import sys
import zipfile

import pytest

import harness
from tests.support.cli import REPOSITORY, rankcheck


def test_importing_the_package_and_the_command_loads_nothing_heavy():
    code = "import sys, harness.cli.app; print({'ray', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def pip(*arguments):
    command = [sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"]
    subprocess.run([*command, "--no-index", "--no-build-isolation"], check=True)


@pytest.mark.slow
def test_a_wheel_runs_the_built_in_suites_outside_the_checkout(tmp_path):
    pip("wheel", REPOSITORY, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    top = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert top == {"harness", "pytest_rankcheck.py", f"rankcheck-{harness.__version__}.dist-info"}
    pip("install", wheel, "--target", tmp_path / "site")
    installed = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    where = rankcheck(program=[sys.executable, "-c", "import harness; print(harness)"], **installed)
    assert str(tmp_path / "site") in where.output
    arguments = "run", "tensor_parallel", "--ranks", 2, "--out", "run"
    finished = rankcheck(
        *arguments, program=[os.fspath(tmp_path / "site/bin/rankcheck")], **installed
    )
    assert finished.status == 0, finished.output
    assert set(harness.load(tmp_path / "run").cases.status) == {"passed"}
