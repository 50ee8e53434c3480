"""From a request to its cases and stacks, checked before anything is reserved."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.errors import UsageError, unknown
from harness.model.records import Policy
from harness.model.specs import Case, Stack
from harness.plan.cases import Choice, check_size, parameter_names, plan_cases
from harness.plan.discovery import collecting, find_suites
from harness.plan.jobs import files_named, job_cases
from harness.plan.matrix import Matrix, read_matrix
from harness.plan.request import Request
from harness.rank.declare import PROFILES
from harness.selection import compile_selection


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    stacks: list[Stack]
    files: list[Path]  # the user's own, which must travel to the nodes
    needs: set[str]  # for stacks that must be built
    policy: Policy = field(default_factory=Policy)
    named_suites: list[str] = field(default_factory=list)
    sized: bool = False
    other_stacks: list[Stack] = field(default_factory=list)  # that a search may turn to


def files_of(cases: Iterable[Case]) -> list[Path]:
    files: set[Path] = set()
    for case in cases:
        files.update(files_named(case) if case.program else [Path(case.file)])
    return sorted(filter(Path.is_absolute, files))


def needs_of(cases: Iterable[Case]) -> set[str]:
    return {need for case in cases for need in (*case.needs, *case.start.method.needs)}


Planner = Callable[[Sequence[int]], Plan]


@contextlib.contextmanager
def planning(request: Request, say: Callable[[str], None]) -> Iterator[Planner]:
    """Check what needs no cluster, and yield a function from its nodes' sizes to a plan."""
    if request.profile not in PROFILES:
        raise UsageError(unknown("profile", request.profile, PROFILES))
    if request.expression is not None:
        compile_selection(request.expression)
    matrix, stacks = chosen_stacks(request)
    parameters = matrix.parameters | request.parameters
    choice = Choice(request.profile, request.expression, parameters, request.gpus_per_node)
    sized = bool(request.gpus_per_node or {"ranks", "nodes"} & parameters.keys())

    def plan_of(cases: list[Case], named: list[str]) -> Plan:
        check_size(len(cases) * len(stacks) * request.repeat)
        return Plan(cases, stacks, files_of(cases), needs_of(cases), matrix.policy, named, sized)

    if request.script is not None:
        job_cases(request, choice, [1])
        yield lambda sizes: plan_of(job_cases(request, choice, sizes), [])
        return
    suites = find_suites([request.path(target) for target in request.targets] or matrix.suites)
    with collecting(suites, stacks[0], say) as collector:
        known = parameter_names(collector)
        # Suites named on the command line need not have every parameter of the matrix file's.
        for name in request.parameters if request.targets else parameters:
            if name not in known:
                raise UsageError(unknown("parameter", name, known))
        named = [suite.name for suite in suites] if request.targets or matrix.suites else []
        yield lambda sizes: plan_of(plan_cases(suites, collector, choice, sizes), named)


def chosen_stacks(request: Request) -> tuple[Matrix, list[Stack]]:
    matrix = read_matrix(Path(request.path(request.matrix))) if request.matrix else Matrix()
    if given := _variables(request.env):  # As if they were exported, so a stack's own win.
        matrix = replace(matrix, stacks=[replace(s, env=given | s.env) for s in matrix.stacks])
    by_name = {stack.name: stack for stack in matrix.stacks}
    for name in request.stacks:
        if name not in by_name:
            raise UsageError(unknown("stack", name, by_name))
    return matrix, [by_name[name] for name in dict.fromkeys(request.stacks)] or matrix.stacks


def _variables(words: Iterable[str]) -> dict[str, str]:
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise UsageError("--env takes NAME=VALUE, or the NAME of a variable that is set here.")
        if not equals and name not in os.environ:
            raise UsageError(f"--env {name}: it is not set here. Write --env {name}=VALUE.")
        variables[name] = value if equals else os.environ[name]
    return variables
