"""Smaller forms of a case: fewer nodes, fewer ranks and simpler parameters."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from harness.text import plural
from harness.triage.trials import Trials, boundary
from harness.triage.variant import Outcome, Remedy, Subject, Variant

# Past this, only divisors and powers of two are likely to suit a parallel layout.
_EVERY_COUNT_UP_TO = 32
_MOST_VALUES = 3
_LAUNCHES_OF_A_REPRODUCER = 3


def fewer_ranks(subject: Subject, trials: Trials) -> Remedy | None:
    passing, failing = boundary(_rank_steps(subject, subject.original), trials, eager=2)
    if passing is None:
        return None
    return _size_finding("ranks", passing.case.ranks, failing.case.ranks, failing, passing)


def fewer_nodes(subject: Subject, trials: Trials) -> Remedy | None:
    passing, failing = boundary(_node_steps(subject, subject.original), trials, eager=2)
    if passing is None:
        return None
    if passing.case.ranks != failing.case.ranks:
        text = f"with {_shape(passing)} (it fails with {_shape(failing)})"
        return Remedy("nodes", text, failing, [passing])
    return _size_finding("nodes", passing.nodes, failing.nodes, failing, passing)


def simpler_value(subject: Subject, trials: Trials, name: str) -> Remedy | None:
    failing = subject.original
    if _is_number(failing.case.params[name]):
        passing, failing = boundary(_value_steps(subject, failing, name), trials, eager=1)
    else:
        others = [v for v in other_values(subject, name) if v.case.start == failing.case.start]
        passing = next(filter(trials.passes, others[:_MOST_VALUES]), None)
    if passing is None:
        return None
    text = f"with {name}={passing.case.params[name]} instead of {failing.case.params[name]}"
    return Remedy("parameter", text, failing, [passing])


def other_values(subject: Subject, name: str) -> list[Variant]:
    own = subject.original.case.params[name]
    values = [value for value in subject.values.get(name, []) if value != own]
    return _with_values(subject, subject.original, name, values)


def shrink(subject: Subject, trials: Trials) -> Variant:
    """The smallest form found that fails in the same way every time."""
    smallest = subject.original
    for steps in (_node_steps, _rank_steps):
        _, smallest = boundary(steps(subject, smallest), trials, eager=2)
    for name in smallest.case.params:
        _, smallest = boundary(_value_steps(subject, smallest, name), trials, eager=1)
    while trials.tally(smallest).total() < _LAUNCHES_OF_A_REPRODUCER:
        trials.run(smallest)
    return smallest if set(trials.tally(smallest)) == {Outcome.SAME} else subject.original


def _size_finding(kind: str, passes: int, fails: int, failing: Variant, passing: Variant) -> Remedy:
    noun = kind.removesuffix("s")
    limit = "needs at least" if passes == fails - 1 else "fails with"
    text = f"with {plural(passes, noun)} (it {limit} {plural(fails, noun)})"
    return Remedy(kind, text, failing, [passing])


def _shape(variant: Variant) -> str:
    return f"{plural(variant.case.ranks, 'rank')} on {plural(variant.nodes, 'node')}"


def _counts_below(limit: int) -> list[int]:
    return [
        count
        for count in range(1, limit)
        if count <= _EVERY_COUNT_UP_TO or limit % count == 0 or count.bit_count() == 1
    ]


def _rank_steps(subject: Subject, variant: Variant) -> list[Variant]:
    """Ranks stay spread over the nodes, so that a fault between nodes stays in reach."""
    sizes = [(ranks, min(ranks, variant.nodes)) for ranks in _counts_below(variant.case.ranks)]
    return [*_resized(subject, variant, sizes), variant]


def _node_steps(subject: Subject, variant: Variant) -> list[Variant]:
    ranks, hosts = variant.case.ranks, subject.suspects_first(variant.hosts)
    sizes = []
    for nodes in _counts_below(variant.nodes):
        fits = ranks <= sum(subject.limits.get(host, 0) for host in hosts[:nodes])
        sizes.append((ranks if fits else ranks * nodes // variant.nodes, nodes))
    return [*_resized(subject, variant, sizes), variant]


def _resized(subject: Subject, variant: Variant, sizes: Iterable[tuple[int, int]]) -> list[Variant]:
    steps = []
    for ranks, nodes in sizes:
        kept = subject.suspects_first(variant.hosts)[:nodes]
        stated = nodes if nodes > 1 or variant.case.nodes else None
        if case := subject.point(ranks, stated, variant.case.params):
            hosts = tuple(host for host in variant.hosts if host in kept)
            steps.append(replace(variant, case=case, hosts=hosts))
    return steps


def _value_steps(subject: Subject, variant: Variant, name: str) -> list[Variant]:
    """A smaller number is simpler, and so is any other value that the suite lists earlier."""
    own, values = variant.case.params[name], subject.values.get(name, [])
    if _is_number(own):
        simpler = sorted(value for value in values if _is_number(value) and value < own)
    else:
        simpler = values[: values.index(own)] if own in values else []
    return [*_with_values(subject, variant, name, simpler), variant]


def _with_values(subject: Subject, variant: Variant, name: str, values: list[Any]) -> list[Variant]:
    case = variant.case
    points = (subject.point(case.ranks, case.nodes, case.params | {name: v}) for v in values)
    return [replace(variant, case=point) for point in points if point]


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)
