"""The one watcher that reads all the others' posts, and keeps the run directory up to date."""

from __future__ import annotations

import contextlib
import io
import math
import shlex
import shutil
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, replace

from harness.diagnosis.judge import judged
from harness.diagnosis.known_bugs import with_bugs
from harness.diagnosis.progress import Watch, combined
from harness.model.causes import Cause
from harness.model.evidence import (
    Diagnosis,
    LaunchEvidence,
    NodePulse,
    NodeReport,
    Ran,
    RankEvidence,
)
from harness.model.orders import Task, Turn
from harness.model.records import Attempt
from harness.model.specs import Stack
from harness.model.vocabulary import Backend, Ending, Failure, Status
from harness.plan.jobs import command_case
from harness.plan.manifest import manifest_of
from harness.plan.planner import Plan
from harness.plan.request import Request, program
from harness.redact import Redactor
from harness.results import store
from harness.results.recording import attempt_of, files_of, stacks_of
from harness.results.verdict import verdict_of
from harness.watching.board import SILENT_SECONDS, Board, Post

_ANSWER_SECONDS = 15.0
# After one node's command has ended, for the others' to end too.
_STRAGGLE_SECONDS = 5.0
# A running job's curves are saved after this long, and ever more rarely.
_FIRST_LOOK_SECONDS, _RAREST_LOOK_SECONDS = 30.0, 600.0
# Ranks also stir as they give up on a hang, so it is over only after progress in this many ticks.
_TICKS_TO_RECOVER = 8


class Judge:
    def __init__(self, request: Request, board: Board, redactor: Redactor, kill: bool) -> None:
        self._request, self._board, self._redactor = request, board, redactor
        self._kills = kill
        self._orders = board.orders()
        self._began = now = time.monotonic()
        self._watch = Watch(request.stall, math.inf, now)
        self._look_at = now + _FIRST_LOOK_SECONDS
        self._ended_at: float | None = None
        self._progress, self._advances = 0.0, 0
        self._started = time.time()
        if not self._orders.attempt:
            self._order(attempt=len(list(store.read_attempts(board.out))) + 1)

    def tick(self) -> None:
        posts, now = self._board.posts(), time.monotonic()
        live = {name: post for name, post in posts.items() if not self._is_lost(name, post)}
        running = [self._pulse(name, post) for name, post in live.items() if not post.final]
        if any(post.final and name not in self._orders.judged for name, post in live.items()):
            self._ended_at = self._ended_at or now
            if not running or now - self._ended_at > _STRAGGLE_SECONDS:
                self._ended_at = None
                self._judge(Ending.EXIT)
        elif running and self._orders.hung:
            self._await_recovery(running)
        elif running and self._watch.stalled(running, now):
            self._judge(Ending.STALL)
        elif running and now > self._look_at and not self._orders.judged:
            self._look_at = now + min(now - self._began, _RAREST_LOOK_SECONDS)
            self._judge(Ending.CANCEL)

    def _is_lost(self, name: str, post: Post) -> bool:
        return not post.final and self._board.silence(name) > SILENT_SECONDS

    def _pulse(self, name: str, post: Post) -> NodePulse:
        """What a watcher said before it fell silent is no sign of work."""
        if self._board.silence(name) < _STRAGGLE_SECONDS:
            return post.pulse
        ranks = [replace(rank, busy=False) for rank in post.pulse.ranks]
        return replace(post.pulse, ranks=ranks, launcher_busy=False)

    def _await_recovery(self, nodes: list[NodePulse]) -> None:
        pulses = [pulse for node in nodes for pulse in node.ranks]
        progress = sum(pulse.progress for pulse in pulses)
        self._advances += progress != self._progress and not any(p.failed for p in pulses)
        self._progress = progress
        if self._advances > _TICKS_TO_RECOVER and not self._orders.kill:
            self._move_on()
            self._watch = Watch(self._request.stall, math.inf, time.monotonic())
            self._judge(Ending.CANCEL, news="rankcheck: the job is making progress again\n")

    def _move_on(self) -> None:
        """The stall stays on record, as an attempt that no longer stands."""
        *_, stall = store.read_attempts(self._board.out)
        stalls = [*self._orders.stalls, f"it stalled, and went on: {stall.message}"]
        self._order(hung=False, attempt=stall.attempt + 1, stalls=stalls[-10:])
        self._advances = 0

    def _judge(self, ending: Ending, news: str = "") -> None:
        """An `ending` of CANCEL is only a look at a job that goes on."""
        brief = ending == Ending.CANCEL
        posts = self._ask(brief)
        present = [
            n for n, post in posts.items() if post.final or post.answered == self._orders.asked
        ]
        ended = [name for name in present if posts[name].final]
        over = all(post.final or self._is_lost(name, post) for name, post in posts.items())
        stopped = any(post.stopped for post in posts.values())
        failed = any(posts[name].pulse.launcher_failed for name in ended)
        if ending != Ending.STALL:
            ending = Ending.EXIT if (over or failed) and not stopped else Ending.CANCEL
        launch = self._launch(filter(None, map(self._board.report, present)), ending)
        absent = sorted({post.host for name, post in posts.items() if name not in present})
        diagnosis = _with_absent(judged(launch), [] if _is_whole(launch) else absent)
        if diagnosis.status == Status.INCOMPLETE and ending == Ending.CANCEL and not stopped:
            diagnosis = replace(diagnosis, message="still running", details=[])

        if self._orders.hung and diagnosis.status == Status.PASSED and not self._orders.kill:
            self._move_on()
        told = self._orders.news
        if not self._orders.hung:  # Whatever ends a job that hangs is not why it failed.
            self._record(
                launch, replace(diagnosis, warnings=[*diagnosis.warnings, *self._orders.stalls])
            )
            if over or stopped or diagnosis.status == Status.FAILED:
                news = self._summary()
            elif ended:
                news = "rankcheck: the job goes on, on other nodes\n"
            else:
                self._summary()
        if over:
            self._board.close()
        hung = self._orders.hung or (ending == Ending.STALL and diagnosis.failure is not None)
        self._order(judged=ended, hung=hung, kill=hung and self._kills, news=news or told)
        if ending == Ending.STALL:
            self._watch = Watch(self._request.stall, math.inf, time.monotonic())

    def _ask(self, brief: bool) -> dict[str, Post]:
        """Have every watcher hand in a report, and return their posts as they then are."""
        self._order(asked=self._orders.asked + 1, brief=brief)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while True:
            posts = self._board.posts()
            if time.monotonic() > deadline or all(
                post.final or post.answered == self._orders.asked or self._is_lost(name, post)
                for name, post in posts.items()
            ):
                return posts
            time.sleep(0.2)

    def _launch(self, reports: Iterable[NodeReport], ending: Ending) -> LaunchEvidence:
        nodes = _without_replaced(reports)
        case = combined(nodes, ending, self._watch, Backend.GLOO)
        words = [str(self._request.script), *self._request.arguments]
        hosts = len({node.host for node in nodes})
        task = Task(
            command_case(words, len(case.ranks), hosts), (), settings=self._request.settings
        )
        started = min((node.started for node in nodes), default=self._started)
        ran = Ran(case, nodes)
        return LaunchEvidence(
            task, Turn(Stack()), case.backend, ran, hosts, started, time.time() - started
        )

    def _record(self, launch: LaunchEvidence, diagnosis: Diagnosis) -> None:
        out, case, number = self._board.out, launch.task.case, self._orders.attempt
        plan = Plan([case], [launch.turn.stack], [], set())
        manifest = manifest_of(self._request, plan, launch.backend, nodes=[], repeatable=False)
        earlier = list(store.read_attempts(out))
        with contextlib.closing(store.RunWriter(out, self._redactor)) as directory:
            name, stack = directory.case_id(case.id), launch.turn.stack.name
            directory.write_json(
                store.MANIFEST, replace(manifest, cases=[asdict(case) | {"id": name}])
            )
            folder = directory.add_evidence(case.id, stack, number, dict(files_of(launch)))
            for row in stacks_of(launch):
                directory.add_stack(row)
            rerun = shlex.join([*program(), *sys.argv[1:]])
            attempt = attempt_of(launch, diagnosis, number=number, folder=folder, rerun=rerun)
            with contextlib.suppress(Exception):
                attempt = with_bugs(attempt, launch)
            kept = [replace(a, case=name, retried=True) for a in earlier if a.attempt < number]
            directory.set_attempts([*kept, attempt])
            directory.write_verdict(verdict_of(manifest, [*kept, attempt]))
        for outdated in earlier[len(kept) :]:  # Its folder has the number of nodes in its name.
            if outdated.evidence not in (None, folder) and _is_ours(outdated):
                shutil.rmtree(out / str(outdated.evidence), ignore_errors=True)

    def _summary(self) -> str:
        """Write the reports, and return what `exec` would print."""
        from harness.comparison.compare import compare
        from harness.report.files import write_reports
        from harness.report.progress import Display
        from harness.report.summary import print_summary
        from harness.results.tables import load_run

        out, display = self._board.out, Display()
        run, verdict = load_run(out), store.read_verdict(out)
        assert verdict is not None
        display.console.file = text = io.StringIO()
        report = f"report: {out / write_reports(run)[0].name}"
        print_summary(run, out, compare(run), verdict, report, display)
        return text.getvalue()

    def _order(self, **changes: object) -> None:
        self._orders = replace(self._orders, **changes)  # type: ignore[arg-type]
        self._board.order(self._orders)


