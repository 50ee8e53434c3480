"""`harness.load` and `harness.run`. A suite file may import them, so they import little."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, overload

from harness.errors import UsageError
from harness.model.vocabulary import ExitStatus
from harness.paths import PACKAGE

if TYPE_CHECKING:
    from harness.results.tables import Run, Runs

Place = str | os.PathLike[str]

_FLAGS = {
    "k": "-k", "expression": "-k", "p": "-p", "parameters": "-p", "params": "-p",
    "stacks": "--stack", "tags": "--tag", "labels": "--label",
}  # fmt: skip
_WITH_COMMAS = ("--ranks", "--nodes", "--hosts", "--exclude")
# Not `-m harness`, which would prefer a harness.py in the user's directory.
_COMMAND = (
    "import sys; sys.path[0] = sys.argv.pop(1); import harness; del sys.path[0]; "
    "from harness.rank.linux import die_with; die_with(int(sys.argv.pop(1))); "
    "from harness.cli.app import main; main()"
)


@overload
def load(directory: Place) -> Run: ...  # type: ignore[overload-overlap]
@overload
def load(directory: Place | Iterable[Place], *more: Place) -> Runs: ...
def load(directory: Place | Iterable[Place], *more: Place) -> Run | Runs:
    """Read a run directory into its `cases`, `ranks`, `metrics` and `stacks` tables.

    Given a list of runs or a folder of them, each table holds them all, and begins with the
    columns `run` and `timestamp`.
    """
    from harness.comparison.compare import load as load_one
    from harness.results.folders import holds_runs
    from harness.results.tables import load_runs

    if not isinstance(directory, (str, os.PathLike)):
        return load_runs([*directory, *more])
    return load_runs([directory, *more]) if more or holds_runs(directory) else load_one(directory)


def run(*targets: Place | Iterable[Place], out: Place | None = None, **options: object) -> Run:
    """Do what `rankcheck run` does, and return the run, whatever its `verdict`.

    Each option is a flag's name: `run("zero", ranks=[2, 4], k="stage=3", p={"offload": False})`.
    It runs in a process of its own, so the caller's Ray, torch and signals are left alone.
    """
    from harness.results.destination import new_run_directory
    from harness.results.storage import is_url
    from harness.results.tables import load_run

    place = options.get("resume") or out or new_run_directory(None)
    if is_url(str(place)):
        raise UsageError(f"harness.run needs a directory on this machine, not {place}.")
    words = [
        os.fspath(item)
        for target in targets
        for item in ([target] if isinstance(target, (str, os.PathLike)) else target)
    ]
    words += [word for name, value in options.items() for word in _flags(name, value)]
    words += ["--out", str(out or place)]
    command = [sys.executable, "-c", _COMMAND, str(PACKAGE.parent), str(os.getpid()), "run", *words]
    status, last_lines = _relayed(command)
    if status == ExitStatus.MISUSE:
        raise UsageError(last_lines.rpartition("rankcheck: ")[2].rpartition("\nError: ")[2].strip())
    if not Path(str(place), "run.json").expanduser().exists():
        raise RuntimeError(f"rankcheck ended with status {status}, and no run:\n{last_lines}")
    return load_run(str(place))


def _flags(name: str, value: object) -> Iterator[str]:
    def spelt(item: object) -> str:
        return ",".join(map(str, item)) if isinstance(item, (list, tuple, range)) else str(item)

    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if isinstance(value, Mapping):
        value = [f"{key}={spelt(item)}" for key, item in value.items()]
    if value is True:
        yield flag
    elif value is False:
        yield from ["--isolate"] * (flag == "--reuse")
    elif isinstance(value, (list, tuple)) and flag not in _WITH_COMMAS:
        yield from (word for item in value for word in (flag, str(item)))
    elif value is not None:
        yield from (flag, spelt(value))


def _relayed(command: list[str]) -> tuple[int, str]:
    """Through `sys.stdout`, which is all that a notebook shows."""
    last_lines: deque[str] = deque(maxlen=50)
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        # A terminal's Ctrl+C would reach it twice, and the second cuts its clean-up short.
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                last_lines.append(line)
        except BaseException:
            process.send_signal(signal.SIGINT)
            print(process.communicate()[0], end="")
            raise
    return process.returncode, "".join(last_lines)
