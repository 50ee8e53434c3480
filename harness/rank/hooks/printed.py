"""Reads the numbers that --metric names from what a rank prints."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping

from harness.model.learning import Curve
from harness.rank.hooks.thinning import Thinned

_LONGEST_LINE = 10_000
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?\b(?:nan|inf)\b",
    re.IGNORECASE,
)


class Printed:
    """A curve's steps count the matches, since a job may print at any interval."""

    def __init__(self, patterns: Mapping[str, str], changed: Callable[[], None]) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._changed = changed
        self._series = {name: Thinned() for name in patterns}
        self._counts: Counter[str] = Counter()
        self._unfinished: dict[str, str] = {}

    def written(self, stream: str, text: str) -> None:
        *lines, rest = re.split(r"[\r\n]", self._unfinished.get(stream, "") + text)
        self._unfinished[stream] = rest[-_LONGEST_LINE:]
        for line in filter(None, lines):
            line = _COLOUR.sub("", line[:_LONGEST_LINE])
            for name, pattern in self._patterns.items():
                for match in pattern.finditer(line):
                    self._record(name, match[(match.lastindex and 1) or 0])

    def end(self) -> None:
        for stream in list(self._unfinished):
            self.written(stream, "\n")

    def curves(self) -> dict[str, Curve]:
        return {name: series.curve() for name, series in self._series.items() if self._counts[name]}

    def _record(self, name: str, text: str | None) -> None:
        if numbers := _NUMBER.findall(text or ""):
            value = float(numbers[-1].replace(",", ""))
            self._counts[name] += 1
            self._series[name].add(self._counts[name], value if math.isfinite(value) else math.nan)
            self._changed()
