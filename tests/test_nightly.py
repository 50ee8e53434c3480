"""The steps of docs/nightly.yml, night after night, with real ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.support.cli import REPOSITORY, rankcheck

WORKFLOW = REPOSITORY / "docs/nightly.yml"
STEPS = yaml.safe_load(WORKFLOW.read_text())["jobs"]["rankcheck"]["steps"]
SCRIPTS = [step["run"] for step in STEPS if "run" in step]
SUITE = """
import os
from harness import suite

@suite(ranks=1)
def planted(rank):
    rank.record("step", float(os.environ["PLANTED_SECONDS"]), "s")
"""


def test_the_page_shows_the_script_of_the_workflow():
    assert f"```sh\n{SCRIPTS[1]}```" in WORKFLOW.with_suffix(".md").read_text()


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, from conda-forge")
def test_actionlint():
    assert subprocess.run(["actionlint", WORKFLOW]).returncode == 0


def night(home, seconds, accept=""):
    """As a runner does it. Returns the job's status, and what its junit.xml finds wrong."""
    checkout, exported = home / "checkout", home / "exported"
    shutil.rmtree(checkout, ignore_errors=True)
    checkout.mkdir()
    (checkout / "mine.py").write_text(SUITE)
    env = {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GITHUB_REPOSITORY": "owner/project",
        "GITHUB_ENV": str(exported),
        "GITHUB_STEP_SUMMARY": str(checkout / "summary.md"),
        "ACCEPT": accept,
        "PLANTED_SECONDS": str(seconds),
    }
    statuses = []
    for script in SCRIPTS:
        script = script.replace("run collectives", "run mine.py")
        finished = rankcheck("-ec", script, cwd=checkout, env=env, program=["bash"])
        print(finished.output)
        statuses.append(finished.status)
        env |= dict(line.split("=", 1) for line in exported.read_text().splitlines())
    published = checkout / STEPS[-1]["with"]["path"]
    assert (published / "history.html").exists() and (published / "history.xml").exists()
    assert ("FAILED" in (checkout / "summary.md").read_text()) == any(statuses)
    failures = ElementTree.parse(published / "junit.xml").findall(".//failure")
    return max(statuses), [failure.get("type") for failure in failures]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_regression_is_red_in_junit_until_it_is_accepted(tmp_path):
    assert night(tmp_path, 1.0) == (0, [])
    assert night(tmp_path, 1.5) == (1, ["regression"])
    assert night(tmp_path, 1.5) == (1, ["regression"])
    assert night(tmp_path, 1.5, accept="true") == (0, [])
    assert night(tmp_path, 1.5) == (0, [])
