"""One node's share of one launch: starting its ranks, watching them, and ending them."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from harness.model.evidence import (
    LauncherEvidence,
    NodePulse,
    NodeReport,
    RankEvidence,
    RankReport,
)
from harness.model.launchers import Launcher
from harness.model.orders import NodeSetup, Order
from harness.model.vocabulary import Backend, Phase
from harness.node import variables
from harness.node.activity import Activity
from harness.node.company import parts, whole
from harness.node.gpus import GpuWatch
from harness.node.launchers import launcher_arguments
from harness.node.monitor import RankMonitor
from harness.node.servers import ForkServer, Kept, readable
from harness.node.stack_dumps import crash_frames, take_stacks
from harness.paths import START_SCRIPT
from harness.rank.capped_log import read_log
from harness.rank.frames import Frame, own_line
from harness.rank.journal import NCCL_LOG_FILE, SPEC_FILE, STACKS_FILE, TRACE_FILE
from harness.rank.keeper import LOG_FILE, read_process
from harness.rank.linux import NO_QUERIES, is_loopback
from harness.stacks.nccl_log import chosen_network

_COPY_SECONDS = 0.6
# A GPU process can take seconds to release its memory after SIGKILL.
_DYING_SECONDS = 10.0
_LOG_TAIL_FOR_DIAGNOSIS = 30_000
_FULL_BELOW_BYTES = 1 << 20


class Launch:
    def __init__(self, order: Order, setup: NodeSetup, directory: Path, start: Launcher) -> None:
        self.order = order
        self._setup = setup
        self._directory = directory
        self._start = start
        self._kept: list[Kept] = []
        self._launcher_activity = Activity()
        self._oom_kills = _oom_kills()
        self._killed_for_memory = False
        self._gpus = GpuWatch(order.gpus if order.backend == Backend.NCCL else ())
        self._started = time.time()
        self._monitors = [
            RankMonitor(directory / str(local), order.first_rank + local, not order.case.function)
            for local in range(len(order.gpus))
        ]

    def start(
        self,
        server: ForkServer,
        python: str,
        spec: dict[str, object],
        cwd: str,
        listener: socket.socket | None,
    ) -> None:
        for monitor in self._monitors:
            monitor.directory.mkdir(parents=True)
        (self._directory / SPEC_FILE).write_text(json.dumps(spec))
        shared = variables.node_variables(self.order)
        if self._start.is_program:
            launcher = launcher_arguments(self.order, self._setup.address, self._directory)
            argv = [python, *launcher, START_SCRIPT, "launched", str(self._directory)]
            env = shared | (NO_QUERIES if is_loopback(self.order.master_address) else {})
            task: dict[str, object] = {"argv": argv, "env": env, "cwd": cwd}
            self._kept.append(server.spawn(self._directory / "launcher", task))
            return
        for local_rank, monitor in enumerate(self._monitors):
            env = shared | variables.rank_variables(self.order, local_rank)
            task = {"env": env | variables.sharing_variables(self.order, local_rank), "cwd": cwd}
            if self._start == Launcher.FRESH:
                task["argv"] = [python, START_SCRIPT, "entry", str(monitor.directory)]
            descriptor = listener.fileno() if listener and local_rank == 0 else None
            self._kept.append(server.spawn(monitor.directory, task, descriptor))

    def watch(self, seconds: float) -> NodePulse:
        """Wait this long, or until every process has gone, and say how the ranks are."""
        self._await_gone(seconds)
        if not self._start.is_program:
            for kept, monitor in zip(self._kept, self._monitors, strict=True):
                if kept.gone():
                    monitor.lost_keeper()
            pulses = [monitor.pulse() for monitor in self._monitors]
            return NodePulse(pulses, over=all(pulse.exited for pulse in pulses))
        gone = self._kept[0].gone()
        process = read_process(self._kept[0].directory)
        pulses = [monitor.pulse() for monitor in self._monitors]
        # While there are ranks, the launcher's own work says nothing about theirs.
        alone = not any(monitor.pid for monitor in self._monitors)
        return NodePulse(
            pulses,
            over=gone,
            launcher_failed=gone and process.get("exit_code") != 0,
            launcher_busy=alone and self._launcher_activity.busy(process.get("pid")),
        )

    def memory(self) -> Iterator[tuple[int, psutil.Process]]:
        """Each running rank, after the bytes that it and its children hold."""
        for monitor in self._monitors:
            with contextlib.suppress(psutil.Error):
                if pid := monitor.pid:
                    rank = psutil.Process(pid)
                    family = rank, *rank.children(recursive=True)
                    yield sum(process.memory_info().rss for process in family), rank

    def kill_for_memory(self, rank: psutil.Process) -> None:
        self._killed_for_memory = True
        with contextlib.suppress(psutil.Error):
            rank.kill()

    def freeze(self) -> None:
        """Take the evidence that a kill, here or on another node, would spoil."""
        for monitor in self._monitors:
            monitor.refresh()
            monitor.ask_for_copy()
        deadline = time.monotonic() + _COPY_SECONDS
        while any(m.copy_pending() for m in self._monitors) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._launcher = self._launcher_evidence()
        self._evidence = [monitor.evidence() for monitor in self._monitors]
        self._stacks = take_stacks(self._monitors)
        self._gpu_events = self._gpus.finish()

    def finish(self) -> NodeReport:
        """After `freeze`: end every process, and hand over what they left."""
        host = self._setup.host
        full = shutil.disk_usage(self._directory).free < _FULL_BELOW_BYTES
        oom_killed = self._killed_for_memory or _oom_kills() > self._oom_kills
        reports = [
            self._report(monitor, replace(seen, host=host, gpu=gpu or None, oom_killed=oom_killed))
            for monitor, seen, gpu in zip(
                self._monitors, self._evidence, self.order.gpus, strict=True
            )
        ]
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
        temporary = str(self._directory.parents[1])
        return NodeReport(
            host, reports, self._start, self._launcher, full_directory=temporary if full else None
        )

    def close(self) -> None:
        self._gpus.close()
        for kept in self._kept:
            kept.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _await_gone(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while remaining := [kept.lifeline for kept in self._kept if not kept.gone()]:
            if not readable(remaining, deadline - time.monotonic()):
                return False
        return True

    def _launcher_evidence(self) -> LauncherEvidence | None:
        if not self._start.is_program:
            return None
        kept = self._kept[0]
        exit_code = -signal.SIGKILL if kept.gone() else None
        exit_code = read_process(kept.directory).get("exit_code", exit_code)
        log = read_log(kept.directory / LOG_FILE)
        return LauncherEvidence(self._start, self._setup.host, Phase.LAUNCH, exit_code, log)

    def _report(self, monitor: RankMonitor, evidence: RankEvidence) -> RankReport:
        directory, events = monitor.directory, monitor.events
        log, nccl_log = read_log(directory / LOG_FILE), read_log(directory / NCCL_LOG_FILE)
        files = {"nccl.log": nccl_log, "stacks.txt": read_log(directory / STACKS_FILE)}
        with contextlib.suppress(FileNotFoundError):
            files["trace.json"] = (directory / TRACE_FILE).read_text(errors="replace")
        crashed = evidence.exit_code is not None and evidence.exit_code < 0
        frames = crash_frames(log) if crashed else self._stacks.get(evidence.rank, [])
        where, stack = _place(evidence, frames)
        # NCCL's warnings say why a call failed, and go to its own file.
        warnings = [line for line in nccl_log.splitlines() if "NCCL WARN" in line]
        telling = "\n".join([*warnings[:50], log[-_LOG_TAIL_FOR_DIAGNOSIS:]])
        written = events, log, evidence.rank, self._started
        everything = whole(*written)
        transports, interfaces = chosen_network(nccl_log)
        loaded, gpu = monitor.last("loaded"), self._gpu_events.get(evidence.gpu or "")
        if gpu and loaded and not loaded["gpu"]:  # A rank names its GPU only if it gets to its end.
            loaded = loaded | {"gpu": gpu.model, "gpu_uuid": gpu.uuid}
        elif gpu and loaded.get("gpu_uuid") not in (None, gpu.uuid):
            gpu = None  # It chose another GPU, or CUDA numbers them differently from NVML.
        return RankReport(
            evidence=replace(evidence, where=where, stack=stack, log=telling, gpu_events=gpu),
            files={"log": log} | {suffix: text for suffix, text in files.items() if text},
            metrics=everything.metrics,
            labels=everything.labels,
            timeline=everything.timeline,
            parts=parts(*written),
            loaded=loaded,
            backend=monitor.last("backend").get("name"),
            backend_class=monitor.last("backend").get("class"),
            transports=list(transports),
            interfaces=list(interfaces),
        )


def _place(evidence: RankEvidence, frames: list[Frame]) -> tuple[str, str]:
    """The user's own line, and the stack."""
    if evidence.error is not None:
        return evidence.error.where, evidence.error.traceback
    visible = [frame for frame in frames if "/harness/rank/" not in frame[0]] or frames
    return own_line(frames), "\n".join("{}:{} in {}".format(*frame) for frame in visible)


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
