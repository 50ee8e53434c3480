"""What is to be run: cases, and the stacks that they run on."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from harness.model.causes import Cause
from harness.model.launchers import Launcher


@dataclass(frozen=True)
class Case:
    id: str
    suite: str
    file: str  # an absolute path on the driver, or a built-in suite's bare file name
    function: str | None  # None for a script
    ranks: int
    nodes: int | None = None  # None: as few as hold the ranks
    params: dict[str, Any] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    timeout: float | None = None
    start: Launcher = Launcher.FORK
    device_id: bool = False
    arguments: list[str] = field(default_factory=list)  # a script's
    skip: str | None = None  # why it can't run with the options given
    # Later fields stay out of the repr, whose hash --resume holds against a released run's.
    #: Whether its ranks may run other cases too. None leaves that to the run.
    reuse: bool | None = field(default=None, repr=False)
    #: With no `file`: a command's first word, or else the module that is run as a script.
    program: str = field(default="", repr=False)
    #: For a command: `ranks` was asked for, and is not just all that its nodes hold.
    sized: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", Launcher(self.start))  # JSON has only its name


def case_id(name: str, point: dict[str, Any]) -> str:
    return f"{name}[{','.join(f'{axis}={value}' for axis, value in point.items())}]"


@dataclass(frozen=True)
class Stack:
    name: str = "current"
    python: str | None = None  # a version, or an interpreter on the nodes; None for Ray's own
    env: dict[str, str] = field(default_factory=dict)
    torch: str | None = None
    cuda: str | None = None
    nccl: str | None = None  # a version, or a path to the library
    transformer_engine: str | None = None
    pip: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Interpreter:
    """How to start a stack's processes on one node."""

    python: str
    env: dict[str, str] = field(default_factory=dict)  # the stack's own, and any that it takes


class StackError(Exception):
    """A stack can't be used on this node. The message says why."""

    def __init__(self, message: str, cause: Cause = Cause.BUILD_FAILURE) -> None:
        super().__init__(message)
        self.cause = cause


def is_version(text: str | None) -> bool:
    """Whether a stack's `python` or `nccl` is a version rather than a file."""
    return bool(text and re.fullmatch(r"\d+(\.\d+){1,2}", text))
