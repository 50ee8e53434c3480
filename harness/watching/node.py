"""One node's watcher: it says how the ranks are, and reports on them when the judge asks."""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.model.evidence import LauncherEvidence, NodePulse, NodeReport
from harness.model.launchers import Launcher
from harness.model.vocabulary import Phase
from harness.node.command import attaching
from harness.node.found import Found
from harness.node.gathering import Gathering
from harness.node.gpus import visible_gpus
from harness.node.output import Follower
from harness.node.variables import flight_defaults
from harness.plan.request import Request
from harness.rank.capped_log import append_capped, read_log
from harness.rank.journal import LOG_FILE, SPEC_FILE
from harness.redact import Redactor
from harness.stacks.packages import packages_of
from harness.watching.board import Board, Orders, Post

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# A command that outlasts a request to stop by this long has ignored it.
_STOPPING_SECONDS = 300.0


class Watcher:
    def __init__(self, request: Request, board: Board, scratch: Path, redactor: Redactor) -> None:
        self.log = scratch / LOG_FILE
        self.process: dict[str, Any] = {}  # the command's, as a keeper would record it
        self.final = False
        self._program = str(request.script)
        self._board = board
        self._redactor = redactor
        self._added = flight_defaults(os.environ, nccl=False)
        self.environment = os.environ | self._added | attaching(scratch, os.environ)
        self._found = Found(scratch, self.log)
        self._follower = Follower(self.log)
        self._gathering = Gathering(board.host, scratch.parent, visible_gpus())
        self._lock = threading.Lock()
        self._post = Post(0, board.host, NodePulse([], over=False))
        self._at_stop: tuple[float, NodeReport] | None = None
        spec = {"function": None, "watched": True, "agent": os.getpid()}
        (scratch / SPEC_FILE).write_text(json.dumps(spec | asdict(request.settings)))

    def tick(self, orders: Orders) -> None:
        with self._lock:
            process = dict(self.process)
            post = replace(self._post, beat=self._post.beat + 1)
            if not post.final:
                post = replace(post, pulse=self._redactor.data(self._found.pulse(process)))
                self._copy_output(last=post.pulse.over)
            if self._at_stop and time.monotonic() - self._at_stop[0] > _STOPPING_SECONDS:
                self._at_stop = None
            if post.pulse.over and not post.final:
                at_stop = self._at_stop[1] if self._at_stop and process["exit_code"] else None
                self._board.hand_in(at_stop or self._report(process))
                post = replace(post, final=True, stopped=bool(at_stop))
            elif orders.asked > post.answered and not post.final:
                report = self._at_stop[1] if self._at_stop else self._report(process)
                self._board.hand_in(_without_logs(report) if orders.brief else report)
                post = replace(post, answered=orders.asked, stopped=bool(self._at_stop))
            self._board.post(post)
            self._post, self.final = post, post.final

    def stopping(self) -> None:
        """Keep where the ranks are, before a signal ends them. It may have reached some already."""
        with self._lock:
            if self._at_stop is None:
                report = self._report({"pid": self.process["pid"]})
                ranks = [
                    replace(rank, evidence=replace(rank.evidence, ended_by_launcher=True))
                    if -(rank.evidence.exit_code or 0) in STOPPING
                    else rank
                    for rank in report.ranks
                ]
                self._at_stop = time.monotonic(), replace(report, ranks=ranks)

    def has_ranks(self) -> bool:
        return bool(self._found.running())

    def _copy_output(self, last: bool) -> None:
        if text := self._follower.read(last):
            (folder := self._board.out / "output").mkdir(exist_ok=True)
            append_capped(folder / f"{self._board.name}.log", self._redactor.text(text).encode())

    def _report(self, process: dict[str, Any]) -> NodeReport:
        self._gathering.freeze(self._found.judged(process), gently=True)
        report = self._gathering.report()
        launcher = LauncherEvidence(
            self._program, report.host, Phase.LAUNCH, process.get("exit_code"), read_log(self.log)
        )
        report = replace(report, start=Launcher.COMMAND, launcher=launcher, added=self._added)
        return replace(self._redactor.data(report), packages=packages_of(report.ranks))


def _without_logs(report: NodeReport) -> NodeReport:
    ranks = [replace(rank, files={}) for rank in report.ranks]
    return replace(
        report, ranks=ranks, launcher=report.launcher and replace(report.launcher, log="")
    )
