"""The agent's side of the fork servers: starting them, and asking them for processes."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.model.evidence import LauncherEvidence, Readiness
from harness.model.vocabulary import Phase
from harness.node.activity import Activity
from harness.paths import START_SCRIPT
from harness.rank.capped_log import read_log
from harness.rank.journal import LOG_FILE
from harness.rank.keeper import read_process
from harness.rank.server import TASK_FILE

_LONGEST_IMPORT_SECONDS = 900


class Kept:
    """A process under a keeper. Releasing it kills it and all its descendants."""

    def __init__(self, directory: Path, lifeline: socket.socket) -> None:
        self.directory = directory
        self.lifeline = lifeline

    def release(self) -> None:
        self.lifeline.shutdown(socket.SHUT_WR)

    def gone(self, timeout: float = 0) -> bool:
        return bool(readable([self.lifeline], timeout))

    def close(self) -> None:
        self.lifeline.close()


def readable(sockets: Sequence[socket.socket], timeout: float) -> list[int]:
    poller = select.poll()
    for candidate in sockets:
        poller.register(candidate, select.POLLIN)
    return [fd for fd, _ in poller.poll(max(timeout, 0) * 1000)]


class ForkServer:
    """A server that is ready, or the reason why it isn't."""

    def __init__(self, requests: socket.socket, process: Kept | subprocess.Popen[bytes]) -> None:
        self.readiness = Readiness()
        self.forkable = False
        self._requests = requests
        self._process = process

    def spawn(
        self, directory: Path, task: Mapping[str, Any], descriptor: int | None = None
    ) -> Kept:
        directory.mkdir(exist_ok=True)
        (directory / TASK_FILE).write_text(json.dumps(task))
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno()] + ([] if descriptor is None else [descriptor])
            socket.send_fds(self._requests, [os.fsencode(directory)], descriptors)
        return Kept(directory, ours)

    def died(self) -> bool:
        """Whether a server that was ready has since been killed."""
        return self.readiness.ready and bool(readable([self._requests], 0))

    def await_ready(self, directory: Path, name: str, host: str, patience: float) -> None:
        activity = Activity()
        started = active = time.monotonic()
        exit_code = None
        while not readable([self._requests], 1):
            now = time.monotonic()
            if activity.busy(self._status(directory).get("pid")):
                active = now
            if now - active > patience or now - started > _LONGEST_IMPORT_SECONDS:
                break
        else:
            if reply := self._requests.recv(4096):
                ready = json.loads(reply)
                self.readiness, self.forkable = Readiness(ready["missing"]), ready["forkable"]
                return
            exit_code = self._exit_code(directory)
        log = read_log(directory / LOG_FILE)
        self.readiness = Readiness(
            broken=LauncherEvidence(name, host, Phase.IMPORT, exit_code, log)
        )
        self.close()

    def close(self) -> None:
        self._requests.close()
        if isinstance(self._process, Kept):
            self._process.close()
        else:
            self._process.kill()
            self._process.wait()

    def _status(self, directory: Path) -> dict[str, Any]:
        return read_process(directory) if isinstance(self._process, Kept) else vars(self._process)

    def _exit_code(self, directory: Path) -> int:
        if isinstance(self._process, Kept):
            self._process.gone(timeout=10)
            return read_process(directory).get("exit_code", 1)
        return self._process.wait()


class StackServers:
    """One stack's servers on one node: a bare one, one with torch, and one for each `needs`."""

    def __init__(self, python: str, environment: dict[str, str], scratch: Path, host: str) -> None:
        self.python = python
        self.environment = environment
        self._scratch = scratch
        self._host = host
        self._servers: dict[tuple[str, ...], ForkServer] = {}
        self._locks: dict[tuple[str, ...], threading.Lock] = {}

    def get(self, imports: tuple[str, ...], patience: float) -> ForkServer:
        """`imports` is empty for the bare server, and otherwise starts with torch."""
        with self._locks.setdefault(imports, threading.Lock()):
            server = self._servers.get(imports)
            if server is not None and server.died():
                server.close()
                server = None
            if server is None:
                server = self._servers[imports] = self._start(imports, patience)
            return server

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def _start(self, imports: tuple[str, ...], patience: float) -> ForkServer:
        parent = None
        if imports:
            parent = self.get(imports[:1] if len(imports) > 1 else (), patience)
            if not parent.readiness.ready:
                return parent
            if not parent.forkable:
                parent = self.get((), patience)
        directory = Path(tempfile.mkdtemp(prefix="server-", dir=self._scratch))
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if parent is None:
                server = ForkServer(ours, self._execute(directory, theirs.fileno()))
            else:
                task = {"imports": imports}
                server = ForkServer(ours, parent.spawn(directory, task, theirs.fileno()))
        name = f"import {', '.join(imports[1:] or imports)}" if imports else self.python
        server.await_ready(directory, name, self._host, patience)
        return server

    def _execute(self, directory: Path, requests: int) -> subprocess.Popen[bytes]:
        with open(directory / LOG_FILE, "wb") as log:
            return subprocess.Popen(
                [self.python, START_SCRIPT, "server", str(requests)],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[requests],
            )
