"""Finds the suite files that a command line names, and asks an interpreter what they declare."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.diagnosis.wording import exit_named
from harness.errors import UsageError, unknown
from harness.model.specs import Interpreter, Stack, StackError
from harness.paths import START_SCRIPT, builtin_suites
from harness.stacks.prepare import is_built, prepare

_IMPORT_SECONDS = 300

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class SuiteFile:
    name: str
    path: Path
    builtin: bool


@dataclass(frozen=True)
class Declared:
    """One function's grid."""

    profiles: dict[str, Axes]
    sample: bool
    together: list[str]


def find_suites(targets: Sequence[str]) -> list[SuiteFile]:
    """Built-in suites by name, users' files, and folders of them. By default, every built-in."""
    builtin = {
        path.stem: SuiteFile(path.stem, path, True) for path in _modules_in(builtin_suites())
    }
    found: dict[Path, SuiteFile] = {}
    for target in targets or builtin:
        for suite in [builtin[target]] if target in builtin else _users(target, builtin):
            found.setdefault(suite.path, suite)
    return list(found.values())


def _users(target: str, builtin: dict[str, SuiteFile]) -> list[SuiteFile]:
    path = Path(os.path.abspath(os.path.expanduser(target)))
    if path.is_file():
        if path.suffix in (".yaml", ".yml"):
            raise UsageError(f"{target} is not a suite. To use a matrix file: --matrix {target}")
        return [SuiteFile(path.stem, path, False)]
    if path.is_dir():
        # Importing the helpers and training scripts that lie beside suites could run them.
        files = [file for file in _modules_in(path) if b"harness" in file.read_bytes()]
        if not files:
            raise UsageError(f"{target} holds no file that imports `harness`, so it has no suite.")
        return [SuiteFile(file.stem, file, False) for file in files]
    if "[" in target:
        raise UsageError(f"{target} looks like a case id. To select one: -k '{target}'")
    if target.endswith(".py") or os.sep in target:
        beside = [file.name for file in _modules_in(path.parent)]
        raise UsageError(f"{target} does not exist: {unknown('file', path.name, beside)}")
    raise UsageError(unknown("suite", target, builtin))


def _modules_in(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.py") if not path.name.startswith(("_", ".")))


class Collector:
    def __init__(self, interpreter: Interpreter) -> None:
        #: By file and function.
        self.declared: dict[Path, dict[str, Declared]] = {}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_IMPORT_SECONDS)
        self._answers = self._socket.makefile()
        with theirs:
            self._process = subprocess.Popen(
                [interpreter.python, START_SCRIPT, "collect", str(theirs.fileno())],
                env=os.environ | interpreter.env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )

    def read(self, suites: Sequence[SuiteFile]) -> None:
        for suite in suites:
            grids = self._ask(suite.path, None)
            self.declared[suite.path] = {name: Declared(**grid) for name, grid in grids.items()}
            if not self.declared[suite.path]:
                raise UsageError(
                    f"{suite.path} declares no case. Decorate a function with @suite(...), or "
                    "run an ordinary torchrun script with `rankcheck exec`."
                )

    def points(self, file: Path, function: str, axes: Axes) -> list[dict[str, Any]]:
        return self._ask(file, {"function": function, "axes": axes})

    def allowed(self, file: Path, function: str, axes: Axes) -> str:
        """Which points `where` keeps, as a 0 or 1 for each: far cheaper than `points`."""
        return self._ask(file, {"function": function, "axes": axes, "brief": True})

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for resource in (self._answers, self._socket, self._output):
            resource.close()

    def _ask(self, file: Path, question: object) -> Any:
        try:
            self._socket.sendall(json.dumps([str(file), question]).encode() + b"\n")
            line = self._answers.readline()
        except TimeoutError:
            raise UsageError(
                f"{file} is still importing after {_IMPORT_SECONDS} s. "
                "Move its work into a @suite function."
            ) from None
        except OSError:
            line = ""
        if not line:
            ending = exit_named(self._process.wait())
            self._output.seek(0)
            last_words = self._output.read()[-1500:].decode(errors="replace").strip()
            raise UsageError(f"{file} doesn't import: Python {ending}.\n{last_words}".strip())
        reply = json.loads(line)
        if error := reply.get("error"):
            where = f" (at {error['where']})" if str(file.parent) in error["where"] else ""
            problem = "doesn't import" if question is None else "has a grid that can't be expanded"
            raise UsageError(f"{file} {problem}: {error['type']}: {error['message']}{where}")
        return reply["answer"]


@contextlib.contextmanager
def collecting(
    suites: Sequence[SuiteFile], baseline: Stack, say: Callable[[str], None]
) -> Iterator[Collector]:
    """Import the files here, with the first interpreter that can."""
    failure = None
    for interpreter in _candidates(baseline, say):
        with contextlib.closing(Collector(interpreter)) as collector:
            try:
                collector.read(suites)
            except UsageError as error:
                failure = failure or error
                continue
            yield collector
            return
    assert failure is not None
    raise failure


def _candidates(baseline: Stack, say: Callable[[str], None]) -> Iterator[Interpreter]:
    """The baseline may exist only on the nodes, be broken, or be gigabytes to build here."""
    own = Interpreter(sys.executable)
    if is_built(baseline):
        yield own
    with contextlib.suppress(StackError):
        if (interpreter := prepare(baseline, [], say)) != own:
            yield interpreter
    if not is_built(baseline):
        yield own
