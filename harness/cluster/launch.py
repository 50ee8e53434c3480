"""Runs one launch across its nodes, from the driver, and gathers their evidence."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Sequence

from harness.cluster.client import ANSWER_SECONDS, NodeClient, ask
from harness.diagnosis.progress import Watch, combined, starting_allowance
from harness.model.evidence import Obstacle, Ran, Stopped, Unready
from harness.model.orders import LAST_START_SECONDS, Order, Task
from harness.model.specs import Stack
from harness.model.vocabulary import Backend, Ending
from harness.node.launchers import cannot_launch
from harness.node.variables import shares_gpus

_PULSE_SECONDS = 0.25


def launch(
    nodes: Sequence[NodeClient],
    layout: list[list[str]],
    task: Task,
    stack: Stack,
    backend: Backend,
    heard: Callable[[list[str]], None] = lambda output: None,
    cancelled: threading.Event | None = None,
) -> tuple[Ran | Unready | Stopped, float]:
    """What came of it, and the seconds that it ran. Raises NodeLost, AgentError or Cancelled."""
    case, settings = task.case, task.settings
    patience = starting_allowance(settings.stall)
    readiness = ask(nodes, lambda node: node.warm(stack, backend, case, patience), limit=None)
    if not all(node.ready for node in readiness):
        hosts = (client.node.host for client in nodes)
        return Unready(list(zip(hosts, readiness, strict=True))), 0.0
    if reason := cannot_launch(case.start, layout):
        return Stopped(Obstacle.EXCLUDED, reason), 0.0

    key = secrets.token_hex(6)
    timeout = task.timeout + LAST_START_SECONDS * bool(task.company)
    started = time.monotonic()
    try:
        (port,) = ask(nodes[:1], lambda node: node.listen(key))
        master = nodes[0].node.address
        orders = {
            node: Order(
                key,
                case,
                stack,
                backend,
                layout,
                index,
                master,
                port,
                timeout,
                settings,
                task.company,
            )
            for index, node in enumerate(nodes)
        }
        ask(nodes, lambda node: node.start(orders[node], patience))
        watch = Watch(settings.stall, timeout, started)
        ending = None
        while ending is None:
            pulses = ask(nodes, lambda node: node.watch(key, _PULSE_SECONDS))
            if output := [piece for pulse in pulses for piece in pulse.output]:
                heard(output)
            ending = watch.update(pulses, time.monotonic())
            if cancelled and cancelled.is_set():
                ending = ending or Ending.CANCEL
        seconds = time.monotonic() - started
        last = ask(nodes, lambda node: node.freeze(key), limit=3 * ANSWER_SECONDS)
        if output := [piece for pieces in last for piece in pieces]:
            heard(output)
        reports = ask(nodes, lambda node: node.finish(key), limit=6 * ANSWER_SECONDS)
    except BaseException:
        for node in nodes:
            node.abandon(key)
        raise
    return Ran(combined(reports, ending, watch, backend), reports, shares_gpus(layout)), seconds
