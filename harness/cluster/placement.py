"""Which nodes a case's ranks go on. Plain arithmetic, with no Ray in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.model.orders import Task
from harness.text import plural


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    address: str
    slots: int  # GPUs, or CPUs where the cluster has no GPU
    limit: int  # the most ranks it can hold; past `slots`, they share
    free: int = 0  # slots that no other job holds
    labels: dict[str, str] = field(default_factory=dict, compare=False)
    started: bool = True  # False for one that the autoscaler could add

    def is_called(self, name: str) -> bool:
        return name in (self.host, self.address, self.id, self.host.partition(".")[0])


@dataclass(frozen=True)
class Demand:
    ranks: int
    nodes: int | None = None  # None: as few as hold the ranks
    hosts: tuple[str, ...] = ()  # exactly these, in this order
    exclusive: bool = False

    @classmethod
    def of(cls, task: Task) -> Demand:
        return cls(task.case.ranks, task.case.nodes, task.hosts, task.exclusive)


@dataclass(frozen=True)
class Share:
    node: Node
    ranks: int
    slots: int


def spread(demand: Demand, nodes: Sequence[Node]) -> list[int] | None:
    """Ranks for each node, as even as their sizes allow. None if the cluster can't hold them.

    It goes by the nodes' sizes, not by what is free, so that a case has one shape all run long.
    Nodes that an autoscaler could add count only if those that are running are too few.
    """
    started = [node for node in nodes if node.started]
    if len(started) < len(nodes) and (counts := spread(demand, started)):
        return counts
    if demand.hosts:
        named = [next((n for n in nodes if n.is_called(host)), None) for host in demand.hosts]
        chosen = [node for node in named if node is not None]
        if len(chosen) < len(named):
            return None
    else:
        chosen = sorted(nodes, key=lambda node: -node.slots)[: demand.nodes]
    fixed = len(demand.hosts) or demand.nodes
    if fixed and not len(chosen) == fixed <= demand.ranks:
        return None
    sizes = [node.slots for node in chosen]
    if sum(sizes) < demand.ranks:
        sizes = [node.limit for node in chosen]
        return _level(demand.ranks, sizes) if sum(sizes) >= demand.ranks else None
    if not fixed:
        held = 0
        sizes = [size for size in sizes if (held := held + size) - size < demand.ranks]
    return _level(demand.ranks, sizes)


def _level(ranks: int, sizes: Sequence[int]) -> list[int]:
    counts = [0] * len(sizes)
    smallest_first = sorted(range(len(sizes)), key=lambda index: (sizes[index], -index))
    for position, index in enumerate(smallest_first):
        counts[index] = min(sizes[index], ranks // (len(sizes) - position))
        ranks -= counts[index]
    return counts


def fit(
    demand: Demand, counts: Sequence[int], nodes: Sequence[Node], available: Mapping[str, int]
) -> list[Share] | None:
    """Put a spread on nodes with enough slots available, leaving the emptiest for larger cases."""
    crowded = demand.hosts or _crowded(counts, nodes)
    unused = sorted(nodes, key=lambda node: (available.get(node.id, 0), _in_order(node)))
    shares = []
    for position, ranks in enumerate(counts):
        for node in unused:
            slots = node.slots if demand.exclusive else min(ranks, node.slots)
            named = not demand.hosts or node.is_called(demand.hosts[position])
            holds = ranks <= (node.limit if crowded else node.slots)
            if named and holds and available.get(node.id, 0) >= slots:
                shares.append(Share(node, ranks, slots))
                unused.remove(node)
                break
        else:
            return None
    return shares if demand.hosts else sorted(shares, key=lambda share: _in_order(share.node))


def _crowded(counts: Sequence[int], nodes: Sequence[Node]) -> bool:
    sizes = sorted((node.slots for node in nodes), reverse=True)
    return any(ranks > size for ranks, size in zip(counts, sizes, strict=False))


def _in_order(node: Node) -> tuple[int, str, str]:
    return len(node.host), node.host, node.id  # node2 before node10


def to_reserve(demands: Mapping[Demand, int], nodes: Sequence[Node]) -> dict[str, int]:
    """Free slots by node id: what the largest cases need, then more while cases would use them."""
    free = {node.id: node.free for node in nodes}
    reserved: Counter[str] = Counter()
    for demand in sorted(demands, key=lambda demand: -demand.ranks):
        if (counts := spread(demand, nodes)) is None:
            continue
        for _ in range(demands[demand]):
            rest = {node: slots - reserved[node] for node, slots in free.items()}
            if beside := fit(demand, counts, nodes, rest):
                reserved.update({share.node.id: share.slots for share in beside})
                continue
            if not fit(demand, counts, nodes, reserved):
                for share in fit(demand, counts, nodes, free) or ():
                    reserved[share.node.id] = max(reserved[share.node.id], share.slots)
            break
    return dict(+reserved)


def shortfall(demand: Demand, nodes: Sequence[Node], unit: str) -> str:
    """The arithmetic of a demand that the cluster can't hold."""
    wanted = len(demand.hosts) or demand.nodes
    if wanted and wanted > demand.ranks:
        return f"{demand.ranks} ranks can't be spread over {wanted} nodes"
    if absent := [host for host in demand.hosts if not any(n.is_called(host) for n in nodes)]:
        return f"needs {', '.join(absent)}, which the cluster doesn't have"
    where = f" on {plural(wanted, 'node')}" if wanted else ""
    total = sum(node.limit for node in nodes)
    return (
        f"needs {demand.ranks} ranks{where}; the cluster has "
        f"{describe([node.limit for node in nodes], unit)} = {total}"
    )


def describe(sizes: Sequence[int], unit: str) -> str:
    """2 nodes x 8 GPUs + 1 node x 4 GPUs"""
    kinds = sorted(Counter(sizes).items(), reverse=True)
    parts = [f"{plural(n, 'node')} x {plural(size, unit)}" for size, n in kinds]
    return " + ".join(parts) or "no usable node"
