"""A log that keeps its head and its tail, however much is written."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

HEAD_BYTES = 1 << 20
TAIL_BYTES = 1 << 19


class CappedLog:
    """Past the head, writes go to segments named by their offset. The last two are kept."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = 0
        self._limit = HEAD_BYTES
        self._segments: list[Path] = []
        self._fd = _create(path)

    def write(self, data: bytes) -> None:
        # A full disk or a removed directory must not stop the process from being supervised.
        with contextlib.suppress(OSError):
            if self._written >= self._limit:
                self._start_segment()
            self._written += os.write(self._fd, data)

    def _start_segment(self) -> None:
        segment = self._path.with_name(f"{self._path.name}.{self._written}")
        previous, self._fd = self._fd, _create(segment)
        os.close(previous)
        self._limit = self._written + TAIL_BYTES
        self._segments.append(segment)
        if len(self._segments) > 2:
            self._segments.pop(0).unlink()


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)


def read_log(path: Path) -> str:
    """The head and tail of a CappedLog, or of a plain file of any size."""
    pieces = []
    with contextlib.suppress(OSError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= HEAD_BYTES + TAIL_BYTES:
            pieces.append((0, file.read()))
        else:
            pieces.append((0, file.read(HEAD_BYTES)))
            pieces.append((file.seek(size - TAIL_BYTES), file.read(TAIL_BYTES)))
    for segment in _segments(path):
        with contextlib.suppress(OSError):
            pieces.append((int(segment.suffix[1:]), segment.read_bytes()))
    content, position = b"", 0
    for offset, data in sorted(pieces):
        if offset > position:
            content += f"\n[rankcheck: {offset - position:,} bytes left out]\n".encode()
        content += data
        position = offset + len(data)
    return content.decode(errors="replace")


def read_since(path: Path, offset: int, most: int) -> tuple[bytes, int]:
    """The last bytes of a CappedLog after `offset`, as far back as they are whole, and its end."""
    starts = {int(segment.suffix[1:]): segment for segment in _segments(path)} | {0: path}
    data, end = b"", None
    for start in sorted(starts, reverse=True):
        with contextlib.suppress(OSError), open(starts[start], "rb") as file:
            stop = start + os.fstat(file.fileno()).st_size
            end = stop if end is None else end
            first = max(start, offset, end - most)
            if stop != end - len(data) or first >= stop:
                continue
            data = os.pread(file.fileno(), stop - first, first - start) + data
    return data, max(end or 0, offset)


def append_capped(path: Path, data: bytes) -> None:
    """Add to a plain file that people follow. Now and then it loses its middle."""
    with open(path, "ab") as file:
        file.write(data)
        size = file.tell()
    if size > 4 * HEAD_BYTES:
        whole, partial = path.read_bytes(), path.with_name(f".{path.name}.partial")
        head, tail = whole[:HEAD_BYTES], whole[-HEAD_BYTES:].partition(b"\n")[2]
        partial.write_bytes(head + b"\n[rankcheck: output left out]\n" + tail)
        partial.replace(path)


def _segments(path: Path) -> Iterator[Path]:
    return path.parent.glob(f"{path.name}.[0-9]*")
