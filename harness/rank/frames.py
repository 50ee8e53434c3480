"""Describes exceptions, and finds the user's own line among a stack's frames."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from harness.paths import builtin_suites
from harness.rank.outcome import WrongResult, as_ranks

Frame = tuple[str, int, str]  # file, line, function

_SUITES = f"{builtin_suites()}/"
# A built-in suite's lines are the case's own, wherever the package is installed.
_LIBRARY = re.compile(
    rf"^(?!{re.escape(_SUITES)})(?:<|.*/(?:(?:site|dist)-packages|lib/python\d[\d.]*|harness)/)"
)
_TESTING = re.compile(r"/(?:torch|numpy)/testing/|/harness/training/|/unittest/")
_TRAINING = re.compile(r"-packages/(?:torch|deepspeed)/")
_LONGEST_TEXT = 20_000


def own_line(innermost_first: Iterable[Frame]) -> str:
    frames = list(innermost_first)
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    own = own or [frame for frame in frames if "/harness/rank/" not in frame[0]] or frames
    return "{}:{} in {}".format(*own[0]) if own else ""


def describe_error(error: BaseException, phase: str) -> dict[str, Any]:
    """The fields of harness.model.evidence.Raised."""
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ][::-1]
    file = frames[0][0] if frames else ""
    # A library's own assertion is an error in it, not a finding about the numbers.
    check = isinstance(error, WrongResult) or (
        isinstance(error, AssertionError)
        and bool(_TESTING.search(file) or not _LIBRARY.search(file))
    )
    return {
        "type": type(error).__name__,
        "message": _message(error)[:_LONGEST_TEXT],
        "traceback": _format(error)[-_LONGEST_TEXT:],
        "where": own_line(frames),
        "function": frames[0][2] if frames else "",
        "phase": phase,
        "check": check,
        "culprits": as_ranks(getattr(error, "culprits", None))
        if isinstance(error, WrongResult)
        else None,
        "own": not _LIBRARY.search(file) and not file.startswith(_SUITES),
    }


def concerns_the_job(error: BaseException) -> bool:
    """Whether it came through the user's code or torch's, as a logger's or uploader's doesn't."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(_TRAINING.search(file) or not _LIBRARY.search(file) for file in files)


def print_error(error: BaseException) -> None:
    print(_format(error), end="", file=sys.stderr, flush=True)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception could not be printed>"


def _format(error: BaseException) -> str:
    """The traceback, from the first frame that is not the harness's."""
    start = error.__traceback__
    while start and start.tb_next and "/harness/rank/" in start.tb_frame.f_code.co_filename:
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start))
