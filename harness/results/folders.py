"""Finds the runs in folders, names them, and puts them in order."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from harness.errors import UsageError
from harness.model.records import Manifest
from harness.results import store

# As in nights/2026/12/25/gpu.
_DEEPEST = 5


@dataclass(frozen=True)
class Found:
    name: str  # the directory's own, with as many parents as tell it from the others
    path: Path
    manifest: Manifest
    started: datetime


def find_runs(sources: Iterable[str | os.PathLike[str]]) -> tuple[list[Found], list[str]]:
    """The runs, oldest first, and why others that a folder holds were left out."""
    given = [Path(os.path.abspath(os.path.expanduser(source))) for source in sources]
    for path in given:
        if not os.path.lexists(path):
            raise UsageError(f"{path} does not exist. Name run directories, or folders of them.")
    paths = [path for source in given for path in _run_directories(source, _DEEPEST)]
    runs: dict[tuple[str, str], list[Found]] = {}
    left_out = []
    # A link such as `latest`, or a copy such as `last-good`, gives way to the run itself.
    for path in sorted(paths, key=lambda path: (path.is_symlink(), _naturally(path))):
        try:
            manifest = store.read_manifest(path)
            found = Found(path.name, path, manifest, _start_of(manifest, path))
            namesakes = runs.setdefault((manifest.id, manifest.started), [])
            if not any(_same_results(path, other.path) for other in namesakes):
                namesakes.append(found)
        except (UsageError, OSError) as error:
            left_out.append(f"Left out: {error}")
    ordered = sorted(
        (run for namesakes in runs.values() for run in namesakes),
        key=lambda run: (run.started, _naturally(run.path)),
    )
    if not ordered:
        places = ", ".join(map(str, given[:3])) or "an empty list"
        reason = left_out[0] if left_out else f"A run is a directory with a {store.MANIFEST}."
        raise UsageError(f"there is no run in {places}. {reason}")
    return _named(ordered), list(dict.fromkeys(left_out))


def holds_runs(folder: str | os.PathLike[str]) -> bool:
    """Whether it is a folder of runs, rather than a run or anything else."""
    path = Path(folder).expanduser()
    return next(_run_directories(path, _DEEPEST), path) != path


def _run_directories(folder: Path, depth: int) -> Iterator[Path]:
    if any(os.path.exists(folder / name) for name in (store.MANIFEST, store.ATTEMPTS)):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK) and folder.is_dir():
        for inside in folder.iterdir():
            if not inside.name.startswith("."):
                yield from _run_directories(inside, depth - 1)


def _naturally(path: Path) -> list[str | int]:
    """run-9 before run-10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", str(path)))]


def _start_of(manifest: Manifest, path: Path) -> datetime:
    try:
        started = datetime.fromisoformat(manifest.started)
    except (TypeError, ValueError):
        raise UsageError(f"{path / store.MANIFEST} doesn't say when the run started.") from None
    return started if started.tzinfo else started.astimezone()


def _same_results(one: Path, other: Path) -> bool:
    if one.samefile(other):
        return True
    files = one / store.ATTEMPTS, other / store.ATTEMPTS
    return all(map(Path.exists, files)) and filecmp.cmp(*files, shallow=False)


def _named(runs: list[Found]) -> list[Found]:
    depth = 1
    while len({run.path.parts[-depth:] for run in runs}) < len(runs):
        depth += 1
    return [replace(run, name=os.path.join(*run.path.parts[-depth:])) for run in runs]
