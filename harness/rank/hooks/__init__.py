"""Looks inside a user's unchanged training job. Importing this package imports no torch."""

from __future__ import annotations

from pathlib import Path

from harness.model.learning import Hooks, Learning
from harness.rank.hooks.saved import write_learning


def install(directory: Path, hooks: Hooks) -> None:
    """Call it once in a rank's process, before the job starts."""
    write_learning(directory, Learning())
