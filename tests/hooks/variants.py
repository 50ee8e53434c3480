"""Launches variants of job.py, and takes their evidence the way that a run does."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE

import harness
from harness.diagnosis.judge import judge
from harness.model.evidence import (
    CaseEvidence,
    LaunchEvidence,
    NodeReport,
    Ran,
    RankEvidence,
    RankReport,
)
from harness.model.orders import Settings, Task, Turn
from harness.model.specs import Case, Stack
from harness.rank.hooks.saved import read_learning
from harness.results.recording import attempt_of, files_of
from tests.support.cli import REPOSITORY
from tests.support.made_up_runs import write_run


class Variants:
    """A variant runs when it is first asked about."""

    def __init__(self, folder, prefix=()):
        self.folder = folder
        command = [*prefix, sys.executable, Path(__file__).with_name("launch.py"), folder]
        env = os.environ | {"PYTHONPATH": str(REPOSITORY)}
        self._launcher = subprocess.Popen(command, env=env, text=True, stdin=PIPE, stdout=PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._launcher.communicate()

    def directories(self, variant):
        folder = self.folder / variant.replace(":", "-")
        if not folder.exists():
            print(variant, file=self._launcher.stdin, flush=True)
            assert f"{variant}\n" in self._launcher.stdout  # It reads up to that line.
        return sorted(folder.glob("[0-9]"))

    def log(self, variant, rank=0):
        return (self.directories(variant)[rank] / "log").read_text()

    def evidence(self, variant, stack="current"):
        ranks = []
        for rank, directory in enumerate(self.directories(variant)):
            assert (directory / "status").read_text() == "0", self.log(variant, rank)
            seen = read_learning(directory)
            ranks.append(RankEvidence(rank, finished=True, exit_code=0, learning=seen))
        return launch_of(ranks, stack)

    def attempt(self, variant):
        launch = self.evidence(variant)
        return attempt_of(launch, judge(launch), number=1, folder=None, rerun="")

    def compare(self, path, old, new):
        return compared(path, [self.evidence(old, "old"), self.evidence(new, "new")])


def launch_of(ranks, stack="current", repeat=1):
    turn = Turn(Stack(stack), repeat)
    task = Task(
        Case("job[ranks=2]", "job", "job.py", None, len(ranks)), (turn,), settings=Settings()
    )
    ran = Ran(CaseEvidence(ranks), [NodeReport("node", [RankReport(rank) for rank in ranks])])
    return LaunchEvidence(task, turn, "gloo", ran)


def compared(path, launches, **manifest):
    attempts = [
        attempt_of(launch, judge(launch), number=1, folder=f"evidence/{index}", rerun="")
        for index, launch in enumerate(launches)
    ]
    write_run(path, [replace(attempt, exclusive=True) for attempt in attempts], **manifest)
    for attempt, launch in zip(attempts, launches, strict=True):
        (path / attempt.evidence).mkdir(parents=True)
        for name, text in files_of(launch):
            if isinstance(text, str):
                (path / attempt.evidence / name).write_text(text)
    return harness.compare(path)