def _is_ours(attempt: Attempt) -> bool:
    return str(attempt.evidence).startswith("evidence/") and ".." not in str(attempt.evidence)


def _without_replaced(reports: Iterable[NodeReport]) -> list[NodeReport]:
    """A scheduler may start one node's part again, as Kubernetes does a pod."""
    nodes = sorted(reports, key=lambda node: node.started)
    latest = {rank.evidence.rank: node.started for node in nodes for rank in node.ranks}

    def replaced(rank: RankEvidence) -> bool:
        return rank.exit_time is not None and rank.exit_time < latest[rank.rank]

    return [node for node in nodes if not any(replaced(rank.evidence) for rank in node.ranks)]


def _is_whole(launch: LaunchEvidence) -> bool:
    """Whether every rank is accounted for, so that a lost watcher had a successor."""
    ranks = launch.result.case.ranks if isinstance(launch.result, Ran) else []
    return 1 < max((rank.world_size or 0 for rank in ranks), default=0) <= len(ranks)


def _with_absent(diagnosis: Diagnosis, hosts: list[str]) -> Diagnosis:
    if not hosts:
        return diagnosis
    lost = f"the watcher on {', '.join(hosts)} stopped answering"
    if diagnosis.status != Status.FAILED:
        return replace(diagnosis, status=Status.INCOMPLETE, message=lost, details=[lost])
    if diagnosis.culprits:
        return replace(diagnosis, details=[*diagnosis.details, lost])
    return replace(
        diagnosis,
        failure=diagnosis.failure or Failure.HANG,
        cause=Cause.NODE_LOST,
        culprit_nodes=hosts,
        message=lost,
        details=[diagnosis.message, *diagnosis.details],
        next=Cause.NODE_LOST.live_advice,
    )
