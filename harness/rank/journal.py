"""A rank's journal: one JSON line per event, written at once so that it outlives the process."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.model.vocabulary import Phase

# In the directory of a rank, or of its case for the first.
SPEC_FILE = "spec.json"
STACKS_FILE = "stacks"
NCCL_LOG_FILE = "nccl.log"
TRACE_FILE = "trace.json"
EVENTS_FILE = "events.jsonl"
LOG_FILE = "log"
PROCESS_FILE = "process.json"

# Of each kind of event in a job that may run for weeks.
_MOST_BYTES = 2 << 20


def replace_json(path: Path, **fields: Any) -> None:
    """At once, so that a reader never sees half of it."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(fields))
    partial.replace(path)


class Journal:
    def __init__(self, directory: Path, quiet: bool = False) -> None:
        """A `quiet` one is bounded, and a full disk makes it lose events rather than raise."""
        self.directory = directory
        self._quiet = quiet
        self._written: Counter[str] = Counter()
        self.phase: str = Phase.LAUNCH
        self.rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        #: What must be brought up to date before a failed rank exits.
        self.at_failure: list[Callable[[], None]] = []
        self._fd = os.open(directory / EVENTS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, "time": time.time(), **fields}, default=str)
        rest = line.encode() + b"\n"
        self._written[kind] += len(rest)
        if self._quiet and self._written[kind] > _MOST_BYTES:
            return
        with contextlib.suppress(*[OSError] * self._quiet):
            while rest:  # A disk that fills up takes a part, and refuses only the next write.
                rest = rest[os.write(self._fd, rest) :]

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.write("phase", name=phase)
