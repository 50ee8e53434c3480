"""`triage` from start to end."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.cluster.client import Cluster
from harness.cluster.placement import Demand, spread
from harness.comparison.changes import Change
from harness.errors import UsageError
from harness.model.orders import Settings, Task, Turn
from harness.model.records import Attempt, from_json
from harness.model.specs import Case, Stack
from harness.model.vocabulary import ChangeVerdict, ExitStatus
from harness.plan.planner import Plan, files_of, needs_of
from harness.plan.request import Request
from harness.results import store
from harness.results.tables import Run
from harness.results.verdict import verdict_of_a_search
from harness.session import Session
from harness.stacks.proof import as_asked
from harness.triage.bug_report import BugReport, sentence
from harness.triage.investigation import investigate
from harness.triage.regressions import Divergence, Slowdown
from harness.triage.reproducer import Draft
from harness.triage.saved import Grid, Saved, command_for, grid_of, read_failure
from harness.triage.stacks import name_in_matrix
from harness.triage.trials import Trials
from harness.triage.variant import (
    Outcome,
    Regression,
    Subject,
    Variant,
    changes_from,
    outcome_of,
    settings_of,
)

BUG_REPORT = "bug-report.md"
TRIAGE = "triage.json"


@dataclass
class Options:
    run: Path
    case: str
    stack: str | None
    good: str | None = None
    budget: int = 150
    minutes: float = 30
    out: str | None = None
    request: Request = field(default_factory=Request)  # the options that replace the run's own
    metric: str | None = None
    shrink_first: bool = False


def triage(options: Options) -> ExitStatus:
    """Investigate, print what happens, and return the exit status."""
    saved = read_failure(
        options.run, options.case, options.stack, options.good, options.request, options.metric
    )
    request, here = saved.request, os.getcwd()
    # A script's relative paths must mean what they meant in the run.
    there = request.directory if os.path.isdir(request.directory) else here
    with Session(options.out) as session:
        say = session.display.say
        with contextlib.ExitStack() as held:
            with contextlib.chdir(there):
                grid = held.enter_context(grid_of(saved, say))
            draft = Draft.of(saved, Path(held.enter_context(tempfile.TemporaryDirectory())))
            backend = request.cluster.backend or saved.manifest.backend
            session.connect(replace(request.cluster, backend=backend))
            plan = _plan(saved, draft)
            session.begin(replace(request, repeat=1), plan, repeatable=False, cwd=there)
            report = _search(session, saved, grid, draft, options, there)
        run = session.results()
        conclusion, summary = report.conclusion, sentence(report.subject, report.conclusion)
        verdict = verdict_of_a_search(conclusion.exit_status, summary, run.attempts)
        verdict, _ = session.finish(run, verdict)
    say(f"\n{verdict.summary}")
    if conclusion.cut_short and conclusion.findings:
        say(f"  cut short:  {conclusion.cut_short}")
    say(f"  reproduce:  {report.command}")
    if report.script:
        say(f"  or alone:   {report.script}")
    say(f"  bug report: {session.directory.path / BUG_REPORT}")
    return verdict.exit_status


def _plan(saved: Saved, draft: Draft | None) -> Plan:
    # The needs of the whole run, so that a built stack is the very one that failed.
    needs = needs_of(from_json(Case, row) for row in saved.manifest.cases)
    cases, others = [saved.case], saved.matrix.stacks
    files = files_of(cases) + ([draft.path] if draft else [])
    return Plan(cases, [saved.stack], files, needs, other_stacks=others)


def _search(
    session: Session, saved: Saved, grid: Grid, draft: Draft | None, options: Options, there: str
) -> BugReport:
    directory, subject = session.directory, _subject(saved, grid, session.cluster)
    prober = Prober(subject, session, saved.request.settings)
    trials = Trials(
        subject.original, prober.launch, options.budget, options.minutes, single=not saved.change
    )
    if saved.change:
        subject.regression = _regression(saved, saved.change, prober, trials, session)
    complaint = (
        f"it {subject.regression.complaint}" if subject.regression else saved.failure.message
    )
    for line in (f"{saved.case.id} on {saved.stack.name}: {complaint}", *saved.notes):
        session.display.say(line)
    try:
        conclusion = investigate(subject, trials, options.shrink_first)
        _restore_matrix(saved, directory)
        with contextlib.chdir(there):
            command = command_for(saved, grid, conclusion.reproducer, len(subject.limits))
        if there != os.getcwd():
            command = f"cd {shlex.quote(there)} && {command}"
        attempt = prober.latest.get((conclusion.reproducer.key, Outcome.SAME))
        evidence = (attempt, directory.path) if attempt else (saved.failure, options.run)
        nodes = list(directory.stacks.values()) or saved.loaded
        script = None
        if draft and attempt:
            script = draft.finish(conclusion.reproducer, attempt, directory, prober.attempt)
        report = BugReport(subject, conclusion, trials, command, *evidence, nodes, script)
        _save(report, directory)
    except OSError as error:
        raise UsageError(f"can't write to {directory.path}: {error.strerror}.") from error
    return report


def _regression(
    saved: Saved, change: Change, prober: Prober, trials: Trials, session: Session
) -> Regression:
    bad = trials.original
    good = replace(bad, stack=next(s for s in saved.matrix.stacks if s.name == change.baseline))

    def launch(variant: Variant) -> Attempt:
        trials.charge()
        return prober.attempt(variant)

    def run_of(attempts: list[Attempt]) -> Run:
        return Run(session.directory.path, saved.manifest, attempts, [])

    if change.measure and change.verdict != ChangeVerdict.DRIFT:
        return Slowdown(change.measure, good, bad, launch)
    return Divergence(change.metric, good, launch, run_of)


def _subject(saved: Saved, grid: Grid, cluster: Cluster) -> Subject:
    nodes = [node for node in cluster.present_nodes() if node.started]
    limits = {node.host: node.limit for node in nodes}
    case, failure = saved.case, saved.failure
    hosts = list(dict.fromkeys(rank.host for rank in failure.rank_results))
    if absent := [host for host in hosts if host not in limits]:
        saved.notes.append(f"it failed on {', '.join(absent)}, which can't be used now")
    wanted = len(hosts) or len(spread(Demand(case.ranks, case.nodes), nodes) or ())
    # A failure before any rank started has only its node to show.
    spares = sorted(limits.keys() - set(hosts), key=lambda h: (h not in failure.culprit_nodes, h))
    hosts = [*(host for host in hosts if host in limits), *spares][:wanted]
    pinned = tuple(hosts) if len(hosts) == wanted else ()
    return Subject(
        Variant(case, saved.stack, cluster.backend, pinned),
        failure,
        grid.point,
        grid.values,
        saved.matrix.stacks,
        saved.good,
        saved.bad,
        limits,
        saved.loaded,
    )


def _restore_matrix(saved: Saved, directory: store.RunWriter) -> None:
    """The command needs a matrix file, even if the run's own has gone."""
    if saved.request.matrix is None and saved.stack != Stack():
        saved.request.matrix = str(directory.path.absolute() / "matrix.yaml")
        directory.write_json("matrix.yaml", {"stacks": {saved.stack.name: as_asked(saved.stack)}})


