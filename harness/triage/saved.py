"""A failure out of a run directory: its request, its stacks, and its suite's other points."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.comparison.changes import Change
from harness.errors import UsageError, unknown
from harness.model.records import Attempt, Manifest, StackOnNode, from_json
from harness.model.specs import Case, Stack, case_id
from harness.model.vocabulary import Status
from harness.plan.discovery import Axes, collecting, find_suites
from harness.plan.matrix import Matrix, read_matrix
from harness.plan.request import Request, rerun_command
from harness.plan.resume import resumed_request
from harness.redact import REDACTED
from harness.results import store
from harness.results.tables import load_run
from harness.selection import matches
from harness.stacks.proof import as_asked
from harness.triage.regressions import to_follow, worsenings
from harness.triage.variant import Point, Variant, placement, script_points

_MOST_LISTED = 8
_REPEATS = 5


@dataclass
class Saved:
    manifest: Manifest
    request: Request  # `matrix` is None if the file has gone
    matrix: Matrix
    case: Case
    stack: Stack
    failure: Attempt
    good: list[str]
    bad: list[str]
    loaded: list[StackOnNode]
    notes: list[str]
    change: Change | None = None  # if `failure` passed, and is worse than on the good stack


def read_failure(
    run: Path,
    wanted: str,
    stack: str | None,
    good: str | None,
    typed: Request,
    metric: str | None = None,
) -> Saved:
    """`typed` holds the options that were given again, which replace the run's own."""
    manifest = store.read_manifest(run)
    if not manifest.request or not manifest.cases:
        raise UsageError(f"{run} was not made by `rankcheck run` or `exec`, so can't be rerun.")
    attempts = list(store.read_attempts(run))
    named = _named_cases(manifest, wanted, stack)
    failure = None if metric else _chosen_failure(manifest, attempts, named, wanted, stack)
    change = None
    if failure is None:
        failure, change = _chosen_regression(run, named, wanted, stack, good, metric)
        good = change.baseline
    request = resumed_request(manifest, typed)
    if any(REDACTED in argument for argument in request.arguments):
        raise UsageError(
            "the script's arguments held a secret, which the run didn't save. Give them all "
            "again after --, as in `rankcheck triage RUN CASE -- --epochs 1 --token ...`."
        )
    request, matrix = _with_matrix(manifest, request, failure.stack, bool(typed.matrix))
    stacks = {item.name: item for item in matrix.stacks}
    for name in filter(None, (failure.stack, good)):
        if name not in stacks:
            raise UsageError(f"{request.matrix or run}: {unknown('stack', name, stacks)}")
    if good == failure.stack:
        raise UsageError(f"--good {good} is the stack that fails. Name one that passes.")
    notes = []
    if {"name": failure.stack, **as_asked(stacks[failure.stack])} not in manifest.stacks:
        notes.append(f"stack {failure.stack} has changed in {request.matrix} since the run")
    own = [attempt for attempt in attempts if attempt.case == failure.case]
    bad = {attempt.stack for attempt in own if attempt.status == Status.FAILED}
    passed = {attempt.stack for attempt in own if attempt.status == Status.PASSED} - bad
    bad |= {failure.stack}
    return Saved(
        manifest,
        request,
        matrix,
        _case(manifest, request, failure.case),
        stacks[failure.stack],
        failure,
        [good] if good else sorted(passed),
        sorted(bad),
        [row for row in store.read_stacks(run) if row.stack == failure.stack],
        notes,
        change,
    )


def _named_cases(manifest: Manifest, wanted: str, stack: str | None) -> set[str]:
    stacks = [item["name"] for item in manifest.stacks]
    if stack is not None and stack not in stacks:
        raise UsageError(unknown("stack", stack, stacks))
    suites = {case["id"]: case["suite"] for case in manifest.cases}
    named = {wanted} & suites.keys() or {c for c in suites if matches(wanted, c, suites[c])}
    if not named:
        raise UsageError(unknown("case", wanted, suites))
    return named


def _chosen_failure(
    manifest: Manifest, attempts: list[Attempt], named: set[str], wanted: str, stack: str | None
) -> Attempt | None:
    failed = [attempt for attempt in attempts if attempt.status == Status.FAILED]
    chosen = [a for a in failed if a.case in named and stack in (None, a.stack)]
    if not chosen:
        return None
    if len({attempt.case for attempt in chosen}) > 1:
        raise UsageError(f"{wanted} selects several failures. Name one: {_listed(chosen)}.")
    order = {item["name"]: index for index, item in enumerate(manifest.stacks)}
    return min(chosen, key=lambda attempt: order.get(attempt.stack, len(order)))


def _chosen_regression(
    path: Path,
    named: set[str],
    wanted: str,
    stack: str | None,
    good: str | None,
    metric: str | None,
) -> tuple[Attempt, Change]:
    run = load_run(path)
    stacks = [item["name"] for item in run.manifest.stacks]
    baseline = good or stacks[0]
    passed = {(a.case, a.stack): a for a in run.standing if a.status == Status.PASSED}
    own = [attempt for attempt in passed.values() if attempt.case in named]
    recorded = {row.name for attempt in own for row in attempt.metrics}
    changes = [
        change
        for attempt in own
        if attempt.stack != baseline and stack in (None, attempt.stack)
        for change in worsenings(run, attempt.case, baseline, attempt.stack)
        if metric in (None, change.metric)
    ]
    if not changes:
        if metric and metric not in recorded:
            raise UsageError(unknown("metric", metric, recorded))
        failed = [attempt for attempt in run.standing if attempt.status == Status.FAILED]
        where = f"on {stack}" if stack else "in this run"
        worse = f" Nor is it worse{f' in {metric}' * bool(metric)} than on {baseline}."
        compared = worse if len(stacks) > 1 and baseline in stacks else ""
        others = f"These did: {_listed(failed)}." if failed else "Nothing did."
        raise UsageError(f"{wanted} did not fail {where}. {others}{compared}")
    changes = [change for change in changes if change.fails] or changes
    if len({change.case for change in changes}) > 1:
        several = _listed([passed[change.case, change.stack] for change in changes])
        raise UsageError(f"{wanted} selects several regressions. Name one: {several}.")
    change = to_follow(changes)
    return passed[change.case, change.stack], change


