"""Follows the logs of a user's job, for whoever shows them live."""

from __future__ import annotations

import time
from pathlib import Path

from harness.rank.capped_log import read_since

_MOST_BYTES = 2 << 20
_LONGEST_LINE = 1 << 16
_QUIET_SECONDS = 2.0


class Follower:
    """It hands on whole lines, so that ranks don't cut into each other and no secret is split."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = 0
        self._held = b""
        self._grew = time.monotonic()

    def read(self, last: bool = False) -> str:
        data, end = read_since(self._log, self._offset, _MOST_BYTES)
        if lost := end - self._offset - len(data):
            data = f"\n[rankcheck: {lost:,} bytes left out]\n".encode() + data.partition(b"\n")[2]
        if data:
            self._offset, self._grew = end, time.monotonic()
        data = self._held + data
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        data, self._held = data[:whole], data[whole:]
        quiet = time.monotonic() - self._grew > _QUIET_SECONDS
        if self._held and (last or quiet or len(self._held) > _LONGEST_LINE):
            data, self._held = data + self._held + b"\n", b""
        return data.decode(errors="replace")
