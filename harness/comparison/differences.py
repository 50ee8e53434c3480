"""What differs between the two sides of a comparison, apart from their results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from harness.comparison.sides import Pair, Side
from harness.model.records import StackOnNode
from harness.redact import Redactor

_KINDS = [
    "version", "commit", "tag", "variable", "nccl.conf", "network", "hardware", "package", "path"
]  # fmt: skip


@dataclass(frozen=True)
class Difference:
    stack: str
    baseline: str
    kind: str  # one of _KINDS
    name: str
    before: str | None  # None: unset, or not loaded
    after: str | None

    @property
    def title(self) -> str:
        where = {"nccl.conf": " in nccl.conf", "path": " loaded from"}
        return "tag " * (self.kind == "tag") + self.name + where.get(self.kind, "")


def describe(side: Side) -> dict[tuple[str, str], str]:
    """A stack's facts by kind and name. Where its nodes disagree, each value names its hosts."""
    nodes = [node for node in side.nodes if node.error is None]
    hosts: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        for kind, name, value in _facts(node):
            hosts[kind, name][value].append(node.host)
    manifest = side.run.manifest
    facts: dict[tuple[str, str], str] = {("network", "backend"): manifest.backend}
    if manifest.commit:
        facts["commit", "commit"] = manifest.commit
    for name, _, value in (tag.partition("=") for tag in manifest.tags):
        facts["tag", name] = value or "set"
    for key, values in hosts.items():
        # A node learns its transports and libraries only from the cases that ran on it.
        known_on = sum(map(len, values.values()))
        partly_set = key[0] in ("variable", "nccl.conf") and known_on < len(nodes)
        if len(values) == 1 and not partly_set:
            facts[key] = next(iter(values))
        else:
            facts[key] = "; ".join(f"{value} on {_few(values[value])}" for value in sorted(values))
    return facts


def find_differences(pair: Pair) -> list[Difference]:
    old, new = describe(pair.baseline), describe(pair.candidate)
    # An unusable stack says nothing, and nccl-tests output little unless it is JSON.
    sides = pair.baseline, pair.candidate
    partial = pair.overlaid or any(
        all(node.error or (side.imported and not node.settings) for node in side.nodes)
        for side in sides
    )
    keys = old.keys() & new.keys() if partial else old.keys() | new.keys()
    # Earlier releases recorded neither, which doesn't mean that every package was added.
    unknown = {"commit", "package"} - ({kind for kind, _ in old} & {kind for kind, _ in new})
    changed = {key for key in keys if old.get(key) != new.get(key) and key[0] not in unknown}
    for kind, name in list(changed):
        if kind == "version":
            package = "package", str(canonicalize_name(name))
            if (kind, name) in old.keys() & new.keys():
                changed.discard(package)
            elif package in old.keys() & new.keys():
                # Both have it, and the cases of only one happened to load it.
                changed -= {(kind, name), ("path", name)}
    # Another version is of course another file.
    changed -= {("path", name) for kind, name in changed if kind == "version"}
    return [
        Difference(pair.candidate.label, pair.baseline.label, *key, old.get(key), new.get(key))
        for key in sorted(changed, key=lambda key: (_KINDS.index(key[0]), key[1]))
    ]


def unlike_conditions(pair: Pair) -> Iterator[str]:
    """Warnings that two sides' timings differ for reasons other than their stacks."""
    old, new = pair.baseline, pair.candidate
    if pair.alternated:
        return
    for what, before, after in (
        ("backends", [old.run.manifest.backend], [new.run.manifest.backend]),
        ("GPUs", *([gpu for node in side.nodes for gpu in node.gpus] for side in (old, new))),
        ("CPUs", *([node.cpu for node in side.nodes if node.cpu] for side in (old, new))),
        ("profiles", *([] if s.imported else [s.run.manifest.profile] for s in (old, new))),
    ):
        if before and after and set(before) != set(after):
            yield (
                f"{old.label} and {new.label} ran with different {what} ({_few(before)} against "
                f"{_few(after)}), so a change in speed may not come from the stack."
            )
    spans = [(old.outcomes.get(case), new.outcomes.get(case)) for case in pair.cases]
    moved = sum(
        a.launches[0][0].nodes != b.launches[0][0].nodes
        for a, b in spans
        if a and b and a.launches and b.launches and a.telling.nodes and b.telling.nodes
    )
    if moved:
        yield (
            f"{old.label} and {new.label} spread {moved} of their cases over different numbers "
            "of nodes, so a change in speed may not come from the stack."
        )


def _facts(node: StackOnNode) -> Iterator[tuple[str, str, str]]:
    asked = {name: str(value) for name, value in (node.asked.get("env") or {}).items()}
    for kind, values in (
        ("version", node.versions),
        ("package", node.packages),
        ("path", node.paths),
        ("variable", {**Redactor().variables(asked), **node.settings}),
        ("nccl.conf", node.nccl_config),
    ):
        yield from ((kind, name, str(value)) for name, value in values.items() if value is not None)
    for kind, name, items in (
        ("version", "pip", node.asked.get("pip") or []),
        ("network", "transports", node.transports),
        ("network", "interfaces", node.interfaces),
        ("hardware", "GPU", node.gpus),
        ("hardware", "CPU", [node.cpu] if node.cpu else []),
    ):
        if items:
            yield kind, name, ", ".join(sorted(set(items)))


def _few(names: Iterable[str]) -> str:
    unique = sorted(set(names))
    return ", ".join(unique[:4]) + (f" and {len(unique) - 4} more" if len(unique) > 4 else "")
