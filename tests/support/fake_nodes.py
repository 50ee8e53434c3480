"""A cluster with no Ray and no ranks, under the real command, session and scheduler."""

import contextlib
import io
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, replace
from unittest import mock

from harness.cli.app import exit_status
from harness.cluster.client import AgentError, Cluster, NodeClient, NodeLost
from harness.cluster.placement import Node
from harness.model.evidence import (
    CALLS,
    CasePart,
    Group,
    NodePulse,
    NodeReport,
    Operation,
    Pulse,
    Raised,
    RankEvidence,
    RankReport,
    Readiness,
)
from harness.model.records import Metric
from harness.model.vocabulary import Backend
from harness.node.inspection import HostFacts


def passes(order, rank, **changes):
    """The report of a rank that did one all_reduce and left. `changes` are to its evidence."""
    evidence = RankEvidence(
        rank,
        phase="teardown",
        finished=True,
        exit_code=0,
        groups=[Group("0", tuple(range(order.case.ranks)), "world")],
        operations=[Operation(CALLS, "0", 1, "all_reduce", True, 4, "float32", "SUM")],
    )
    loaded = {"versions": {"torch": "2.13.0"}, "paths": {}, "gpu": None}
    return RankReport(
        replace(evidence, **changes),
        files={"log": ""},
        metrics=[Metric(rank, "all_reduce", "s", 1e-3, [1e-3], 1024)],
        loaded=loaded | {"settings": {}, "nccl_config": {}},
    )


def raises(order, rank, message="no such sample", **fields):
    error = Raised("KeyError", message, own=True, **fields)
    return passes(order, rank, phase="run", finished=False, exit_code=1, error=error)


class FakeCluster(Cluster):
    """`play(order, rank)` gives each rank's report, or raises what the node's client should."""

    def __init__(self, play=passes, hosts=("a",), slots=4, resource="CPU"):
        self.play = play
        self.readiness = lambda host, stack, case: Readiness()
        self.alive = {host: Node(host, host, host, slots, slots, slots) for host in hosts}
        self.grants = True
        self.most_in_company = None
        self.printed = self.printed_last = ()  # by a job, at each pulse and as it is stopped
        self.launches = Counter()  # by case id
        self.orders = []
        self.backend, self.resource = Backend.GLOO, resource
        self.embedded, self.environment = True, {}

    def nodes(self):
        return list(self.alive.values())

    def node_ids(self):
        return set(self.alive)

    def reserve(self, claims):
        return _Reservation(self, claims)

    def lose(self, host, for_good=False, **how):
        """For `play` to raise."""
        return NodeLost((self.alive.pop if for_good else self.alive.get)(host), "it died", **how)

    @contextlib.contextmanager
    def connect(self, options):
        self.options = options
        yield self

    def rankcheck(self, *arguments, may_break=False):
        """Run the command in this process."""
        words, output = [str(word) for word in arguments], io.StringIO()
        with (
            mock.patch("harness.session.connect", self.connect),
            mock.patch("sys.argv", ["rankcheck", *words]),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            finished = Finished(exit_status(words), output.getvalue())
        # Its status is that of an incomplete run, which a test may be expecting.
        assert may_break or "the harness itself failed" not in finished.output, finished.output
        return finished


@dataclass
class Finished:
    status: int
    output: str

    @property
    def last_line(self):
        return self.output.splitlines()[-1]


class _Reservation:
    def __init__(self, cluster, claims):
        self._cluster, self._claims, self._released = cluster, claims, threading.Event()

    def granted(self, seconds):
        return self._cluster.grants

    def start_agents(self, shipment):
        agents = {}
        for slots, labels in self._claims:
            node = self._cluster.alive[labels["ray.io/node-id"]]
            agent = _Agent(self._cluster, node, slots)
            agents[NodeClient(node, agent.send, lambda: None, self._released)] = slots
        return agents

    def release(self, agents, until_free):
        self._released.set()


def _play(cluster, order):
    """A node's reports. To `play`, an order's `company` is the cases before its own."""
    cases = [order.case, *order.company]
    ranks = range(order.first_rank, order.first_rank + len(order.gpus))
    parts, at_exit = {rank: [] for rank in ranks}, {}
    for number, case in enumerate(cases[: cluster.most_in_company]):
        cluster.launches[case.id] += order.node_index == 0
        own = replace(order, case=case, company=tuple(cases[:number]))
        reports = {rank: cluster.play(own, rank) for rank in ranks}
        if not order.company:
            return reports
        for rank, report in reports.items():
            log, skipped = report.files["log"], report.evidence.skipped
            parts[rank].append(CasePart(number, log, report.metrics, skipped=skipped))
        if all(report.evidence.skipped for report in reports.values()):
            reports = {rank: passes(order, rank) for rank in ranks}
        if not all(report.evidence.finished for report in reports.values()):
            at_exit = {}
            break
        at_exit |= {rank: report for rank, report in reports.items() if report.evidence.exit_code}
    return {
        rank: replace(report, parts=parts[rank]) for rank, report in (reports | at_exit).items()
    }


class _Agent:
    def __init__(self, cluster, node, slots):
        self._cluster, self._node, self._slots, self._reports = cluster, node, slots, {}

    def send(self, method, arguments, keywords):
        answer = Future()
        try:
            answer.set_result(getattr(self, method)(*arguments, **keywords))
        except OSError as error:
            answer.set_exception(AgentError(self._node, error))
        except BaseException as error:
            answer.set_exception(error)
        return answer

    def gpus(self):
        return [str(slot) for slot in range(self._slots)]

    def inspect(self):
        return HostFacts(shm_free=2**40, resolves_to=["192.0.2.1"], acs=[])

    def news(self):
        return []

    def warm(self, stack, backend, case, patience):
        return self._cluster.readiness(self._node.host, stack, case)

    def listen(self, key):
        return 29500

    def start(self, order, patience):
        self._cluster.orders.append(order)
        everyone = _play(self._cluster, order)
        reports = []
        for rank, gpu in enumerate(order.gpus, order.first_rank):
            report = everyone[rank]
            located = replace(report.evidence, host=self._node.host, gpu=gpu or None)
            reports.append(replace(report, evidence=located))
        self._reports[order.key] = reports

    def watch(self, key, seconds):
        ranks = [report.evidence for report in self._reports[key]]
        pulses = [
            Pulse(r.phase, 0, False, False, r.exit_code is not None, r.finished, bool(r.skipped))
            for r in ranks
        ]
        pulses = [replace(p, exit_code=r.exit_code) for p, r in zip(pulses, ranks, strict=True)]
        over = all(pulse.exited for pulse in pulses)
        time.sleep(0 if over else 0.02)
        return NodePulse(pulses, over, output=list(self._cluster.printed))

    def freeze(self, key):
        return list(self._cluster.printed_last)

    def finish(self, key):
        return NodeReport(self._node.host, self._reports.pop(key))

    def abandon(self, key):
        self._reports.pop(key, None)
