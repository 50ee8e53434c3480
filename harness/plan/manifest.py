"""What a run sets out to do, as its directory records it."""

from __future__ import annotations

import secrets
import sys
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

import harness
from harness.model.records import Manifest
from harness.model.vocabulary import Backend
from harness.plan import resume
from harness.plan.commit import commit_of
from harness.plan.planner import Plan
from harness.plan.request import Request
from harness.stacks.proof import as_asked


def manifest_of(
    request: Request, plan: Plan, backend: Backend, nodes: list[dict[str, Any]], repeatable: bool
) -> Manifest:
    return Manifest(
        id=secrets.token_hex(6),
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        command=["rankcheck", *sys.argv[1:]],
        backend=backend,
        profile=request.profile,
        stacks=[{"name": stack.name, **as_asked(stack)} for stack in plan.stacks],
        cases=[asdict(case) for case in plan.cases],
        repeat=request.repeat,
        nodes=nodes,
        policy=replace(plan.policy, strict=request.strict),
        named_suites=plan.named_suites,
        sized=plan.sized,
        narrowed=bool(request.targets or request.script or request.expression or not repeatable),
        request=asdict(request) if repeatable else {},
        fingerprint=resume.fingerprint(request, plan),
        rankcheck=harness.__version__,
        commit=commit_of(request.directory),
        tags=request.tags,
        auto_repeat=request.budget is not None,
    )