def _listed(attempts: list[Attempt]) -> str:
    names = list(dict.fromkeys(f"'{attempt.case}' on {attempt.stack}" for attempt in attempts))
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _with_matrix(
    manifest: Manifest, request: Request, failing: str, typed: bool
) -> tuple[Request, Matrix]:
    if request.matrix is None:
        return request, Matrix()
    found = request.path(request.matrix)
    if request.directory != os.getcwd():
        found = os.path.abspath(found)
    if typed or os.path.exists(found):
        matrix = read_matrix(Path(found))
        if typed or failing in (stack.name for stack in matrix.stacks):
            return replace(request, matrix=found), matrix
    whole = [from_json(Stack, row) for row in manifest.stacks if REDACTED not in str(row)]
    if failing not in (stack.name for stack in whole):
        raise UsageError(
            f"stack {failing} is no longer in {request.matrix}, and the run's copy lacks secrets. "
            "Name the matrix file with --matrix."
        )
    return replace(request, matrix=None), Matrix(whole)


def _case(manifest: Manifest, request: Request, name: str) -> Case:
    case = from_json(Case, next(row for row in manifest.cases if row["id"] == name))
    if REDACTED in str(case.params):
        raise UsageError(
            f"a parameter of {name} held a secret, which the run didn't save. Pass the secret in "
            "a variable instead, run the case again, and triage that run."
        )
    file = case.file
    if os.path.isabs(file) and not os.path.isfile(file):
        # A job's directory goes with the job, and was a copy of the user's own.
        nearby = os.path.relpath(file, request.directory)
        if not os.path.isfile(nearby):
            raise UsageError(f"{file} has gone. Run triage in a folder that holds {nearby}.")
        file = os.path.abspath(nearby)
    return replace(case, file=file, arguments=request.arguments)


@dataclass
class Grid:
    point: Point
    values: Axes = field(default_factory=dict)  # of each parameter, in any profile
    usual: Axes = field(default_factory=dict)  # those that the run's profile has without -p


@contextlib.contextmanager
def grid_of(saved: Saved, say: Callable[[str], None]) -> Iterator[Grid]:
    case, function = saved.case, saved.case.function
    if function is None:
        yield Grid(script_points(case))
        return
    (suite,) = find_suites([case.file if os.path.isabs(case.file) else case.suite])
    with collecting([suite], saved.matrix.stacks[0], say) as collector:
        if function not in collector.declared[suite.path]:
            raise UsageError(f"{suite.path} no longer declares {function}.")
        profiles = collector.declared[suite.path][function].profiles

        def point(ranks: int, nodes: int | None, params: dict[str, Any]) -> Case | None:
            where = placement(ranks, nodes) | params
            try:
                rows = collector.points(suite.path, function, {k: [v] for k, v in where.items()})
            except UsageError:
                return None  # A `where` need not cope with sizes that its suite never lists.
            if not rows:
                return None
            name = case_id(case.id.partition("[")[0], rows[0].pop("point"))
            return replace(case, id=name, ranks=ranks, nodes=nodes, params=params, **rows[0])

        usual = profiles[saved.request.profile]
        values: Axes = {name: [] for name in case.params}
        for name, known in values.items():
            declared = [value for axes in profiles.values() for value in axes.get(name, [])]
            typed = [row["params"][name] for row in _siblings(saved) if name in row["params"]]
            for value in (*declared, *typed):
                if value not in known:
                    known.append(value)
        yield Grid(point, values, usual)


def _siblings(saved: Saved) -> list[dict[str, Any]]:
    own = saved.case.suite, saved.case.function
    return [row for row in saved.manifest.cases if (row["suite"], row["function"]) == own]


def command_for(saved: Saved, grid: Grid, variant: Variant, every_host: int) -> str:
    """The variant must be on the failing stack, and started as its grid point says."""
    request, case = saved.request, variant.case
    # Only where it is needed: -p also reaches the suite's other functions, which may refuse it.
    parameters = {
        name: [str(value)]
        for name, value in case.params.items()
        if name in saved.matrix.parameters or value not in grid.usual.get(name, ())
    }
    cluster = request.cluster
    if len(variant.hosts) < every_host:
        cluster = replace(cluster, hosts=list(variant.hosts))
    script = request.script and (request.script if os.path.isfile(request.script) else case.file)
    script = script or request.script  # A module or a command has no file.
    request = replace(request, parameters=parameters, cluster=cluster, script=script)
    words = shlex.split(rerun_command(request, case, variant.stack.name))
    if saved.change and "--stack" in words:
        place = words.index("--stack")
        words[place:place] = ["--repeat", str(_REPEATS), "--stack", saved.change.baseline]
    return shlex.join(words)
