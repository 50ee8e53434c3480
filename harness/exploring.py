"""`run --explore`: random points for as long as was asked, then each new failure shrunk."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice

from harness.diagnosis.symptoms import kinds_of
from harness.errors import UsageError
from harness.model.records import Attempt, Manifest
from harness.model.specs import Case
from harness.model.vocabulary import ExitStatus, Status
from harness.plan.cases import Choice, functions_of
from harness.plan.discovery import collecting, find_suites
from harness.plan.exploration import drawn_cases
from harness.plan.planner import Plan, chosen_stacks, planning
from harness.plan.request import Request
from harness.results import store
from harness.results.policy import known_failure
from harness.results.verdict import standing
from harness.runner import conclude, run_cases
from harness.session import Session
from harness.triage.command import Options, triage

_FIRST_BATCH = 8
_BATCH_SECONDS = 120
_MOST_SHRUNK = 5
_LAUNCHES_TO_SHRINK = 80
_MINUTES_TO_SHRINK = 10


def explore(request: Request, minutes: float, out: str | None, resumed: str | None) -> ExitStatus:
    if resumed:
        raise UsageError("an exploration can't be resumed. Start another, with another --seed.")
    if request.profile == "quick":  # Its axes are cut short.
        request = replace(request, profile="full")
    with Session(out) as session:
        say = session.display.say
        with planning(request, say) as planner:
            sizes = [node.slots for node in session.connect(request.cluster).present_nodes()]
            plan = planner(sizes)
        matrix, _ = chosen_stacks(request)
        suites = find_suites([request.path(name) for name in request.targets] or matrix.suites)
        parameters = matrix.parameters | request.parameters
        choice = Choice(request.profile, request.expression, parameters, request.gpus_per_node)
        # Chance may leave out a suite or a required case, and that is no gap.
        policy = replace(plan.policy, required=[])
        plan = replace(plan, cases=[], named_suites=[], policy=policy)
        with collecting(suites, plan.stacks[0], say) as collector:
            cases = drawn_cases(functions_of(suites, collector), choice, sizes, request.seed)
            session.begin(request, plan)
            cut_short = _run_batches(session, request, plan, cases, minutes * 60)
        status = conclude(session, cut_short, resumable=False)
    if not cut_short:
        _shrink_failures(session)
    return status


def _run_batches(
    session: Session, request: Request, plan: Plan, cases: Iterator[Case], seconds: float
) -> str | None:
    """A case joins the manifest before it is launched, so none can drop out unseen."""
    directory = session.directory
    manifest = store.read_manifest(directory.path)
    started, size = time.monotonic(), _FIRST_BATCH
    while batch := list(islice(cases, size)):
        rows = [asdict(case) | {"id": directory.case_id(case.id)} for case in batch]
        manifest = replace(manifest, cases=[*manifest.cases, *rows])
        directory.write_json(store.MANIFEST, manifest)
        if cut_short := run_cases(session, request, replace(plan, cases=batch)):
            return cut_short
        spent = time.monotonic() - started
        fitting = min(seconds - spent, _BATCH_SECONDS) * len(manifest.cases) / spent
        size = max(0, min(int(fitting), 4 * size))
    return None


def _shrink_failures(session: Session) -> None:
    path, say = session.directory.path, session.display.say
    failures = distinct_failures(store.read_manifest(path), list(store.read_attempts(path)))
    for number, failure in enumerate(failures[:_MOST_SHRUNK], 1):
        say(f"\nShrinking new failure {number} of {len(failures)}")
        options = Options(
            run=path,
            case=failure.case,
            stack=failure.stack,
            budget=_LAUNCHES_TO_SHRINK,
            minutes=_MINUTES_TO_SHRINK,
            out=f"{session.destination.name}/shrunk-{number}",
            shrink_first=True,
        )
        try:
            triage(options)
        except UsageError as error:
            say(f"can't shrink {failure.case}: {error}")
    for failure in failures[_MOST_SHRUNK:]:
        say(f"not shrunk; use `rankcheck triage`: {failure.case} on {failure.stack}")
    if failures and (verdict := store.read_verdict(path)):
        say(f"\n{verdict.status.upper()}: {verdict.summary}.")


def distinct_failures(manifest: Manifest, attempts: list[Attempt]) -> list[Attempt]:
    """One for each way of failing that no known bug or known failure accounts for."""
    seen: set[tuple[str, str]] = set()
    found = []
    for attempt in sorted(standing(attempts), key=lambda attempt: attempt.ranks):
        known = attempt.bugs or known_failure(manifest.policy, attempt)
        function = attempt.case.partition("[")[0]
        kinds = {(function, kind) for kind in kinds_of(attempt)}
        if attempt.status == Status.FAILED and not known and not kinds <= seen:
            seen |= kinds
            found.append(attempt)
    # A function's first failure is likelier to be news than another's second.
    functions = [attempt.case.partition("[")[0] for attempt in found]
    turns = [functions[:index].count(name) for index, name in enumerate(functions)]
    return [found[index] for index in sorted(range(len(found)), key=turns.__getitem__)]
