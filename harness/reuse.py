"""Runs cases one after another in the same ranks, and goes back to one at a time at any doubt.

A case passes in company only if its ranks then exit cleanly. When they don't, the case that they
were in runs alone. If it fails there too, that stands, and those before it run together again. If
it passes, they each run alone; and if none of them fails, the failure is recorded as it was seen.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from harness.cluster.scheduler import Scheduler
from harness.model.evidence import (
    CasePart,
    InCompany,
    LaunchEvidence,
    Ran,
    RankReport,
    Stopped,
    Unready,
)
from harness.model.launchers import Launcher
from harness.model.orders import LAST_START_SECONDS, Task
from harness.model.specs import Case
from harness.model.vocabulary import Ending, Status

_MOST_TOGETHER = 200
_SET_UP = ("init", "first_collective")


@dataclass
class _Doubt:
    """A failure in company, while launches of one case each find out whose it is."""

    seen: LaunchEvidence
    before: list[Case]
    alone: LaunchEvidence | None = None  # the case's own pass
    waiting: int = 0  # for so many of `before`
    guilty: list[str] = field(default_factory=list)


class Reuse:
    """Stands between a session and its scheduler. What it yields is evidence of one case each."""

    def __init__(self, scheduler: Scheduler, status: Callable[[LaunchEvidence], Status]) -> None:
        self._scheduler = scheduler
        self._status = status
        self._doubts: dict[tuple[str, str], _Doubt] = {}  # by the case and stack that run alone

    def run(self, tasks: Iterable[Task], fitted_once: bool) -> Iterator[LaunchEvidence]:
        for launch in self._scheduler.run(_gathered(tasks), fitted_once):
            if launch.task.company:
                yield from self._divide(launch)
            elif not launch.retried and (doubt := self._doubts.pop(_key(launch), None)):
                yield from self._weigh(doubt, launch)
            else:
                yield launch

    def _divide(self, launch: LaunchEvidence) -> Iterator[LaunchEvidence]:
        task, result = launch.task, launch.result
        cases = [task.case, *task.company]
        if isinstance(result, Unready) or launch.started is None:
            yield from (replace(launch, task=_of(task, [case])) for case in cases)
        elif isinstance(result, Stopped):
            yield replace(launch, task=_of(task, cases[:1]), retried=True)
            if not launch.retried:  # The scheduler has given up on them together.
                self._queue(task, cases, size=1)
        elif self._status(launch) == Status.PASSED:
            count = _begun(result)[0]
            for own in (_own(launch, result, number) for number in range(count)):
                if own.seconds > task.timeout:  # The launch had the time for several.
                    self._queue(task, [own.task.case], size=1)
                else:
                    yield own
            # The rest go in lots that will each fill their time, side by side where they fit.
            size = int(LAST_START_SECONDS * count / max(launch.seconds, 0.001)) + 1
            self._queue(task, cases[count:], size)
        else:
            fewest, most = _begun(result)
            number = max(fewest - 1, 0)
            self._queue(task, cases[number + 1 :], size=(len(cases) - number) // 2)
            seen = _failed(launch, result, number)
            if most <= 1 and result.case.ending != Ending.TIMEOUT:
                yield seen  # It was alone so far.
            else:
                self._ask(_Doubt(seen, cases[:number]), [cases[number]])

    def _weigh(self, doubt: _Doubt, launch: LaunchEvidence) -> Iterator[LaunchEvidence]:
        passed = self._status(launch) == Status.PASSED
        if doubt.alone is not None:
            yield launch
            doubt.waiting -= 1
            doubt.guilty += [launch.task.case.id] * (self._status(launch) == Status.FAILED)
        elif passed and self._status(doubt.seen) == Status.FAILED:
            doubt.alone, doubt.waiting = launch, len(doubt.before)
            self._ask(doubt, doubt.before)
        else:
            yield launch
            self._queue(launch.task, doubt.before, size=len(doubt.before))
            return
        if not doubt.waiting:
            told = InCompany(doubt.before, doubt.guilty)
            yield replace(doubt.alone if doubt.guilty else doubt.seen, in_company=told)

    def _ask(self, doubt: _Doubt, cases: list[Case]) -> None:
        stack = doubt.seen.turn.stack.name
        self._doubts |= {(case.id, stack): doubt for case in cases}
        self._queue(doubt.seen.task, cases, size=1)

    def _queue(self, like: Task, cases: Sequence[Case], size: int) -> None:
        for task in _in_lots(like, cases, size):
            self._scheduler.add(task)


def _gathered(tasks: Iterable[Task]) -> Iterator[Task]:
    alike: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        case = task.case
        if not task.reuse or case.skip:
            yield task
            continue
        for turn in task.turns:
            # Two folders may each have a module of the same name beside their suites.
            folder, needs = os.path.dirname(case.file), sorted(case.needs)
            key = folder, needs, case.ranks, case.nodes, case.timeout, case.device_id, turn
            alike[repr(key)].append(replace(task, turns=(turn,)))
    for own in alike.values():
        yield from _in_lots(own[0], [task.case for task in own], _MOST_TOGETHER)


def _in_lots(like: Task, cases: Sequence[Case], size: int) -> Iterator[Task]:
    size = min(max(size, 1), _MOST_TOGETHER)
    return (_of(like, cases[start : start + size]) for start in range(0, len(cases), size))


def _of(like: Task, cases: Sequence[Case]) -> Task:
    return replace(like, case=cases[0], company=tuple(cases[1:]))


def _key(launch: LaunchEvidence) -> tuple[str, str]:
    return launch.task.case.id, launch.turn.stack.name


def _begun(ran: Ran) -> tuple[int, int]:
    """The fewest and the most cases that any rank began."""
    counts = [len(rank.parts) for rank in ran.ranks]
    return min(counts), max(counts)


def _own(launch: LaunchEvidence, ran: Ran, number: int) -> LaunchEvidence:
    """One case's part of a launch that passed. Its operations have been judged with the whole."""

    def own(rank: RankReport) -> RankReport:
        part = rank.parts[number]
        evidence = replace(
            rank.evidence,
            finished=part.skipped is None,
            skipped=part.skipped,
            log="",
            groups=[],
            operations=[],
        )
        # NCCL's log is mostly about the communicator, which they all share.
        files = (rank.files if number == 0 else {}) | {"log": part.log}
        return replace(_with_part(rank, part), evidence=evidence, files=files)

    first = ran.ranks[0].parts
    began = first[number].started - first[0].started
    last = number == len(first) - 1
    ended = launch.seconds if last else first[number + 1].started - first[0].started
    return replace(
        _with_ranks(launch, ran, number, own),
        started=(launch.started or 0) + began,
        seconds=round(max(ended - began, 0), 3),
    )


