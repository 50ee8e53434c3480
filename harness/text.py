"""Small things that every part does to text before someone reads it."""

from __future__ import annotations

import re

_ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
# What XML forbids, what a terminal obeys, and what reorders the text around it.
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def plural(count: int, noun: str) -> str:
    """1 node, 1,024 nodes, 2 launches"""
    ending = "es" if noun.endswith(("s", "x", "ch", "sh")) else "s"
    return f"{count:,} {noun}{ending * (count != 1)}"


def printable(text: str) -> str:
    """Text without colour codes or control characters."""
    text = _ESCAPE_CODE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL.sub("\ufffd", text)


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."
