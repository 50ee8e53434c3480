"""Launches one case for each test, and ends the test as the case ended."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace

import pytest

from harness.comparison.compare import compare
from harness.comparison.sides import Outcome
from harness.model.specs import Case
from harness.model.vocabulary import CaseStatus, ExitStatus
from harness.plan.planner import Plan
from harness.plan.request import Request
from harness.report.excerpts import logs_of, stacks_of
from harness.report.progress import heading
from harness.report.text import change_in_words, failure_text
from harness.results import store
from harness.results.policy import is_required, known_failure
from harness.results.verdict import standing, verdict_of
from harness.runner import conclude, tasks_left
from harness.session import Session
from harness.text import printable


class Runner:
    def __init__(self, session: Session, request: Request, plan: Plan, typed: list[str]) -> None:
        """`typed` are the options that a test needs to be run again."""
        session.begin(request, plan, cwd=request.directory)
        self._session, self._typed = session, typed
        self.path = session.directory.path
        self._manifest = store.read_manifest(self.path)
        self._tasks = {task.case.id: task for task in tasks_left(request, plan, session.directory)}
        self._unasked = dict(self._tasks)

    def check(self, case: Case, item: pytest.Item) -> None:
        """Launch the case, and end the test as the case ended."""
        session, task = self._session, self._tasks[case.id]
        self._unasked.pop(case.id, None)
        name = session.directory.case_id(case.id)
        file = os.path.relpath(item.path, item.config.invocation_params.dir)
        rerun = shlex.join(["pytest", f"{file}::{item.nodeid.partition('::')[2]}", *self._typed])
        launched = session.run([task], lambda *_: rerun)
        # A test that pytest-timeout gave up on leaves its launch to be recorded during this one.
        attempts = [attempt for attempt in standing(launched) if attempt.case == name]
        outcomes = [
            Outcome([attempt for attempt in attempts if attempt.stack == stack])
            for stack in dict.fromkeys(attempt.stack for attempt in attempts)
        ]
        for outcome in outcomes:
            for excerpt in logs_of(outcome.telling, self.path):
                item.add_report_section("call", excerpt.title, excerpt.text)
        verdict = verdict_of(replace(self._manifest, named_suites=[]), attempts)
        broken = [o for o in outcomes if o.failing or o.status == CaseStatus.INCOMPLETE]
        if broken and verdict.exit_status == ExitStatus.PASSED:
            known = known_failure(self._manifest.policy, broken[0].telling)
            pytest.xfail(known.reason if known else verdict.summary)
        if broken:
            pytest.fail("\n\n".join(self._diagnosis(outcome) for outcome in broken), pytrace=False)
        skipped = [outcome.telling for outcome in outcomes if not outcome.passed]
        for attempt in skipped:
            required = is_required(self._manifest.policy, attempt)
            if required or (attempt.unplaced and self._manifest.sized):
                pytest.fail(f"asked for, but skipped: {attempt.message}", pytrace=False)
        if len(skipped) == len(outcomes):
            raise pytest.skip.Exception(skipped[0].message, _use_item_location=True)

    def conclude(self, stopped: bool) -> None:
        session = self._session
        if not stopped:
            # As by a skip mark, or because another xdist worker had it.
            for task in self._unasked.values():
                skipped = replace(task.case, skip="pytest did not run it")
                list(session.run([replace(task, case=skipped)]))
        conclude(session, "pytest stopped early" if stopped and self._unasked else None)
        # Speed is judged over all cases together, so no one test could have failed for it.
        if len(self._manifest.stacks) > 1:
            comparison = compare(self.path)
            if changes := [
                change for change in comparison.changes if change.fails and change.measure
            ]:
                lines = (f"{c.case} on {c.stack}: {c.metric} {change_in_words(c)}" for c in changes)
                pytest.fail("\n".join(lines), pytrace=False)

    def _diagnosis(self, outcome: Outcome) -> str:
        attempt = outcome.telling
        place = f" on {attempt.stack}" * (len(self._manifest.stacks) > 1)
        place += f" in {attempt.phase}" * bool(attempt.phase)
        evidence = attempt.evidence and str(self.path / attempt.evidence)
        attempts = [replace(row, evidence=evidence) for row in outcome.attempts]
        text = f"{heading(attempt).upper()}{place}: {failure_text(Outcome(attempts))}"
        places = [f"{item.title}:\n{item.text}" for item in stacks_of(attempt)]
        return printable("\n\n".join([text, *places]))
