"""The one way that anything runs: connect, reserve, launch, save, judge, record."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from harness.cluster.client import Cluster
from harness.cluster.connection import connect
from harness.cluster.placement import describe
from harness.cluster.scheduler import Scheduler
from harness.diagnosis.company import in_company
from harness.diagnosis.judge import judged
from harness.diagnosis.known_bugs import with_bugs
from harness.model.evidence import LaunchEvidence
from harness.model.orders import ClusterOptions, Shipment, Task
from harness.model.records import Attempt, Verdict
from harness.node.bundle import pack
from harness.node.inspection import HostFacts
from harness.plan import resume
from harness.plan.manifest import manifest_of
from harness.plan.planner import Plan
from harness.plan.request import Request
from harness.redact import Redactor
from harness.report.progress import Display
from harness.results import store
from harness.results.destination import Destination
from harness.results.recording import attempt_of, files_of, stacks_of
from harness.results.verdict import standing, with_gap
from harness.reuse import Reuse

if TYPE_CHECKING:
    from harness.results.tables import Run


class Session:
    """Use it as a context manager, and call `connect`, `begin`, `run` and `finish` in turn."""

    cluster: Cluster
    directory: store.RunWriter

    def __init__(self, out: str | None, resumed: str | None = None) -> None:
        self.display = Display()
        self.destination = Destination(out, resumed)
        self._connection = contextlib.ExitStack()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._connection.close()
        finally:
            self.destination.close()

    def connect(self, options: ClusterOptions) -> Cluster:
        self.cluster = self._connection.enter_context(connect(options))
        # Needed only at the end, but free now, while Ray starts a worker.
        importlib.import_module("harness.report.files")
        return self.cluster

    def begin(self, request: Request, plan: Plan, repeatable: bool = True, cwd: str = "") -> None:
        """Open the run directory. Only a `repeatable` run can be resumed or triaged.

        `cwd` is where the ranks start, if not here.
        """
        cluster, say, earlier = self.cluster, self.display.say, self.destination.earlier
        # An embedded Ray's only node is this machine, which has our code and the user's files.
        with contextlib.chdir(cwd := cwd or os.getcwd()):
            packed = b"" if cluster.embedded else pack(plan.files, request.arguments)
        shipment = Shipment(packed, sorted(plan.needs), cwd)
        nodes = [
            {
                "host": node.host,
                "address": node.address,
                "slots": node.slots,
                "gpus": node.slots if cluster.resource == "GPU" else 0,
            }
            for node in cluster.present_nodes()
        ]
        manifest = manifest_of(request, plan, cluster.backend, nodes, repeatable)
        if earlier:
            resume.check_same_plan(earlier, manifest.fingerprint, cluster.backend)
        self.display.redactor = redactor = Redactor(
            *(stack.env for stack in (*plan.stacks, *plan.other_stacks)),
            *(case.params for case in plan.cases),
            commands=[request.arguments, sys.argv],
        )
        self.directory = self.destination.open(manifest, redactor, say)
        self._earlier_stacks = list(self.directory.stacks.values())
        self._numbers = Counter((a.case, a.stack) for a in store.read_attempts(self.directory.path))
        self._scheduler = self._connection.enter_context(
            Scheduler(cluster, shipment, say, self._hear)
        )
        present = describe([node.slots for node in cluster.present_nodes()], cluster.unit)
        say(f"{present}, {cluster.backend}; results in {self.destination.name}")

    def run(
        self, tasks: Iterable[Task], rerun: Callable[..., str] = lambda *_: ""
    ) -> Iterator[Attempt]:
        """Yield each attempt once it is on disk. `rerun` is `rerun_command`, given its request."""
        reuse = Reuse(self._scheduler, lambda launch: judged(launch).status)
        # What never fitted was skipped at first. The rest can't pass by losing its nodes.
        for launch in reuse.run(tasks, fitted_once=self.destination.earlier is not None):
            before = launch.in_company.before if launch.in_company else []
            yield self._record(launch, rerun(launch.task.case, launch.turn.stack.name, before))

    def cancel(self, rerun: Callable[..., str]) -> Iterator[Attempt]:
        """After a `run` was interrupted: record the users' jobs that it had under way."""
        for launch in self._scheduler.cancel():
            yield self._record(launch, rerun(launch.task.case, launch.turn.stack.name))

    def run_each(self, tasks: list[Task]) -> list[Attempt]:
        """For tasks of one turn each, the attempts that stand, in the same order."""
        by_case = {attempt.case: attempt for attempt in standing(self.run(tasks))}
        return [by_case[self.directory.case_id(task.case.id)] for task in tasks]

    def running(self) -> list[str]:
        return [self.directory.case_id(case) for case in self._scheduler.running()]

    def inspect(self) -> dict[str, HostFacts]:
        return self._scheduler.inspect()

    def results(self) -> Run:
        """Give the cluster back, and load what was recorded."""
        from harness.results.tables import load_run

        self._connection.close()
        return load_run(self.directory.path)

    def finish(self, run: Run, verdict: Verdict) -> tuple[Verdict, str]:
        """Write the verdict and the reports. Returns the final verdict, and where its report is."""
        from harness.report.files import write_reports

        self.directory.write_verdict(verdict)
        path = self.directory.path
        try:
            written = write_reports(replace(run, verdict=self.directory.redact(asdict(verdict))))
            report = f"report: {path / written[0].name}"
        except OSError as error:
            report = f"no report: {error}. Make one later with `rankcheck report {path}`."
        if not self.destination.close():
            verdict = with_gap(verdict, f"the copy at {self.destination.name} is not whole")
        return verdict, report

    def _hear(self, case: str, stack: str, output: list[str]) -> None:
        number = self._numbers[self.directory.case_id(case), self.directory.redact(stack)] + 1
        self.directory.add_output(case, stack, number, self.display.relay(case, stack, output))

    def _record(self, launch: LaunchEvidence, rerun: str) -> Attempt:
        directory, case, stack = self.directory, launch.task.case.id, launch.turn.stack.name
        stacks = list(stacks_of(launch))
        resume.check_same_libraries(self._earlier_stacks, stacks)
        key = directory.case_id(case), directory.redact(stack)
        self._numbers[key] += 1
        folder = directory.add_evidence(case, stack, self._numbers[key], dict(files_of(launch)))
        for row in stacks:
            directory.add_stack(row)
        diagnosis = in_company(judged(launch), launch.in_company)
        attempt = attempt_of(
            launch, diagnosis, number=self._numbers[key], folder=folder, rerun=rerun
        )
        with contextlib.suppress(Exception):  # The failure then stands, unexcused.
            attempt = with_bugs(attempt, launch)
        return directory.add_attempt(attempt)
