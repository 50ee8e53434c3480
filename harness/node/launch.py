"""One node's share of one launch: starting its ranks, watching them, and ending them."""

from __future__ import annotations

import contextlib
import json
import shutil
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from harness.model.evidence import LauncherEvidence, NodePulse, NodeReport
from harness.model.launchers import Launcher
from harness.model.orders import NodeSetup, Order
from harness.model.vocabulary import Backend, Phase
from harness.node import command, variables
from harness.node.activity import Activity
from harness.node.found import Found
from harness.node.gathering import Gathering
from harness.node.launchers import launcher_arguments
from harness.node.monitor import RankMonitor
from harness.node.output import Follower
from harness.node.servers import ForkServer, Kept, StackServers, readable
from harness.paths import START_SCRIPT
from harness.rank.capped_log import read_log
from harness.rank.journal import LOG_FILE, SPEC_FILE
from harness.rank.keeper import read_process
from harness.rank.linux import NO_QUERIES, is_loopback

# A GPU process can take seconds to release its memory after SIGKILL.
_DYING_SECONDS = 10.0


class Launch:
    def __init__(self, order: Order, setup: NodeSetup, directory: Path, start: Launcher) -> None:
        self.order = order
        self._setup = setup
        self._directory = directory
        self._start = start
        self._kept: list[Kept] = []
        self._followers: list[Follower] = []
        self._launcher_activity = Activity()
        gpus = order.gpus if order.backend == Backend.NCCL else ()
        self._gathering = Gathering(setup.host, directory.parents[1], gpus)
        self._found: Found | None = None
        self._monitors: Sequence[RankMonitor] = []

    def start(
        self,
        server: ForkServer,
        stack: StackServers,
        spec: dict[str, Any],
        cwd: str,
        listener: socket.socket | None,
    ) -> None:
        order, directory = self.order, self._directory
        directory.mkdir(parents=True)
        (directory / SPEC_FILE).write_text(json.dumps(spec))
        shared = variables.node_variables(order)
        if self._start == Launcher.COMMAND:
            self._found = Found(directory, directory / "launcher" / LOG_FILE)
            place = command.place_variables(order)
            env = shared | place | command.attaching(directory, stack.environment)
            env["PATH"] = command.stack_path(stack.python, directory, stack.environment)
            argv = command.filled_in([spec["program"], *spec["arguments"]], place)
            task: dict[str, object] = {"argv": argv, "env": env, "cwd": cwd, "drain": True}
            self._kept.append(server.spawn(directory / "launcher", task))
            self._followers = [Follower(directory / "launcher" / LOG_FILE)]
            return
        script = not order.case.function
        self._monitors = [
            RankMonitor(directory / str(local), order.first_rank + local, script, gpu or None)
            for local, gpu in enumerate(order.gpus)
        ]
        for monitor in self._monitors:
            monitor.directory.mkdir()
        if self._start.is_program:
            launcher = launcher_arguments(order, self._setup.address, directory)
            argv = [stack.python, *launcher, START_SCRIPT, "launched", str(directory)]
            env = shared | (NO_QUERIES if is_loopback(order.master_address) else {})
            task = {"argv": argv, "env": env, "cwd": cwd}
            self._kept.append(server.spawn(directory / "launcher", task))
        for local_rank, monitor in enumerate(() if self._start.is_program else self._monitors):
            env = shared | variables.rank_variables(order, local_rank)
            task = {"env": env | variables.sharing_variables(order, local_rank), "cwd": cwd}
            if self._start == Launcher.FRESH:
                task["argv"] = [stack.python, START_SCRIPT, "entry", str(monitor.directory)]
            descriptor = listener.fileno() if listener and local_rank == 0 else None
            self._kept.append(server.spawn(monitor.directory, task, descriptor))
        if script:
            folders = [m.directory for m in self._monitors] + [k.directory for k in self._kept]
            self._followers = [Follower(folder / LOG_FILE) for folder in dict.fromkeys(folders)]

    def watch(self, seconds: float) -> NodePulse:
        """Wait this long, or until every process has gone, and say how the ranks are."""
        self._await_gone(seconds)
        if self._found:
            pulse = self._found.pulse(self._launcher_process())
            self._monitors = self._found.running()
            return replace(pulse, over=self._kept[0].gone())
        if not self._start.is_program:
            for kept, monitor in zip(self._kept, self._monitors, strict=True):
                if kept.gone():
                    monitor.lost_keeper()
            pulses = [monitor.pulse() for monitor in self._monitors]
            return NodePulse(pulses, over=all(pulse.exited for pulse in pulses))
        gone = self._kept[0].gone()
        process = self._launcher_process()
        pulses = [monitor.pulse() for monitor in self._monitors]
        # While there are ranks, the launcher's own work says nothing about theirs.
        alone = not any(monitor.pid for monitor in self._monitors)
        return NodePulse(
            pulses,
            over=gone,
            launcher_failed=gone and process["exit_code"] != 0,
            launcher_busy=alone and self._launcher_activity.busy(process.get("pid")),
        )

    def output(self, last: bool = False) -> list[str]:
        """What a user's job has printed since the last call, a piece for each process."""
        return [text for follower in self._followers if (text := follower.read(last))]

    def memory(self) -> Iterator[tuple[int, psutil.Process]]:
        """Each running rank, after the bytes that it and its children hold."""
        for monitor in self._monitors:
            with contextlib.suppress(psutil.Error):
                if pid := monitor.pid:
                    rank = psutil.Process(pid)
                    family = rank, *rank.children(recursive=True)
                    yield sum(process.memory_info().rss for process in family), rank

    def kill_for_memory(self, rank: psutil.Process) -> None:
        self._gathering.killed_for_memory = True
        with contextlib.suppress(psutil.Error):
            rank.kill()

    def freeze(self) -> None:
        self._launcher = None
        if self._found or self._start.is_program:
            process = self._launcher_process()
            name = self.order.case.program if self._found else self._start
            log = read_log(self._kept[0].directory / LOG_FILE)
            code = process.get("exit_code")
            self._launcher = LauncherEvidence(name, self._setup.host, Phase.LAUNCH, code, log)
            if self._found:
                self._monitors = self._found.judged(process)
        self._gathering.freeze(self._monitors)

    def finish(self) -> NodeReport:
        """After `freeze`: end every process, and hand over what they left."""
        node = self._gathering.report()
        reports = node.ranks
        for kept in self._kept:
            kept.release()
        if not self._await_gone(_DYING_SECONDS):
            remaining = {kept.directory for kept in self._kept if not kept.gone()}
            reports = [
                replace(report, evidence=replace(report.evidence, unkillable=True))
                if monitor.directory in remaining or monitor.survives()
                else report
                for monitor, report in zip(self._monitors, reports, strict=True)
            ]
        self.close()
        return replace(node, ranks=reports, start=self._start, launcher=self._launcher)

    def close(self) -> None:
        self._gathering.close()
        for kept in self._kept:
            kept.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _await_gone(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while remaining := [kept.lifeline for kept in self._kept if not kept.gone()]:
            if not readable(remaining, deadline - time.monotonic()):
                return False
        return True

    def _launcher_process(self) -> dict[str, Any]:
        """A keeper that has gone and recorded no exit was killed, and took its child along."""
        killed = {"exit_code": -signal.SIGKILL, "time": time.time()} if self._kept[0].gone() else {}
        return killed | read_process(self._kept[0].directory)
