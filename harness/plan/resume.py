"""What a resumed run must have in common with the one that it continues."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from harness.errors import UsageError
from harness.model.records import Manifest, StackOnNode
from harness.paths import builtin_suites
from harness.plan.planner import Plan
from harness.plan.request import Request
from harness.redact import REDACTED

_START_ANEW = "Undo the change, or start a new run without --resume."


def fingerprint(request: Request, plan: Plan) -> dict[str, str]:
    """Each key completes the sentence "... changed"."""
    files = {builtin_suites() / case.file for case in plan.cases if case.file}
    sources = sorted(files or filter(Path.is_file, plan.files), key=lambda p: p.name)
    parts = {
        "the cases": [replace(case, file=Path(case.file).name) for case in plan.cases],
        "the suites' code": [source.read_bytes() for source in sources],
        "the stacks": plan.stacks,
        "the options": (request.profile, request.repeat, request.seed, request.trace),
    }
    return {
        name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()
    }


def resumed_request(manifest: Manifest, typed: Request) -> Request:
    """The saved request, with the options that were typed again in place of its own."""
    saved, default = Request.from_json(manifest.request), Request()
    retyped = typed.targets or typed.script
    if retyped and (typed.targets, typed.script) != (saved.targets, saved.script):
        return typed
    cluster = {k: v for k, v in vars(typed.cluster).items() if v != getattr(default.cluster, k)}
    changed = {k: v for k, v in vars(typed).items() if v != getattr(default, k)}
    changed["cluster"] = replace(saved.cluster, **cluster)
    changed["parameters"] = saved.parameters | typed.parameters
    if retyped:
        changed["directory"] = typed.directory
    return replace(saved, **changed)


def secrets_to_retype(request: Request) -> list[str]:
    """A command, and its words that lost a secret when the request was saved. Often empty."""
    if request.script and any(REDACTED in word for word in request.job_words()):
        return ["exec", *request.job_words()]
    options = [("-p", f"{name}={','.join(texts)}") for name, texts in request.parameters.items()]
    options.append(("-k", request.expression or ""))
    words = [word for option in options if REDACTED in option[1] for word in option]
    return ["run", *words] if words else []


def check_same_plan(manifest: Manifest, now: Mapping[str, str], backend: str) -> None:
    changed = [name for name, digest in manifest.fingerprint.items() if now.get(name) != digest]
    if backend != manifest.backend:
        changed.append("the backend")
    if changed:
        raise UsageError(f"can't resume: {' and '.join(changed)} changed. {_START_ANEW}")


def check_same_libraries(earlier: list[StackOnNode], rows: list[StackOnNode]) -> None:
    """An environment can be upgraded under an unchanged matrix file."""
    for row in rows:
        for old in (old for old in earlier if old.stack == row.stack):
            for name in old.versions.keys() & row.versions.keys():
                # Nodes may differ in their drivers, but none may differ from itself.
                comparable = name != "driver" or old.host == row.host
                if comparable and old.versions[name] != row.versions[name]:
                    raise UsageError(
                        f"can't resume: stack {row.stack} changed, from {name} "
                        f"{old.versions[name]} to {row.versions[name]}. {_START_ANEW}"
                    )
