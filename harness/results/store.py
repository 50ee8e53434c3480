"""Writes and reads a run directory, which is whole at every moment of a run."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import UsageError
from harness.model.evidence import CaseEvidence
from harness.model.records import (
    FORMAT_VERSION,
    Attempt,
    Manifest,
    StackOnNode,
    Verdict,
    from_json,
)
from harness.model.vocabulary import ExitStatus, Status
from harness.rank.capped_log import append_capped
from harness.redact import Redactor
from harness.results.recording import evidence_json, merged

MANIFEST = "run.json"
ATTEMPTS = "cases.jsonl"
STACKS = "stacks.jsonl"
VERDICT = "verdict.json"
OUTPUT = "output.log"

Data = TypeVar("Data")


def slug(text: str) -> str:
    """A file name that stands for `text` alone, whatever characters it holds."""
    if re.fullmatch(r"\w[\w.-]{0,79}", text, re.ASCII):
        return text
    readable = re.sub(r"[^\w.]+", "-", text, flags=re.ASCII).strip("-.")[:80]
    return f"{readable}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"


def check_unused(path: Path) -> None:
    if (path / MANIFEST).exists():
        raise UsageError(
            f"{path} already holds a run. Choose another --out, or continue it with "
            f"--resume {path}."
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not an empty directory. Choose another --out.")


class RunWriter:
    """The one door into a run directory. Whatever passes through it loses its secrets."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        self.path = path
        self.stacks: dict[tuple[str, str], StackOnNode] = {}  # by stack and host
        #: Called after each write, with the folder of any evidence.
        self.changed: Callable[[str | None], None] = lambda folder: None
        self._redactor = redactor
        self._ids: dict[str, str] = {}
        self._namesakes: Counter[str] = Counter()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._attempts = os.open(path / ATTEMPTS, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise UsageError(f"can't write to {path}: {error.strerror}.") from error
        try:
            fcntl.flock(self._attempts, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UsageError(f"another run is still writing to {path}.") from None
        except OSError:
            pass  # Some network file systems have no locks.

    @classmethod
    def create(cls, path: Path, manifest: Manifest, redactor: Redactor | None = None) -> RunWriter:
        check_unused(path)
        writer = cls(path, redactor or Redactor())
        cases = [case | {"id": writer.case_id(case["id"])} for case in manifest.cases]
        writer.write_json(MANIFEST, replace(manifest, cases=cases))
        return writer

    @classmethod
    def reopen(cls, path: Path, manifest: Manifest, redactor: Redactor) -> RunWriter:
        """`manifest` is the one that a new run would have, with its cases in the same order."""
        writer = cls(path, redactor)
        for case, saved in zip(manifest.cases, read_manifest(path).cases, strict=True):
            writer._ids[case["id"]] = saved["id"]
        for journal in (path / ATTEMPTS, path / STACKS):
            if journal.exists():
                os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        (path / VERDICT).unlink(missing_ok=True)
        writer.stacks = {(row.stack, row.host): row for row in read_stacks(path)}
        return writer

    def redact(self, data: Data) -> Data:
        return self._redactor.data(data)

    def case_id(self, case: str) -> str:
        """As the directory has it. Cases that differ only in a secret stay apart."""
        if case not in self._ids:
            name = self.redact(case)
            self._namesakes[name] += 1
            count = self._namesakes[name]
            self._ids[case] = name if count == 1 else f"{name}#{count}"
        return self._ids[case]

    def add_evidence(
        self, case: str, stack: str, number: int, files: Mapping[str, str | CaseEvidence]
    ) -> str | None:
        """Save an attempt's files, and return their folder relative to the run."""
        if not files:
            return None
        folder = self._folder(case, stack, number)
        for name, content in files.items():
            content = self.redact(content)
            text = content if isinstance(content, str) else evidence_json(content)
            (self.path / folder / name).write_text(text, "utf-8", newline="")
        self.changed(folder)
        return folder

    def add_output(self, case: str, stack: str, number: int, text: str) -> None:
        """Of a job that is running, for `tail -F`."""
        folder = self._folder(case, stack, number)
        append_capped(self.path / folder / OUTPUT, self.redact(text).encode())

    def set_attempts(self, attempts: Iterable[Attempt]) -> None:
        """In place of all that there are. Only `watch` thinks better of a verdict."""
        self._replace(ATTEMPTS, b"".join(_line(self.redact(a)) for a in attempts).decode())

    def add_attempt(self, attempt: Attempt) -> Attempt:
        """Returns it as it was written."""
        written = replace(self.redact(attempt), case=self.case_id(attempt.case))
        line = _line(written)
        while line:
            line = line[os.write(self._attempts, line) :]
        os.fsync(self._attempts)
        self.changed(None)
        return written

    def add_stack(self, row: StackOnNode) -> None:
        """A later row for the same stack and host replaces an earlier one."""
        known = self.stacks.get((self.redact(row.stack), self.redact(row.host)))
        # Every launch brings the same packages, and cleaning them is slow.
        row = self.redact(replace(row, packages={}) if known and known.packages else row)
        row = self.stacks[row.stack, row.host] = merged(known, row) if known else row
        if row != known:
            with open(self.path / STACKS, "ab") as journal:
                journal.write(_line(row))

    def write_verdict(self, verdict: Verdict) -> None:
        # On a full disk the verdict is still printed, and is still the exit status.
        with contextlib.suppress(OSError):
            self.write_json(VERDICT, verdict)

    def write_json(self, name: str, data: object) -> None:
        self._replace(name, json.dumps(self.redact(data), indent=1, default=vars) + "\n")

    def write_text(self, name: str, text: str) -> None:
        self._replace(name, self.redact(text))

    def close(self) -> None:
        os.close(self._attempts)

    def _folder(self, case: str, stack: str, number: int) -> str:
        folder = f"evidence/{slug(self.redact(stack))}/{slug(self.case_id(case))}/{number}"
        (self.path / folder).mkdir(parents=True, exist_ok=True)
        return folder

    def _replace(self, name: str, text: str) -> None:
        """At once, so that a reader never sees half of the file."""
        partial = self.path / f".{name}.partial"
        partial.write_text(text, "utf-8")
        partial.replace(self.path / name)
        self.changed(None)


def read_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        inside = sorted(path.glob(f"*/{MANIFEST}")) if path.is_dir() else []
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"{path} is not a run directory: it has no {MANIFEST}.{hint}")
    try:
        data = json.loads((path / MANIFEST).read_bytes())
        if data["format"] > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {data['format']}, and this rankcheck reads up to "
                f"{FORMAT_VERSION}. Upgrade rankcheck."
            )
        return Manifest.from_json(data)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path / MANIFEST} is damaged: {error!r}.") from error


