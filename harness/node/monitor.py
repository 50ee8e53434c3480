"""Watches one rank from outside, through the files that it and its keeper write."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.diagnosis.flight_entries import flight_operation
from harness.model.evidence import CALLS, Group, Operation, Pulse, Raised, RankEvidence
from harness.model.records import from_json
from harness.model.vocabulary import Phase
from harness.node.activity import Activity, state_of
from harness.rank import ring
from harness.rank.hooks.saved import read_learning, steps_taken
from harness.rank.journal import EVENTS_FILE, LOG_FILE
from harness.rank.keeper import read_process
from harness.rank.signature import POINT_TO_POINT

# The sampler ticks ten times a second, unless the rank is stopped or keeps the GIL.
_SILENT_SECONDS = 2.0


class RankMonitor:
    def __init__(self, directory: Path, rank: int, script: bool, gpu: str | None = None) -> None:
        self.directory = directory
        self.rank = rank
        self.gpu = gpu
        self.events: dict[str, list[dict[str, Any]]] = {}
        self.process: dict[str, Any] = {}
        self._script = script
        self._offset = 0
        self._ring: ring.Ring | None = None
        self._activity = Activity(directory / LOG_FILE)
        self._progress: tuple[float, ...] = ()
        self._busy = True

    @property
    def pid(self) -> int | None:
        """None unless the rank is running."""
        return None if "exit_code" in self.process else self.process.get("pid")

    @property
    def phase(self) -> str:
        return self.last("phase").get("name", Phase.LAUNCH)

    @property
    def steps(self) -> int:
        return steps_taken(self.directory) if self._script else 0

    def last(self, kind: str) -> dict[str, Any]:
        return self.events.get(kind, [{}])[-1]

    def refresh(self) -> None:
        # The exit is read first, so that the events are complete whenever it is there.
        if "exit_code" not in self.process:
            self.process = self._read_process()
        with (
            contextlib.suppress(FileNotFoundError),
            open(self.directory / EVENTS_FILE, "rb") as file,
        ):
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")[0]
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):
                    event = json.loads(line)
                    self.events.setdefault(event["kind"], []).append(event)
            self._offset += len(whole) + 1 if whole else 0
        if self._ring is None and (self.directory / ring.RING_FILE).exists():
            self._ring = ring.Ring(self.directory)
        # A launcher's rendezvous may number the nodes in its own order.
        self.rank = (self.last("joining") or self.last("started")).get("rank", self.rank)

    def lost_keeper(self) -> None:
        """The keeper is gone. If it recorded no exit it was killed, and took its rank along."""
        self.refresh()
        if "exit_code" not in self.process:
            self.process |= {"exit_code": -signal.SIGKILL, "time": time.time(), "signalled": None}

    def pulse(self) -> Pulse:
        self.refresh()
        header = self._header()
        progress = (self._offset, header[ring.CHANGES], header[ring.SAMPLED_CHANGES], self.steps)
        if progress != self._progress:
            self._progress = progress
            self._activity.reset()
            self._busy = True
        else:
            self._busy = self._activity.busy(self.pid, header[ring.SAMPLER_CPU])
        responsive = time.time() - header[ring.HEARTBEAT] < _SILENT_SECONDS
        error = self._first_error()
        return Pulse(
            phase=self.phase,
            progress=sum(progress),
            waiting=header[ring.BLOCKED] > 0 or (responsive and header[ring.UNFINISHED] > 0),
            busy=self._busy,
            exited="exit_code" in self.process,
            finished=self._finished(),
            skipped="skipped" in self.events,
            exit_code=self.process.get("exit_code"),
            error=f"{error.type}: {error.message[:2000]}" if error else None,
            check=error is not None and error.check,
        )

    def ask_for_copy(self) -> None:
        if self._ring and self.pid and 0 < self._ring.header[ring.HEARTBEAT] < math.inf:
            self._ring.header[ring.COPY_WANTED] = 1

    def copy_pending(self) -> bool:
        header = self._header()
        return bool(self.pid and header[ring.COPY_WANTED] and header[ring.HEARTBEAT] < math.inf)

    def evidence(self) -> RankEvidence:
        self.refresh()
        groups = {
            event["name"]: Group(event["name"], tuple(event["members"]), event["description"])
            for event in self.events.get("group", ())
        }
        operations = [operation for _, operation in sorted(self._calls(), key=lambda c: c[0])]
        for row in self._flight_rows():
            if operation := flight_operation(row, row["group"], row["finished"]):
                groups.setdefault(row["group"], Group(row["group"], (), row["description"]))
                operations.append(operation)
        return RankEvidence(
            rank=self.rank,
            gpu=self.gpu,
            phase=self.phase,
            finished=self._finished(),
            exit_code=self.process.get("exit_code"),
            exit_time=self.process.get("time"),
            ended_by_launcher=bool(self.process.get("signalled")),
            skipped=self.last("skipped").get("reason"),
            error=self._first_error(),
            state=state_of(self.pid) if self.pid else "",
            busy=self._busy and self.pid is not None,
            responsive=not self.copy_pending(),
            partly_recorded=bool(self._header()[ring.PARTLY_RECORDED]),
            lock=self.last("lock").get("path", ""),
            world_size=self.last("joining").get("world_size", 0) if self._script else None,
            groups=list(groups.values()),
            operations=operations,
            learning=read_learning(self.directory),
        )

    def survives(self) -> bool:
        """After it was killed: whether it is still there."""
        return self.pid is not None and os.path.exists(f"/proc/{self.pid}")

    def _read_process(self) -> dict[str, Any]:
        return read_process(self.directory)

    def _header(self) -> Any:
        return self._ring.header if self._ring else [0.0] * 8

    def _finished(self) -> bool:
        if self._script:  # It may end in any way it likes, but not in answer to a signal.
            return self.process.get("exit_code") == 0 and not self.process.get("signalled")
        return "finished" in self.events

    def _first_error(self) -> Raised | None:
        """A thread's failure may be why the main one failed later."""
        return _raised(self.events["error"][0]) if "error" in self.events else None

    def _flight_rows(self) -> list[dict[str, Any]]:
        try:
            return json.loads((self.directory / ring.FLIGHT_FILE).read_bytes())
        except (OSError, ValueError):
            return []

    def _calls(self) -> Iterator[tuple[float, Operation]]:
        if self._ring is None:
            return
        handling = {(n["stream"], n["seq"]): n["error"] for n in self.events.get("handling", ())}
        # A later stream with the same key belongs to a group that reused the name.
        streams = {(s["group"], s["holds"], s["peer"]): s for s in self.events.get("stream", ())}
        for (group, holds, peer), stream in streams.items():
            entries = sorted(self._ring.read(stream["index"]), key=lambda entry: entry.seq)
            # The operation that the GPU is held at may have been pushed out of the ring.
            overran = len(entries) == ring.DEPTH and entries[0].state == ring.QUEUED
            for entry in entries:
                name, size, dtype, detail = [*entry.signature.split("|"), "", "", ""][:4]
                note = handling.get((stream["index"], entry.seq))
                operation = Operation(
                    source=CALLS if holds in (*POINT_TO_POINT, "collective") else holds,
                    group=group,
                    seq=entry.seq,
                    name=name,
                    finished=entry.state in (ring.COMPLETED, ring.POSTED),
                    size=int(size) if size.isdigit() else None,
                    dtype=dtype,
                    detail=detail.strip(),
                    peer=peer,
                    failed=entry.state == ring.FAILED,
                    history=entry.history,
                    handling=_raised(note) if note else None,
                    queued=entry.state == ring.QUEUED and not overran,
                )
                yield entry.time, operation


def _raised(event: dict[str, Any]) -> Raised:
    culprits = event["culprits"]
    return from_json(Raised, event | {"culprits": None if culprits is None else tuple(culprits)})