def _save(report: BugReport, directory: store.RunWriter) -> None:
    subject, conclusion = report.subject, report.conclusion
    directory.write_text(BUG_REPORT, report.render())
    data = {
        "case": subject.failure.case,
        "stack": subject.failure.stack,
        "summary": sentence(subject, conclusion),
        "reproduced": conclusion.reproduced,
        "flaky": conclusion.flaky,
        "cut_short": conclusion.cut_short,
        "reproduce": report.command,
        "script": report.script and vars(report.script),
        "findings": [{"kind": found.kind, "passes": found.text} for found in conclusion.findings],
        "tried": [
            {"change": changes_from(subject.original, variant)}
            | {outcome.name.lower(): tally[outcome] for outcome in Outcome}
            for variant, tally in report.trials.tried.values()
        ],
    }
    directory.write_json(TRIAGE, data)


class Prober:
    def __init__(self, subject: Subject, session: Session, settings: Settings) -> None:
        #: The latest attempt for each variant's key and outcome.
        self.latest: dict[tuple[Hashable, Outcome], Attempt] = {}
        self._subject = subject
        self._session = session
        self._settings = settings
        self._names: dict[Hashable, str] = {}
        self._launches = 0

    def attempt(self, variant: Variant) -> Attempt:
        turn = Turn(replace(variant.stack, name=self._stack_name(variant)), 1, variant.backend)
        case = replace(variant.case, id=self._case_id(variant))
        timed = self._subject.regression is not None
        task = Task(case, (turn,), variant.hosts, exclusive=timed, settings=self._settings)
        (attempt,) = self._session.run_each([task])
        if variant.stack.nccl and attempt.nccl:
            self._subject.nccl_versions[variant.stack.nccl] = attempt.nccl
        return attempt

    def launch(self, variant: Variant) -> Outcome:
        original, failure = self._subject.original, self._subject.failure
        if regression := self._subject.regression:
            outcome = regression.outcome(variant)
            self._say(self._subject.word_for(outcome), variant, regression.figure(variant))
            return outcome
        attempt = self.attempt(variant)
        outcome = outcome_of(attempt, failure)
        if variant.backend != original.backend and attempt.backend != variant.backend:
            outcome = Outcome.UNTESTED  # A script chooses its own backend.
        self.latest[variant.key, outcome] = attempt
        undecided = outcome in (Outcome.OTHER, Outcome.UNTESTED) and attempt.message
        self._say(outcome.value, variant, f": {attempt.message}" if undecided else "")
        return outcome

    def _say(self, verdict: str, variant: Variant, rest: str) -> None:
        self._launches += 1
        change = changes_from(self._subject.original, variant)
        self._session.display.say(f"[{self._launches:>3}] {verdict:<15} {change}{rest}")

    def _stack_name(self, variant: Variant) -> str:
        return name_in_matrix(self._subject, variant.stack) or self._names.setdefault(
            frozenset(settings_of(variant.stack).items()), f"variant-{len(self._names) + 1}"
        )

    def _case_id(self, variant: Variant) -> str:
        """With what the usual id leaves out, or unlike launches would read as one flaky case."""
        original, case = self._subject.original, variant.case
        restarted = case.id == original.case.id and case.start != original.case.start
        extras = [f"start={case.start}"] * restarted
        extras += [f"backend={variant.backend}"] * (variant.backend != original.backend)
        if not set(variant.hosts) <= set(original.hosts):
            extras.append(f"hosts={'+'.join(variant.hosts)}")
        return ",".join([case.id[:-1], *extras]) + "]"
