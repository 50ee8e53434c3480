"""What `run`, `exec` and `list` were asked to do."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.diagnosis.known_bugs import is_likely_to_fail
from harness.model.launchers import Launcher
from harness.model.learning import Hooks
from harness.model.orders import ClusterOptions, Settings
from harness.model.records import from_json
from harness.model.specs import Case


@dataclass
class Request:
    targets: list[str] = field(default_factory=list)  # suites and files, as typed
    script: str | None = None
    arguments: list[str] = field(default_factory=list)
    launcher: str = "direct"
    matrix: str | None = None
    stacks: list[str] = field(default_factory=list)  # some of the matrix's, by name
    profile: str = "quick"
    expression: str | None = None
    parameters: dict[str, list[str]] = field(default_factory=dict)  # ranks and nodes too
    gpus_per_node: int | None = None
    repeat: int = 1
    seed: int = 0
    trace: bool = False
    exclusive: bool = False
    reuse: bool | None = None  # --reuse or --isolate
    strict: bool = False
    timeout: float | None = None
    stall: float = 30.0
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    directory: str = field(default_factory=os.getcwd)  # what relative paths start from
    budget: float | None = None  # under --repeat auto, the minutes for rounds beyond `repeat`
    tags: list[str] = field(default_factory=list)
    hooks: Hooks = field(default_factory=Hooks)
    module: bool = False  # `script` names a module; for a command, `launcher` says so
    env: list[str] = field(default_factory=list)  # NAME=VALUE, or NAME for the driver's own

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Request:
        cluster = from_json(ClusterOptions, dict(data.get("cluster", {})))
        hooks = from_json(Hooks, dict(data.get("hooks", {})))
        return from_json(cls, data | {"cluster": cluster, "hooks": hooks})

    @property
    def settings(self) -> Settings:
        hooks = replace(self.hooks, seed=self.seed)
        return Settings(self.stall, self.timeout, self.profile, self.seed, self.trace, hooks)

    @property
    def timed(self) -> bool:
        return self.repeat > 1 or self.profile == "bench"

    def reuses(self, case: Case) -> bool:
        """Whether the case may share its ranks. A timing or a trace needs a launch of its own."""
        if self.timed or self.trace or case.function is None or False in (self.reuse, case.reuse):
            return False
        if self.reuse or case.reuse:
            return True
        # A failure makes the cases that shared its ranks run again.
        return not (os.path.isabs(case.file) or self.exclusive or is_likely_to_fail(case.id))

    def job_words(self) -> list[str]:
        """What ends an `exec` command line."""
        words = [word for variable in self.env for word in ("--env", variable)]
        words += ["-m"] * self.module + ["--"] * (self.launcher == Launcher.COMMAND)
        return [*words, str(self.script), *self.arguments]

    def path(self, typed: str) -> str:
        """A file that the request names. A saved run's directory may have gone, as a job's does."""
        original = os.path.join(self.directory, os.path.expanduser(typed))
        return original if self.directory != os.getcwd() and os.path.exists(original) else typed


def program() -> list[str]:
    """How to start this rankcheck from the user's shell."""
    installed = shutil.which("rankcheck")
    if installed and os.path.dirname(installed) == os.path.dirname(sys.executable):
        return ["rankcheck"]
    nearby = os.path.relpath(sys.executable)
    return [sys.executable if nearby.startswith("..") else nearby, "-m", "harness"]


def rerun_command(request: Request, case: Case, stack: str, before: Sequence[Case] = ()) -> str:
    """A command line that runs just this case on this stack, in the ranks of those `before` it."""
    cases = [*before, case]
    options: list[tuple[str, object]] = [("--ranks", case.ranks), ("--nodes", case.nodes)]
    if request.script is None:
        # The id of a function that has a namesake in another file holds that file's name.
        names = (f"{own.function}{own.id[own.id.index('[') :]}" for own in cases)
        options.insert(0, ("-k", " or ".join(names)))
        options += [("--profile", None if request.profile == "quick" else request.profile)]
        options += [
            ("-p", f"{name}={','.join(dict.fromkeys(values))}")
            for name in request.parameters
            if (values := [str(own.params[name]) for own in cases if name in own.params])
        ]
    elif request.launcher == Launcher.COMMAND:
        options = options if case.sized else [("--nodes", case.nodes if case.nodes != 1 else None)]
    else:
        options += [("--launcher", None if request.launcher == "direct" else request.launcher)]
    cluster = request.cluster
    options += [
        ("--matrix", request.matrix),
        ("--stack", stack if request.matrix else None),
        ("--seed", request.seed or None),
        ("--stall", None if request.stall == Request.stall else f"{request.stall:g}"),
        ("--timeout", request.timeout and f"{request.timeout:g}"),
        ("--backend", cluster.backend),
        ("--address", cluster.address),
        ("--hosts", ",".join(cluster.hosts) or None),
        ("--exclude", ",".join(cluster.exclude) or None),
        *(("--label", f"{key}={value}") for key, value in cluster.labels.items()),
    ]
    words = [word for name, value in options if value is not None for word in (name, str(value))]
    words += ["--strict"] if request.strict and request.script is None else []
    words += ["--share-gpu"] if cluster.share_gpu else []
    words += request.hooks.words()
    if request.script is not None:
        return shlex.join([*program(), "exec", *words, *request.job_words()])
    return shlex.join(
        [
            *program(),
            "run",
            *dict.fromkeys(map(_target, cases)),
            *words,
            *["--reuse"] * bool(before),
        ]
    )


def _target(case: Case) -> str:
    if not os.path.isabs(case.file):
        return case.suite
    nearby = os.path.relpath(case.file)
    return case.file if nearby.startswith((".", "-")) else nearby
