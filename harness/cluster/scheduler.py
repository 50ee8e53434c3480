"""Runs tasks on the cluster, side by side where they fit, and gives back their evidence."""

from __future__ import annotations

import contextlib
import errno
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial

from harness.cluster.client import AgentError, Cancelled, Cluster, NodeLost, ask
from harness.cluster.launch import launch
from harness.cluster.placement import Demand, Node, Share, fit, shortfall, spread
from harness.cluster.pool import HeldNode, SlotPool
from harness.diagnosis.progress import starting_allowance
from harness.model.evidence import LaunchEvidence, Obstacle, Ran, Stopped, Unready
from harness.model.orders import Shipment, Task, Turn
from harness.node.agent import imports_of
from harness.node.inspection import HostFacts

_MOST_AT_ONCE = 256
_WARMED_AT_ONCE = 6
_RETRIES = 2
_CANCEL_SECONDS = 20.0


@dataclass(frozen=True, eq=False)
class _Placed:
    task: Task
    retries: int
    nodes: list[HeldNode]
    taken: list[list[int]]  # for each node, the slots that it holds
    layout: list[list[str]]
    whole_nodes: bool  # no other job can be on them


@dataclass(frozen=True)
class _Ended:
    """A task has left its slots."""

    placed: _Placed
    remaining: tuple[Turn, ...] = ()  # cut off by a lost node or a process that won't die
    loss: NodeLost | None = None
    stuck: tuple[int, ...] = ()  # ranks, by their place in the layout


#: Takes a job's output, with its case and its stack.
Listener = Callable[[str, str, list[str]], None]


