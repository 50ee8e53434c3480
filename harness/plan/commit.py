"""The version of the user's own code."""

from __future__ import annotations

import subprocess

_GIT_SECONDS = 10


def commit_of(directory: str) -> str | None:
    """The whole hash, with `-dirty` if a tracked file differs. None outside a git checkout."""
    command = ["git", "describe", "--always", "--dirty", "--no-abbrev", "--exclude=*"]
    try:
        git = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return git.stdout.strip() or None
