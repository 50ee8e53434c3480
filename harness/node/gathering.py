"""Turns what a node's ranks have written, and their stacks, into the node's report."""

from __future__ import annotations

import contextlib
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from harness.model.evidence import NodeReport, RankEvidence, RankReport
from harness.node.company import parts, whole
from harness.node.gpus import GpuWatch
from harness.node.monitor import RankMonitor
from harness.node.stack_dumps import crash_frames, take_stacks
from harness.rank.capped_log import read_log
from harness.rank.frames import Frame, own_line
from harness.rank.journal import LOG_FILE, NCCL_LOG_FILE, STACKS_FILE, TRACE_FILE
from harness.stacks.nccl_log import chosen_network

_COPY_SECONDS = 0.6
_LOG_TAIL_FOR_DIAGNOSIS = 30_000
_FULL_BELOW_BYTES = 1 << 20


class Gathering:
    """Make it before the ranks start. Then call `freeze`, and `report`."""

    def __init__(self, host: str, temporary: Path, gpus: Iterable[str]) -> None:
        self.killed_for_memory = False
        self._host = host
        self._temporary = temporary
        self._oom_kills = _oom_kills()
        self._gpus = GpuWatch(gpus)
        self._started = time.time()

    def freeze(self, monitors: Sequence[RankMonitor], gently: bool = False) -> None:
        """Take the evidence that a kill, here or on another node, would spoil."""
        for monitor in monitors:
            monitor.refresh()
            monitor.ask_for_copy()
        deadline = time.monotonic() + _COPY_SECONDS
        while any(m.copy_pending() for m in monitors) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._evidence = {monitor: monitor.evidence() for monitor in monitors}
        self._stacks = take_stacks(monitors, gently)
        self._gpu_events = self._gpus.events()

    def report(self) -> NodeReport:
        full = shutil.disk_usage(self._temporary).free < _FULL_BELOW_BYTES
        oom_killed = self.killed_for_memory or _oom_kills() > self._oom_kills
        reports = [
            self._report(monitor, replace(seen, host=self._host, oom_killed=oom_killed))
            for monitor, seen in self._evidence.items()
        ]
        filled = str(self._temporary) if full else None
        return NodeReport(self._host, reports, full_directory=filled, started=self._started)

    def close(self) -> None:
        self._gpus.close()

    def _report(self, monitor: RankMonitor, evidence: RankEvidence) -> RankReport:
        directory, events = monitor.directory, monitor.events
        log, nccl_log = read_log(directory / LOG_FILE), read_log(directory / NCCL_LOG_FILE)
        files = {"nccl.log": nccl_log, "stacks.txt": read_log(directory / STACKS_FILE)}
        with contextlib.suppress(FileNotFoundError):
            files["trace.json"] = (directory / TRACE_FILE).read_text(errors="replace")
        crashed = evidence.exit_code is not None and evidence.exit_code < 0
        frames = crash_frames(log) if crashed else self._stacks.get(monitor, [])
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
