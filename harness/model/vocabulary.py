"""The words that results are made of. Each is also the string that files and tables hold."""

from __future__ import annotations

from enum import Enum, IntEnum


class Word(str, Enum):
    """Prints, compares and hashes as its string. (Python 3.10 has no StrEnum.)"""

    __str__ = str.__str__
    __repr__ = str.__repr__
    __format__ = str.__format__  # type: ignore[assignment]


class Status(Word):
    """How a launch ended, or a whole run, which is never skipped."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    INCOMPLETE = "incomplete"


class Failure(Word):
    WRONG_RESULT = "wrong-result"
    EXCEPTION = "exception"
    CRASH = "crash"
    HANG = "hang"


class Phase(Word):
    """The phases that every rank has. A suite may name more, so a phase may be any string."""

    LAUNCH = "launch"
    IMPORT = "import"
    INIT = "init"
    RUN = "run"
    TEARDOWN = "teardown"


class Ending(Word):
    """Why a node stopped watching a case."""

    EXIT = "exit"
    STALL = "stall"
    TIMEOUT = "timeout"
    CANCEL = "cancel"  # or the job is still running, under `watch`


class Backend(Word):
    NCCL = "nccl"
    GLOO = "gloo"


class ExitStatus(IntEnum):
    PASSED = 0
    FAILED = 1
    MISUSE = 2
    INCOMPLETE = 3


class CaseStatus(Word):
    """How a case ended on one stack, with its launches taken together."""

    PASSED = "passed"
    FAILED = "failed"
    FLAKY = "flaky"
    SKIPPED = "skipped"
    INCOMPLETE = "incomplete"
    ABSENT = "absent"  # the other side of a comparison has the case, and this one doesn't


class ChangeVerdict(Word):
    """What a comparison makes of a case or a metric, the gravest first."""

    NEW_FAILURE = "new-failure"
    SLOWER = "slower"
    FLAKY = "flaky"
    MISSING = "missing"
    STILL_FAILING = "still-failing"
    DRIFT = "drift"
    FIXED = "fixed"
    FASTER = "faster"
    INCONCLUSIVE = "inconclusive"
    SAME = "same"
