"""Everything that a run does on one node. Its methods are called from several threads."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from harness.model.evidence import NodePulse, NodeReport, Readiness
from harness.model.launchers import Launcher
from harness.model.orders import NodeSetup, Order
from harness.model.specs import Case, Stack, StackError
from harness.model.vocabulary import Backend
from harness.node import variables
from harness.node.bundle import Unpacked
from harness.node.inspection import HostFacts, inspect_host
from harness.node.janitor import Janitor
from harness.node.launch import Launch
from harness.node.servers import StackServers
from harness.redact import Redactor
from harness.stacks.packages import packages_of
from harness.stacks.prepare import prepare

_GUARD_SECONDS = 0.05

Message = TypeVar("Message")


class NodeAgent:
    def __init__(self, scratch: Path, setup: NodeSetup, spare_memory: Callable[[], float]) -> None:
        """`spare_memory` gives the bytes that ranks may still take."""
        self._scratch = scratch
        self._setup = setup
        self._spare_memory = spare_memory
        self._janitor = Janitor(scratch)
        self._files = Unpacked(scratch, setup.directory)
        os.environ.update(setup.environment)
        self._environment = variables.inherited()
        self._stacks: dict[str, StackServers | StackError] = {}
        self._added: dict[str, dict[str, str]] = {}
        self._redactors: dict[str, Redactor] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._listeners: dict[str, socket.socket] = {}
        self._launches: dict[str, Launch] = {}
        self._news: deque[str] = deque()
        self._cpu = _cpu_model()
        self._closed = threading.Event()
        threading.Thread(target=self._guard, args=(os.getppid(),), daemon=True).start()

    def gpus(self) -> list[str]:
        return self._setup.gpus

    def inspect(self) -> HostFacts:
        return inspect_host()

    def news(self) -> list[str]:
        """Progress of stack builds since the last call. It also shows that the node answers."""
        return [self._news.popleft() for _ in range(len(self._news))]

    def warm(self, stack: Stack, backend: Backend, case: Case, patience: float) -> Readiness:
        """Build the stack and import what the case needs, unless that is done."""
        servers = self._servers(stack, backend)
        if isinstance(servers, StackError):
            return Readiness(unbuilt=(servers.cause, str(servers)))
        readiness = servers.get(imports_of(case), patience).readiness
        return self._cleaned(readiness, stack)

    def listen(self, key: str) -> int:
        """Take a port for the case's rendezvous, on this node's Ray address alone."""
        address = self._setup.address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        self._listeners[key] = listener
        return listener.getsockname()[1]

    def start(self, order: Order, patience: float) -> None:
        case = order.case
        servers = self._servers(order.stack, order.backend)
        assert isinstance(servers, StackServers)
        server = servers.get(imports_of(case), patience)
        start = (
            Launcher.FRESH if case.start == Launcher.FORK and not server.forkable else case.start
        )
        if start != Launcher.FORK:
            server = servers.get((), patience)
        listener = self._listeners.pop(order.key, None)
        if listener and (case.function is None or start.is_program):
            listener.close()  # A script or a launcher opens the port itself.
            listener = None
        spec = asdict(replace(case, start=start)) | {
            "file": case.file and self._files.path(case.file),
            "program": self._files.argument(case.program),
            **asdict(order.settings),
            "arguments": [self._files.argument(argument) for argument in case.arguments],
            "company": [vars(c) | {"file": self._files.path(c.file)} for c in order.company],
            "backend": order.backend,
            "timeout": order.timeout,
            "agent": os.getpid(),
        }
        launch = Launch(order, self._setup, self._scratch / f"case-{order.key}", start)
        self._launches[order.key] = launch
        try:
            launch.start(server, servers, spec, self._files.directory, listener)
        finally:
            if listener:
                listener.close()

    def watch(self, key: str, seconds: float) -> NodePulse:
        launch = self._launches[key]
        pulse = launch.watch(seconds)
        return replace(pulse, output=self._output(launch))

    def freeze(self, key: str) -> list[str]:
        """Returns the last of a job's output."""
        launch = self._launches[key]
        launch.freeze()
        return self._output(launch, last=True)

    def finish(self, key: str) -> NodeReport:
        launch = self._launches.pop(key)
        order = launch.order
        added = self._added[_key(order.stack, order.backend)] | variables.sharing_variables(
            order, 0
        )
        report = replace(launch.finish(), added=added, cpu=self._cpu)
        if report.start == Launcher.COMMAND:
            report = replace(report, other_python=self._other_python(order, report))
        return replace(self._cleaned(report, order.stack), packages=packages_of(report.ranks))

    def abandon(self, key: str) -> None:
        if listener := self._listeners.pop(key, None):
            listener.close()
        if launch := self._launches.pop(key, None):
            launch.close()

    def close(self) -> None:
        self._closed.set()
        for key in list(self._launches):
            self.abandon(key)
        for servers in self._stacks.values():
            if isinstance(servers, StackServers):
                servers.close()
        self._janitor.close()

    def _servers(self, stack: Stack, backend: Backend) -> StackServers | StackError:
        key = _key(stack, backend)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._stacks:
                try:
                    interpreter = prepare(stack, self._setup.needs, self._news.append)
                except StackError as error:
                    self._stacks[key] = error
                    return error
                # As if the stack were activated: DeepSpeed looks for its ninja there.
                path = [
                    os.path.dirname(interpreter.python),
                    self._environment.get("PATH", os.defpath),
                ]
                environment = self._environment | {"PATH": os.pathsep.join(path)} | interpreter.env
                added = variables.stack_defaults(environment, backend, self._setup.address)
                self._added[key] = added | {
                    name: value for name, value in interpreter.env.items() if name not in stack.env
                }
                self._stacks[key] = StackServers(
                    interpreter.python, environment | added, self._scratch, self._setup.host
                )
            return self._stacks[key]

    def _other_python(self, order: Order, report: NodeReport) -> str | None:
        """A launch line may name an interpreter, or activate an environment, of its own."""
        servers = self._servers(order.stack, order.backend)
        assert isinstance(servers, StackServers)
        used = (rank.loaded.get("paths", {}).get("python") for rank in report.ranks)
        home = Path(servers.python).parent.resolve()
        return next((path for path in used if path and Path(path).parent.resolve() != home), None)

    def _output(self, launch: Launch, last: bool = False) -> list[str]:
        return [self._cleaned(text, launch.order.stack) for text in launch.output(last)]

    def _cleaned(self, message: Message, stack: Stack) -> Message:
        """Without the secrets that only this node knows, and with the user's own file names."""
        if (key := repr(stack.env)) not in self._redactors:
            self._redactors[key] = Redactor(stack.env)
        return self._redactors[key].data(message, then=self._files.as_named)

    def _guard(self, parent: int) -> None:
        """End the rank that is about to exhaust the memory, and all if our parent is killed."""
        had_room = False
        while not self._closed.wait(_GUARD_SECONDS):
            # Ray takes a dead parent that nobody reaps for a live one. The keepers do the rest.
            if os.getppid() != parent:
                os._exit(1)
            launches = list(self._launches.values())
            # A node that was full before the ranks grew is no fault of theirs.
            crossed, had_room = had_room, bool(launches) and self._spare_memory() > 0
            if crossed and not had_room and launches:
                held = [
                    (size, launch, rank) for launch in launches for size, rank in launch.memory()
                ]
                if held:
                    _, launch, rank = max(held, key=lambda entry: entry[0])
                    launch.kill_for_memory(rank)


def imports_of(case: Case) -> tuple[str, ...]:
    """What the case's server imports. A script that we start ourselves imports for itself."""
    needs = sorted({*case.needs, *case.start.method.needs} - {"torch"})
    return () if case.function is None and not needs else ("torch", *needs)


def _key(stack: Stack, backend: Backend) -> str:
    return repr((stack, backend))


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return ""
