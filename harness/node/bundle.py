"""The archive that carries this package and users' files to nodes with no shared file system."""

from __future__ import annotations

import filecmp
import io
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.paths import PACKAGE, builtin_suites, in_ray_cache

# In the archive: `code/harness/`, and `files/` followed by a file's absolute path on the driver.
_CODE, _FILES = "code", "files"
_SOURCES = {".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt", ".jinja", ".sh"}
_LARGEST_NEIGHBOUR = 2 << 20
_LARGEST_BUNDLE = 100 << 20
_DEEPEST = 8


def pack(files: Iterable[Path], arguments: Iterable[str] = ()) -> bytes:
    """The package, each file with the modules beside it, and small files that arguments name."""
    travelling = set()
    for file in files:
        travelling |= {*_neighbours(file if file.is_dir() else file.parent, _DEEPEST)}
        travelling |= set() if file.is_dir() else {file}
    travelling |= {path for path in map(_named_file, arguments) if path}
    size = sum(path.stat().st_size for path in travelling)
    if size > _LARGEST_BUNDLE:
        raise UsageError(
            f"the files beside {', '.join(map(str, files))} come to {size >> 20} MiB, and at most "
            f"{_LARGEST_BUNDLE >> 20} MiB are sent to the nodes. Move it to a folder of its own."
        )
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in PACKAGE.rglob("*"):
            if path.is_file() and not {"__pycache__", "builtin_suites"} & {*_inside(path).parts}:
                archive.write(path, f"{_CODE}/harness/{_inside(path)}")
        for path in builtin_suites().glob("*.py"):
            archive.write(path, f"{_CODE}/harness/builtin_suites/{path.name}")
        for path in travelling:
            archive.write(path, f"{_FILES}{path}")
    return content.getvalue()


def _inside(path: Path) -> Path:
    return path.relative_to(PACKAGE)


def _small(path: Path) -> bool:
    readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return readable and path.stat().st_size <= _LARGEST_NEIGHBOUR


def _neighbours(directory: Path, depth: int) -> Iterator[Path]:
    """Sources and settings here, and in the folders below that hold modules."""
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.suffix in _SOURCES and _small(path):
            yield path
        elif depth and _holds_modules(path):
            yield from _neighbours(path, depth - 1)


def _holds_modules(path: Path) -> bool:
    if not path.name.isidentifier() or path == PACKAGE or not os.access(path, os.R_OK | os.X_OK):
        return False
    is_environment = path.is_dir() and any(
        (path / x).exists() for x in ("pyvenv.cfg", "conda-meta")
    )
    return not is_environment and (any(path.glob("*.py")) or any(path.glob("*/__init__.py")))


def _named_file(argument: str) -> Path | None:
    path = Path(os.path.abspath(argument.rpartition("=")[2]))
    return path if _small(path) else None


class Unpacked:
    """The archive on a node. Users' files are used in place where the node has the same ones."""

    def __init__(self, scratch: Path, directory: str | None) -> None:
        self._scratch = scratch
        self._suites = f"{builtin_suites()}/"
        self._upload = f"{directory}/" if directory and in_ray_cache(Path(directory)) else ""
        copies = scratch / _FILES
        for script in copies.rglob("*.sh"):  # Unpacking loses the mode.
            script.chmod(0o700)
        self._in_place = all(
            _same(copy, Path("/", copy.relative_to(copies)))
            for copy in copies.rglob("*")
            if copy.is_file()
        )
        if directory and self._in_place and os.access(directory, os.X_OK):
            self.directory = directory
        else:
            self.directory = f"{copies}{directory or ''}"
            os.makedirs(self.directory, exist_ok=True)

    def path(self, file: str) -> str:
        if not os.path.isabs(file):
            return str(builtin_suites() / file)
        return file if self._in_place else f"{self._scratch / _FILES}{file}"

    def argument(self, argument: str) -> str:
        """A script's argument, pointing at the copy if it names a file that had to travel."""
        option, equals, value = argument.rpartition("=")
        if os.path.isabs(value) and os.path.isfile(self.path(value)):
            return option + equals + self.path(value)
        return argument

    def as_named(self, text: str) -> str:
        """Text with the copies' paths as the user knows them."""
        text = text.replace(self._suites, "suites/").replace(f"{PACKAGE}/", "harness/")
        return text.replace(f"{self._scratch}/{_FILES}", "").replace(self._upload, "")


def _same(copy: Path, original: Path) -> bool:
    try:
        return filecmp.cmp(copy, original, shallow=False)
    except OSError:
        return False