class Scheduler:
    """Its reservation lasts from one `run` to the next, so use it as a context manager."""

    def __init__(
        self, cluster: Cluster, shipment: Shipment, say: Callable[[str], None], hear: Listener
    ) -> None:
        self._hear = hear
        self._cancelled = threading.Event()
        self._cluster = cluster
        self._say = say
        self._pool = SlotPool(cluster, shipment, say)
        self._nodes: list[Node] = []
        self._spreads: dict[Demand, list[int]] = {}
        self._pending: dict[Demand, deque[tuple[Task, int]]] = {}
        self._threads: dict[_Placed, threading.Thread] = {}
        self._inbox: queue.SimpleQueue[LaunchEvidence | _Ended | BaseException | partial[None]]
        self._inbox = queue.SimpleQueue()

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.release()
        for thread in self._threads.values():
            thread.join(timeout=2)

    def running(self) -> list[str]:
        return [placed.task.case.id for placed in list(self._threads)]

    def run(self, tasks: Iterable[Task], fitted_once: bool = False) -> Iterator[LaunchEvidence]:
        """Yield evidence for every turn of every task, as each ends. Read it to its end.

        `fitted_once` says that the cluster could hold these tasks at an earlier time.
        """
        for task in tasks:
            if task.case.skip:
                yield from self._not_run(task, Stopped(Obstacle.EXCLUDED, task.case.skip))
            else:
                self.add(task)
        yield from self._survey(Obstacle.NO_LONGER_FITS if fitted_once else Obstacle.TOO_LARGE)
        self._warm()
        while self._pending or self._threads:
            if self._pending.keys() - self._spreads.keys():
                yield from self._survey()
                continue
            self._start_what_fits()
            if not self._threads:
                yield from self._reserve_anew()
                continue
            message = self._inbox.get()
            if isinstance(message, BaseException):
                raise message
            if isinstance(message, _Ended):
                yield from self._retire(message)
            elif isinstance(message, partial):
                message()
            else:
                yield message

    def cancel(self) -> Iterator[LaunchEvidence]:
        """In place of the rest of a `run`: end users' jobs, and yield their logs and stacks."""
        self._cancelled.set()
        jobs = {placed for placed in self._threads if placed.task.case.function is None}
        with contextlib.suppress(queue.Empty):
            while jobs:
                message = self._inbox.get(timeout=_CANCEL_SECONDS)
                if isinstance(message, _Ended):
                    jobs.discard(message.placed)
                elif isinstance(message, partial):
                    message()
                elif isinstance(message, LaunchEvidence) and not message.task.case.function:
                    yield message

    def add(self, task: Task) -> None:
        """One more for the `run` that is under way."""
        self._pending.setdefault(Demand.of(task), deque()).append((task, 0))

    def inspect(self) -> dict[str, HostFacts]:
        """By host, of the held nodes that answer."""
        calls = {client: client.inspect() for client in self._pool.clients}
        facts = {}
        for client in calls:
            with contextlib.suppress(NodeLost, AgentError):
                (facts[client.node.host],) = ask([client], calls.__getitem__)
        return facts

    def _survey(
        self, obstacle: Obstacle = Obstacle.NO_LONGER_FITS, loss: NodeLost | None = None
    ) -> Iterator[LaunchEvidence]:
        """Look at the cluster again, and turn away the cases that it can't hold."""
        self._nodes = self._pool.nodes()
        self._spreads = {}
        for demand in list(self._pending):
            if counts := spread(demand, self._nodes):
                self._spreads[demand] = counts
                continue
            reason = shortfall(demand, self._nodes, self._cluster.unit)
            if loss:
                stopped = Stopped(obstacle, f"{loss}; {reason}", loss.node.host)
            else:
                stopped = Stopped(obstacle, reason)
            yield from self._turn_away(demand, stopped)

    def _turn_away(self, demand: Demand, stopped: Stopped) -> Iterator[LaunchEvidence]:
        for task, _ in self._pending.pop(demand):
            yield from self._not_run(task, stopped)

    def _not_run(self, task: Task, stopped: Stopped) -> Iterator[LaunchEvidence]:
        for turn in task.turns:
            yield LaunchEvidence(task, turn, turn.backend or self._cluster.backend, stopped)

    def _reserve_anew(self) -> Iterator[LaunchEvidence]:
        demands = {demand: len(tasks) for demand, tasks in self._pending.items()}
        if gave_up := self._pool.renew(demands):
            # Whatever else is pending didn't fit the free slots either.
            for demand in demands:
                yield from self._turn_away(demand, Stopped(Obstacle.NOT_GRANTED, gave_up))
        yield from self._survey()
        self._warm()

    def _warm(self) -> None:
        """Build and import everything first, so that none of it disturbs a timing."""
        nodes = self._pool.clients
        if not nodes:
            return
        wanted = {
            (repr(turn), imports_of(task.case)): (turn, task)
            for tasks in self._pending.values()
            for task, _ in tasks
            for turn in (replace(turn, repeat=1) for turn in task.turns)
        }

        def warm(turn: Turn, task: Task) -> None:
            backend = turn.backend or self._cluster.backend
            patience = starting_allowance(task.settings.stall)
            ask(nodes, lambda node: node.warm(turn.stack, backend, task.case, patience), limit=None)

        threads = ThreadPoolExecutor(_WARMED_AT_ONCE)
        try:
            # One stack after another would have every thread wait for the same build.
            order = sorted(wanted, key=lambda key: key[1])
            futures = [threads.submit(warm, *wanted[key]) for key in order]
            busy = True
            while busy:
                busy = bool(wait(futures, timeout=1).not_done)
                for client, news in zip(nodes, ask(nodes, lambda node: node.news()), strict=True):
                    for line in news:
                        self._say(f"{client.node.host}: {line}")
        except NodeLost as loss:
            self._pool.lose(loss)
        finally:
            # What failed here fails again in each launch, which reports it.
            threads.shutdown(wait=False, cancel_futures=True)

    def _start_what_fits(self) -> None:
        held = self._pool.held
        nodes = [node for node in self._nodes if node.id in held]
        # Small cases first: they fail soonest, and left to the end they would idle the rest.
        for demand, tasks in sorted(self._pending.items(), key=lambda item: item[0].ranks):
            while tasks and len(self._threads) < _MOST_AT_ONCE:
                free = {node.id: len(held[node.id].free) for node in nodes}
                shares = fit(demand, self._spreads[demand], nodes, free)
                if shares is None:
                    break
                placed = self._place(*tasks.popleft(), shares)
                thread = threading.Thread(target=self._take_turns, args=(placed,), daemon=True)
                self._threads[placed] = thread
                thread.start()
            if not tasks:
                del self._pending[demand]

    def _place(self, task: Task, retries: int, shares: list[Share]) -> _Placed:
        nodes = [self._pool.held[share.node.id] for share in shares]
        taken, layout = [], []
        for position, (held, share) in enumerate(zip(nodes, shares, strict=True)):
            slots, held.free = held.free[: share.slots], held.free[share.slots :]
            held.running += 1
            held.starts += 1
            used = [slots[slot] for slot in task.slots[position]] if task.slots else slots
            used = used[: share.ranks]
            taken.append(slots)
            layout.append(
                [held.slots[used[rank * len(used) // share.ranks]] for rank in range(share.ranks)]
            )
        whole = all(
            len(h.slots) >= share.node.slots for h, share in zip(nodes, shares, strict=True)
        )
        return _Placed(task, retries, nodes, taken, layout, whole)

    def _take_turns(self, placed: _Placed) -> None:
        turns, ended = placed.task.turns, _Ended(placed)
        try:
            for position, turn in enumerate(turns):
                evidence, loss = self._take_turn(placed, turn)
                self._inbox.put(evidence)
                stuck = _unkillable(evidence)
                if self._cancelled.is_set():
                    break
                if loss or stuck:
                    ended = _Ended(placed, turns[position + (not evidence.retried) :], loss, stuck)
                    break
            self._inbox.put(ended)
        except Cancelled:
            pass
        except BaseException as error:
            self._inbox.put(error)
            self._inbox.put(ended)  # or `cancel` would wait for it

    def _take_turn(self, placed: _Placed, turn: Turn) -> tuple[LaunchEvidence, NodeLost | None]:
        backend, clients = turn.backend or self._cluster.backend, [h.client for h in placed.nodes]
        before = [held.starts for held in placed.nodes]
        alone = all(held.running == 1 for held in placed.nodes)
        started, loss = time.time(), None
        result: Ran | Unready | Stopped

        def heard(output: list[str]) -> None:
            self._inbox.put(partial(self._hear, placed.task.case.id, turn.stack.name, output))

        try:
            result, seconds = launch(
                clients, placed.layout, placed.task, turn.stack, backend, heard, self._cancelled
            )
        except (AgentError, NodeLost) as error:
            loss = error if isinstance(error, NodeLost) else None
            result = Stopped(_obstacle(error), str(error), error.node.host)
            seconds = time.time() - started
        alone = alone and before == [held.starts for held in placed.nodes]
        # A case that ran out of memory with no other beside it would only do so again.
        hopeless = alone and loss is not None and loss.out_of_memory
        evidence = LaunchEvidence(
            placed.task,
            turn,
            backend,
            result,
            nodes=len(clients),
            started=started,
            seconds=round(seconds, 3),
            exclusive=alone and placed.whole_nodes,
            retried=loss is not None and placed.retries < _RETRIES and not hopeless,
        )
        return evidence, loss

    def _retire(self, ended: _Ended) -> Iterator[LaunchEvidence]:
        placed, loss, quarantined = ended.placed, ended.loss, self._pool.quarantined
        self._threads.pop(placed).join()
        gpus = [
            (held.client.node, gpu)
            for held, own in zip(placed.nodes, placed.layout, strict=True)
            for gpu in own
        ]
        for node, gpu in (gpus[rank] for rank in ended.stuck if rank < len(gpus)):
            if gpu:
                quarantined[node.id].add(gpu)
                self._say(f"GPU {gpu} of {node.host} holds a process that won't die: out of use")
        for held, taken in zip(placed.nodes, placed.taken, strict=True):
            out = quarantined[held.client.node.id]
            held.free = sorted(held.free + [slot for slot in taken if held.slots[slot] not in out])
            held.running -= 1
        out_of_memory = loss is not None and loss.out_of_memory
        if loss:
            self._pool.lose(loss, blameless=out_of_memory)
        if ended.remaining:
            # Cases that ran out of memory together go again one at a time, to show whose it was.
            exclusive = placed.task.exclusive or out_of_memory
            task = replace(placed.task, turns=ended.remaining, exclusive=exclusive)
            queued = self._pending.setdefault(Demand.of(task), deque())
            queued.appendleft((task, placed.retries + 1))
        if loss or ended.stuck:
            yield from self._survey(loss=loss)


def _unkillable(evidence: LaunchEvidence) -> tuple[int, ...]:
    nodes = evidence.result.nodes if isinstance(evidence.result, Ran) else []
    ranks = (rank.evidence for node in nodes for rank in node.ranks)
    return tuple(place for place, rank in enumerate(ranks) if rank.unkillable)


def _obstacle(error: AgentError | NodeLost) -> Obstacle:
    if isinstance(error, NodeLost):
        return Obstacle.NODE_OUT_OF_MEMORY if error.out_of_memory else Obstacle.NODE_LOST
    full = isinstance(error.error, OSError) and error.error.errno in (errno.ENOSPC, errno.EDQUOT)
    return Obstacle.DISK_FULL if full else Obstacle.HARNESS_ERROR