def read_attempts(path: Path) -> Iterator[Attempt]:
    """The attempts that ended, in order."""
    return _rows(path / ATTEMPTS, Attempt.from_json)


def read_stacks(path: Path) -> list[StackOnNode]:
    rows = _rows(path / STACKS, lambda row: from_json(StackOnNode, row))
    return list({(row.stack, row.host): row for row in rows}.values())


def read_verdict(path: Path) -> Verdict | None:
    """None while the run goes on, or if its driver was killed."""
    try:
        data = json.loads((path / VERDICT).read_bytes())
        words = {"status": Status(data["status"]), "exit_status": ExitStatus(data["exit_status"])}
        return from_json(Verdict, {"counts": {}} | data | words)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path / VERDICT} is damaged: {error!r}. Copy the run again, or delete that file to "
            "read the results without a verdict."
        ) from error


def _line(record: object) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"


def _rows(journal: Path, build: Callable[[dict[str, Any]], Data]) -> Iterator[Data]:
    if not journal.exists():
        return
    with open(journal, "rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield build(json.loads(line))
            except (ValueError, TypeError, AttributeError) as error:
                # A last line without its end is a write in progress, or one that was cut off.
                if line.endswith(b"\n"):
                    raise UsageError(f"{journal} is damaged at line {number}: {error}.") from error
