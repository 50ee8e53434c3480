"""`run` and `exec`: plan the request, run its cases in a session, and give the verdict."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from functools import partial

from harness import signals
from harness.errors import UsageError
from harness.model.orders import Task, Turn
from harness.model.records import Attempt, Manifest
from harness.model.vocabulary import ExitStatus, Status
from harness.plan.planner import Plan, planning
from harness.plan.request import Request, program, rerun_command
from harness.plan.resume import resumed_request, secrets_to_retype
from harness.results import store
from harness.results.verdict import reconciled, verdict_of
from harness.session import Session


def execute(request: Request, out: str | None = None, resumed: str | None = None) -> ExitStatus:
    with Session(out, resumed) as session:
        if earlier := session.destination.earlier:
            request = resumed_request(earlier, request)
            if retype := secrets_to_retype(request):
                raise UsageError(f"can't resume: {_resuming(retype, session.destination.name)}")
        with planning(request, session.display.say) as planner:
            cluster = session.connect(request.cluster)
            # A resumed run keeps its rank counts, even if the cluster has lost or gained nodes.
            nodes = earlier.nodes if earlier else map(vars, cluster.present_nodes())
            plan = planner([node["slots"] for node in nodes])
        session.begin(request, plan)
        return conclude(session, run_cases(session, request, plan))


def run_cases(session: Session, request: Request, plan: Plan) -> str | None:
    """Returns why the run was cut short, if it was."""
    display, path = session.display, session.directory.path
    display.live = True
    try:
        total = display.total  # An exploration comes here for each batch.
        for tasks in _batches(session, request, plan):
            total += sum(len(task.turns) for task in tasks)
            with display.following(total, len(plan.stacks) > 1, session.running):
                for attempt in session.run(tasks, partial(rerun_command, request)):
                    display.finished(attempt)
    except KeyboardInterrupt as stop:
        reason = _cut_short(session, signals.reason(stop))
        with contextlib.suppress(KeyboardInterrupt, OSError):
            for attempt in session.cancel(partial(rerun_command, request)):
                display.finished(attempt)
        return reason
    except OSError as error:
        return _cut_short(session, f"can't write to {path}: {error.strerror}")
    except UsageError as error:
        _cut_short(session, str(error))
        raise
    return None


def _batches(session: Session, request: Request, plan: Plan) -> Iterator[list[Task]]:
    yield tasks_left(request, plan, session.directory)
    if request.budget is not None:
        from harness.comparison.repeats import more_rounds

        for rounds in more_rounds(session.directory.path, request.budget, session.display.say):
            yield tasks_left(request, plan, session.directory, rounds)


def tasks_left(
    request: Request, plan: Plan, directory: store.RunWriter, rounds: dict[str, int] | None = None
) -> list[Task]:
    """`rounds` names the only cases to run, each with the round that it is to reach."""
    attempts = list(store.read_attempts(directory.path))
    if rounds is None:
        rounds = {directory.case_id(case.id): request.repeat for case in plan.cases}
        rounds |= {a.case: a.repeat for a in attempts if a.repeat > request.repeat}
    done = {(a.case, a.stack, a.repeat) for a in attempts if a.status != Status.INCOMPLETE}
    exclusive = request.exclusive or request.timed
    # Every other round runs the stacks backwards, so that drift favours none of them.
    turns = [
        (Turn(stack, repeat), directory.redact(stack.name))
        for repeat in range(1, max(rounds.values(), default=0) + 1)
        for stack in (plan.stacks if repeat % 2 else plan.stacks[::-1])
    ]
    tasks = []
    for case in plan.cases:
        name = directory.case_id(case.id)
        due = turns[: rounds.get(name, 0) * len(plan.stacks)]
        if left := tuple(turn for turn, stack in due if (name, stack, turn.repeat) not in done):
            tasks.append(
                Task(
                    case,
                    left,
                    exclusive=exclusive,
                    settings=request.settings,
                    reuse=request.reuses(case),
                )
            )
    return tasks


def _recorded(directory: store.RunWriter) -> tuple[Manifest, list[Attempt]]:
    manifest = store.read_manifest(directory.path)
    return manifest, reconciled(manifest, store.read_attempts(directory.path))


def _cut_short(session: Session, reason: str) -> str:
    """`ray job stop` kills three seconds after it asks, so this can't wait for the clean-up."""
    session.directory.write_verdict(verdict_of(*_recorded(session.directory), reason))
    return reason


def conclude(session: Session, cut_short: str | None, resumable: bool = True) -> ExitStatus:
    from harness.comparison.compare import compare
    from harness.comparison.history.digest import leave_digest
    from harness.report.summary import print_summary

    run = session.results()
    leave_digest(run.path)
    comparison = compare(run)
    between_stacks = (comparison.exit_status, comparison.summary) if comparison.pairs else None
    verdict = verdict_of(run.manifest, run.attempts, cut_short, between_stacks)
    verdict, report = session.finish(run, verdict)
    if resumable and verdict.counts[Status.INCOMPLETE]:
        retype = secrets_to_retype(Request.from_json(run.manifest.request))
        report += f"\nfinish it: {_resuming(retype, session.destination.name)}"
    print_summary(run, session.directory.path, comparison, verdict, report, session.display)
    return verdict.exit_status


def _resuming(retype: list[str], place: str) -> str:
    """How to resume, where `retype` is the command and the words that held a secret."""
    command, *words = retype or ["run"]
    line = shlex.join([*program(), command, "--resume", place, *words])
    return f"the run saved no secret, so type each again in: {line}" if retype else line
