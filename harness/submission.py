"""Runs a rankcheck command as a Ray job, and brings its run directory home."""

from __future__ import annotations

import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.cluster.jobs import JobServer, JobState, ServerError, named_path, write_archive
from harness.errors import UsageError
from harness.model.vocabulary import ExitStatus
from harness.plan.request import program
from harness.redact import Redactor
from harness.results import store
from harness.results.destination import new_run_directory
from harness.results.storage import is_url
from harness.text import printable

_RAY_PREAMBLE = re.compile(r"Running entrypoint for job |\S+ \S+\s+INFO job_manager\.py")
_JOBS_FOLDER = re.compile(r"/\S+?/logs/rankcheck/[^/\s]+(?=/)")


class Submission:
    """The job's log goes to stdout, and everything else to stderr."""

    def __init__(self, address: str, out: str | None) -> None:
        if out is not None and is_url(out):
            raise UsageError(
                "submit's own --out is a directory on this machine. Give a storage URL to the "
                "command instead: rankcheck submit ... -- run --out URL"
            )
        self._address = address
        self._out = Path(out).expanduser() if out else new_run_directory(None)
        self._redactor = Redactor()

    def send(self, command: Sequence[str], python: str, wait: bool) -> int:
        folder = Path.cwd()
        self._redactor = Redactor(commands=[command])
        if not any(_same(named_path(word, folder)[1], self._out) for word in command):
            store.check_unused(self._out)
        server = JobServer(self._address)
        with tempfile.TemporaryDirectory(prefix="rankcheck-job-") as scratch:
            archive = Path(scratch, "job.zip")
            entrypoint = write_archive(archive, folder, command, python)
            try:
                job_id = server.submit(entrypoint, archive)
            except ServerError as error:
                raise UsageError(f"{self._address} did not take the job: {error}") from error
        self._say(f"job {job_id}; collect it at any time with: {self._collecting(job_id)}")
        if not wait:
            print(job_id)
            return ExitStatus.PASSED
        return self._see_out(server, job_id, expect_run=command[0] in ("run", "exec"))

    def collect(self, job_id: str) -> int:
        if not (self._out / store.MANIFEST).exists():
            store.check_unused(self._out)
        server = JobServer(self._address)
        try:
            server.check_known(job_id)
        except ServerError as error:
            raise UsageError(f"{self._address} did not list its jobs: {error}") from error
        return self._see_out(server, job_id, expect_run=True)

    def _see_out(self, server: JobServer, job_id: str, expect_run: bool) -> int:
        try:
            state = server.follow(job_id, self._show)
            fetched = self._fetch(server, job_id, state)
        except KeyboardInterrupt:
            self._say(
                f"job {job_id} is still on the cluster.\n"
                f"Collect it: {self._collecting(job_id)}\n"
                f"Stop it:    ray job stop --address {self._address} {job_id}"
            )
            return ExitStatus.INCOMPLETE
        except (ServerError, OSError) as error:
            self._say(f"can't collect the job: {error}\nTry again: {self._collecting(job_id)}")
            return ExitStatus.INCOMPLETE
        status = exit_status(state)
        if state.stopped:
            self._say(f"job {job_id} was stopped")
        elif status != state.exit_code:
            self._say(f"job {job_id} did not finish: {state.message.partition(', last avail')[0]}")
        if fetched:
            self._say(f"results in {self._out}")
        elif expect_run:
            self._say(f"job {job_id} left no run directory")
            return status or ExitStatus.INCOMPLETE
        return status

    def _fetch(self, server: JobServer, job_id: str, state: JobState) -> bool:
        if state.node_id is None:
            return False
        with tempfile.TemporaryDirectory(prefix="rankcheck-job-") as scratch:
            if not server.download(job_id, state.node_id, Path(scratch)):
                return False
            _check_continues(Path(scratch), self._out)
            (self._out / store.VERDICT).unlink(missing_ok=True)
            for file in Path(scratch).rglob("*"):
                if file.is_file():
                    _put(file, self._out / file.relative_to(scratch))
        return True

    def _collecting(self, job_id: str) -> str:
        options = ["--address", self._address, "--out", str(self._out), "--collect", job_id]
        return shlex.join([*program(), "submit", *options])

    def _show(self, line: str) -> None:
        if _RAY_PREAMBLE.match(line):
            return
        line = _JOBS_FOLDER.sub(lambda _: str(self._out), line)
        print(printable(self._redactor.text(line)), flush=True)

    def _say(self, text: str) -> None:
        print(printable(self._redactor.text(text)), file=sys.stderr, flush=True)


def exit_status(state: JobState) -> int:
    """The command's own. Ray calls a stopped job a success, and a signal is no verdict."""
    if state.stopped or state.exit_code is None or state.exit_code not in tuple(ExitStatus):
        return ExitStatus.INCOMPLETE
    return state.exit_code


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False


def _put(file: Path, target: Path) -> None:
    """An earlier copy stays whole until the new one is."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    shutil.copyfile(file, partial)
    partial.replace(target)


def _check_continues(fetched: Path, out: Path) -> None:
    """Only a later state of the same run may replace what is there."""
    if not (out / store.MANIFEST).exists():
        return

    def journal(run: Path) -> bytes:
        text = (run / store.ATTEMPTS).read_bytes() if (run / store.ATTEMPTS).exists() else b""
        return text[: text.rfind(b"\n") + 1]

    same_run = store.read_manifest(fetched).id == store.read_manifest(out).id
    if not same_run or not journal(fetched).startswith(journal(out)):
        raise UsageError(
            f"{out} holds results that this job doesn't have. Collect it with another --out."
        )
