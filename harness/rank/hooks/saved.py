"""The file in which a rank keeps what its hooks saw. Another process can read it at any time."""

from __future__ import annotations

import json
from pathlib import Path

from harness.model.learning import Learning

LEARNING_FILE = "learning.json"


def write_learning(directory: Path, learning: Learning) -> None:
    partial = directory / f"{LEARNING_FILE}.partial"
    partial.write_text(json.dumps(learning, default=vars, separators=(",", ":")))
    partial.replace(directory / LEARNING_FILE)


def read_learning(directory: Path) -> Learning | None:
    try:
        return Learning.from_json(json.loads((directory / LEARNING_FILE).read_bytes()))
    except (OSError, ValueError):
        return None


def steps_taken(directory: Path) -> int:
    """As of the last write. It reads only the file's first field."""
    try:
        with open(directory / LEARNING_FILE, "rb") as file:
            return int(file.read(32).partition(b":")[2].partition(b",")[0])
    except (OSError, ValueError):
        return 0
