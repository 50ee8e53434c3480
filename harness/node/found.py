"""The ranks that a user's command starts on one node, as `harness.rank.attach` announces them."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

from harness.model.evidence import NodePulse
from harness.node.activity import Activity
from harness.node.monitor import RankMonitor
from harness.rank.attach import RANKS_FOLDER, SIGNALLED_FILE, STATUS_FILE
from harness.rank.capped_log import read_log
from harness.rank.journal import LOG_FILE
from harness.rank.keeper import read_process

# For a parent that has just reaped a rank to say how it ended.
_PARENT_SECONDS = 0.5
_FATAL = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


class FoundRank(RankMonitor):
    """It has no keeper, so its exit status comes from whoever was there to see it."""

    def __init__(self, directory: Path, command: dict[str, Any]) -> None:
        super().__init__(directory, 0, script=True)
        self._command = command
        self._missed: float | None = None

    @property
    def joined(self) -> bool:
        return "joining" in self.events

    @property
    def failed(self) -> bool:
        return "error" in self.events or bool(self.process.get("exit_code"))

    @property
    def began(self) -> float:
        return self.last("started")["time"]

    def refresh(self) -> None:
        super().refresh()
        started = self.last("started")
        visible, local = started.get("visible"), started.get("local") or "0"
        gpus = (visible or "").split(",")
        if "nccl" in self.last("backend").get("name", "") and local.isdigit():
            self.gpu = local if visible is None else gpus[min(int(local), len(gpus) - 1)] or None

    def _read_process(self) -> dict[str, Any]:
        pid = int(self.directory.name)
        process = self._command if self._command.get("pid") == pid else read_process(self.directory)
        if "exit_code" not in process:
            if (code := self._exit_code(pid)) is None:
                return {"pid": pid}
            process = {"pid": pid, "exit_code": code, "time": self._missed or time.time()}
        return process | {"signalled": (self.directory / SIGNALLED_FILE).exists()}

    def _exit_code(self, pid: int) -> int | None:
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return os.waitstatus_to_exitcode(int(fields[49])) if fields[0] == b"Z" else None
        self._missed = self._missed or time.time()
        if time.time() - self._missed < _PARENT_SECONDS and "exit_code" not in self._command:
            return None
        crash = re.findall(r"Fatal Python error: (.*)", read_log(self.directory / LOG_FILE))
        for words, number in _FATAL.items():
            if crash and crash[-1].startswith(words):
                return -number
        with contextlib.suppress(OSError, IndexError):
            return (self.directory / STATUS_FILE).read_bytes()[-1]
        return -signal.SIGKILL


class Found:
    """A command may start ranks again, in turn or after a failure. Each time is a round."""

    def __init__(self, directory: Path, log: Path) -> None:
        self._folder = directory / RANKS_FOLDER
        self._folder.mkdir(parents=True)
        self._command: dict[str, Any] = {}
        self._known: dict[str, FoundRank] = {}
        self._activity = Activity(log)

    def pulse(self, command: dict[str, Any]) -> NodePulse:
        """`command` is its own process, as `read_process` gives it."""
        ranks = self._rounds(command)[-1]
        pulses = [rank.pulse() for rank in ranks]
        over = "exit_code" in command
        # While there are ranks, the launcher's own work says nothing about theirs.
        alone = not over and not any(rank.pid and rank.joined for rank in ranks)
        apart = [rank.pid for rank in ranks if rank.pid]
        return NodePulse(
            pulses,
            over=over,
            launcher_failed=bool(command.get("exit_code")),
            launcher_busy=alone and self._activity.busy(command.get("pid"), apart=apart),
            may_recover=not any(rank.failed and _fatal(rank) for rank in ranks),
        )

    def running(self) -> list[FoundRank]:
        return [rank for rank in self._known.values() if rank.pid]

    def judged(self, command: dict[str, Any]) -> list[FoundRank]:
        """The round that the verdict is about: one that went wrong, or else the longest."""
        rounds = self._rounds(command)
        for ranks in rounds[:-1]:
            if "exit_code" in command and any(rank.failed and _fatal(rank) for rank in ranks):
                return ranks
        if command.get("exit_code") != 0 or any(rank.failed for rank in rounds[-1]):
            return rounds[-1]
        sound = [ranks for ranks in reversed(rounds) if not any(rank.failed for rank in ranks)]
        return max(sound, key=lambda ranks: (max((r.steps for r in ranks), default=0), len(ranks)))

    def _rounds(self, command: dict[str, Any]) -> list[list[FoundRank]]:
        self._command.update(command)
        for name in set(os.listdir(self._folder)) - self._known.keys():
            self._known[name] = FoundRank(self._folder / name, self._command)
        for known in self._known.values():
            if "exit_code" not in known.process:
                known.refresh()
        started = sorted((k for k in self._known.values() if "started" in k.events), key=_began)
        rounds: list[dict[int, FoundRank]] = [{}]
        ended = -math.inf
        for rank in _without_bystanders(started):
            grouped = rank.joined or any(other.joined for other in rounds[-1].values())
            if rounds[-1] and (rank.rank in rounds[-1] or (grouped and ended < rank.began)):
                rounds, ended = [*rounds, {}], -math.inf
            rounds[-1][rank.rank] = rank
            ended = max(ended, rank.process.get("time", math.inf))
        return [[ranks[number] for number in sorted(ranks)] for ranks in rounds]


def _began(rank: FoundRank) -> float:
    return rank.began


def _fatal(rank: FoundRank) -> bool:
    """A script may try a program and do without it, and a launcher may start a rank again."""
    return (rank.joined or rank.steps > 0) and not rank.last("started").get("restartable")


def _without_bystanders(ranks: list[FoundRank]) -> list[FoundRank]:
    """A process that joined no group is no rank if another then ran in its place, or below it.

    Nor is one that only imported torch, in a job that has real ranks.
    """
    if any(rank.joined for rank in ranks):
        ranks = [r for r in ranks if r.joined or r.steps or r.last("started").get("launched")]
    kept: list[FoundRank] = []
    numbers, parents = set(), set()
    for rank in reversed(ranks):
        replaced = rank.rank in numbers and not rank.steps
        if rank.joined or not (replaced or int(rank.directory.name) in parents):
            kept.append(rank)
            numbers.add(rank.rank)
            parents.add(rank.last("started").get("above"))
    return kept[::-1]
