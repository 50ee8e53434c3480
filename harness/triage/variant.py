"""The failure that is being followed, the ways to vary it, and what a launch says of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, Protocol

from harness.model.causes import Cause
from harness.model.records import Attempt, StackOnNode
from harness.model.specs import Case, Stack, case_id
from harness.model.vocabulary import Backend, Failure, Status
from harness.redact import Redactor
from harness.stacks.requirements import package_name
from harness.text import plural

#: ("field", "torch"), ("pip", "deepspeed") or ("env", "NCCL_ALGO").
Setting = tuple[str, str]

_FIELDS = [item.name for item in fields(Stack) if item.name not in ("name", "env", "pip")]


@dataclass(frozen=True, eq=False)
class Variant:
    case: Case
    stack: Stack
    backend: Backend
    hosts: tuple[str, ...] = ()

    @property
    def nodes(self) -> int:
        return len(self.hosts) or self.case.nodes or 1

    @property
    def key(self) -> Hashable:
        """Equal for variants that launch the same thing, whatever they are called."""
        case = self.case
        point = case.ranks, self.nodes, repr(case.params), case.start
        return point, frozenset(settings_of(self.stack).items()), self.backend, self.hosts

    def with_settings(self, changes: Mapping[Setting, str | None]) -> Variant:
        """None takes a setting away."""
        chosen: dict[str, Any] = {"env": {}, "pip": []}
        for (kind, name), value in {**settings_of(self.stack), **changes}.items():
            if value is None:
                continue
            if kind == "pip":
                chosen["pip"].append(value)
            else:
                (chosen["env"] if kind == "env" else chosen)[name] = value
        return replace(self, stack=Stack(self.stack.name, **chosen))


def settings_of(stack: Stack) -> dict[Setting, str]:
    settings = {("field", name): getattr(stack, name) for name in _FIELDS if getattr(stack, name)}
    settings |= {("pip", package_name(entry) or entry): entry for entry in stack.pip}
    return settings | {("env", name): value for name, value in stack.env.items()}


def differing(one: Stack, other: Stack) -> list[Setting]:
    ours, theirs = settings_of(one), settings_of(other)
    return [setting for setting in ours | theirs if ours.get(setting) != theirs.get(setting)]


def spelled(setting: Setting, stack: Stack) -> str:
    """The stack's value of a setting, without secrets."""
    (kind, name), value = setting, settings_of(stack).get(setting)
    if value is None:
        return f"{name} unset" if kind == "env" else f"the default {name}"
    redactor = Redactor(stack.env)
    if kind == "env":
        return f"{name}={redactor.variables({name: value})[name]}"
    return redactor.text(value if kind == "pip" else f"{name} {value}")


def changes_from(original: Variant, variant: Variant) -> str:
    """What sets a variant apart, in a few words."""
    before, case = original.case, variant.case
    words = [plural(case.ranks, "rank")] * (case.ranks != before.ranks)
    params = [f"{name}={v}" for name, v in case.params.items() if v != before.params.get(name)]
    words += params or [f"start={case.start}"] * (case.start != before.start)
    words += [spelled(name, variant.stack) for name in differing(original.stack, variant.stack)]
    words += [variant.backend] * (variant.backend != original.backend)
    words += [f"on {'+'.join(variant.hosts)}"] * (variant.hosts != original.hosts)
    return ", ".join(words) or "unchanged"


#: The case at some ranks, nodes and parameters, or None where its suite has no such point.
Point = Callable[[int, int | None, dict[str, Any]], Case | None]


class Regression(Protocol):
    """Judges variants of a case that passes, and is worse than on the good stack."""

    @property
    def complaint(self) -> str:
        """Completes "the case ..."."""

    def figure(self, variant: Variant) -> str:
        """What was measured of it, in brackets after a space, or nothing."""

    def outcome(self, variant: Variant) -> Outcome:
        """It may launch several times. The first variant must be the original."""


@dataclass
class Subject:
    original: Variant
    failure: Attempt
    point: Point
    values: dict[str, list[Any]] = field(default_factory=dict)  # of each parameter, as declared
    stacks: list[Stack] = field(default_factory=list)  # the matrix's, in its order
    good: list[str] = field(default_factory=list)  # stacks that the case is known to pass on
    bad: list[str] = field(default_factory=list)  # and those that it is known not to
    limits: dict[str, int] = field(default_factory=dict)  # the most ranks on each node, by host
    loaded: list[StackOnNode] = field(default_factory=list)  # what the failing stack turned out as
    nccl_versions: dict[str, str] = field(default_factory=dict)  # what each `nccl` loaded as
    regression: Regression | None = None  # if so, `failure` is a launch that passed

    def word_for(self, outcome: Outcome) -> str:
        words = {Outcome.SAME: "worse", Outcome.PASSED: "not worse"} if self.regression else {}
        return words.get(outcome, outcome.value)

    def suspects_first(self, hosts: tuple[str, ...]) -> list[str]:
        failure = self.failure
        suspects = {rank.host for rank in failure.rank_results if rank.rank in failure.culprits}
        return sorted(hosts, key=lambda host: host not in suspects)


@dataclass
class Remedy:
    kind: str  # stack, launcher, switch, backend, hosts, nodes, parameter or ranks
    text: str  # completes "it passes ..."
    failing: Variant
    passing: list[Variant]


def script_points(script: Case) -> Point:
    """A script can be started at any size. A launch line chooses its own."""

    def point(ranks: int, nodes: int | None, params: dict[str, Any]) -> Case | None:
        if script.start == "command":
            return script if ranks == script.ranks and nodes in (None, script.nodes) else None
        name = case_id(script.suite, placement(ranks, nodes))
        return replace(script, id=name, ranks=ranks, nodes=nodes)

    return point


def placement(ranks: int, nodes: int | None) -> dict[str, int]:
    return {"ranks": ranks} if nodes is None else {"ranks": ranks, "nodes": nodes}


# Ranks, sizes, ports, addresses and paths move from launch to launch.
_INCIDENTAL = re.compile(r"\S*/\S*|0x[0-9a-f]+|[\d\W_]+")


class Outcome(Enum):
    PASSED = Status.PASSED.value
    SAME = "same failure"
    OTHER = "another failure"
    UNTESTED = "not tested"  # skipped or incomplete


def outcome_of(attempt: Attempt, failure: Attempt) -> Outcome:
    if attempt.status == Status.PASSED:
        return Outcome.PASSED
    if attempt.status != Status.FAILED:
        return Outcome.UNTESTED
    return Outcome.SAME if _alike(attempt, failure) else Outcome.OTHER


def _alike(attempt: Attempt, failure: Attempt) -> bool:
    if (attempt.cause, attempt.phase) != (failure.cause, failure.phase):
        return False
    # An unknown failure must not be shrunk into a known one.
    if failure.symptoms and attempt.bugs and not set(attempt.bugs) <= set(failure.bugs):
        return False
    # Whether a mismatch hangs, raises or aborts is a race.
    if attempt.cause == Cause.COLLECTIVE_MISMATCH:
        return True
    # Run directories of the first release have no `error`.
    same_error = failure.error is None or _gist(attempt) == _gist(failure)
    return attempt.failure == failure.failure and same_error


def _gist(attempt: Attempt) -> list[str]:
    error = attempt.error or ""
    if attempt.failure == Failure.CRASH:
        return [error]
    words = _INCIDENTAL.sub(" ", error).split() if attempt.failure == Failure.EXCEPTION else []
    # A cause that was recognised is worded differently by each version and transport.
    return words if attempt.cause in (Cause.USER_ERROR, Cause.UNKNOWN) else words[:1]