def _failed(launch: LaunchEvidence, ran: Ran, number: int) -> LaunchEvidence:
    """All the evidence of a launch that failed, as that of the case that it was in."""

    def own(rank: RankReport) -> RankReport:
        return _with_part(rank, rank.parts[number]) if number < len(rank.parts) else rank

    return _with_ranks(launch, ran, number, own)


def _with_part(rank: RankReport, part: CasePart) -> RankReport:
    set_up = [metric for metric in rank.parts[0].metrics if metric.name in _SET_UP]
    metrics = part.metrics if part is rank.parts[0] else [*set_up, *part.metrics]
    return replace(rank, metrics=metrics, labels=part.labels, timeline=part.timeline, parts=[])


def _with_ranks(
    launch: LaunchEvidence, ran: Ran, number: int, own: Callable[[RankReport], RankReport]
) -> LaunchEvidence:
    nodes = [
        replace(node, ranks=[own(rank) for rank in node.ranks], start=Launcher.REUSE)
        for node in ran.nodes
    ]
    result = replace(ran, nodes=nodes)
    result = replace(result, case=replace(ran.case, ranks=[r.evidence for r in result.ranks]))
    case = (launch.task.case, *launch.task.company)[number]
    return replace(launch, task=_of(launch.task, [case]), result=result, exclusive=False)
