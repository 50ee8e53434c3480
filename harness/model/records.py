"""What a run directory holds. These fields are the format: add to them, never rename."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, TypeVar

from harness.model.causes import Cause
from harness.model.launchers import Launcher
from harness.model.vocabulary import Backend, ExitStatus, Failure, Phase, Status

FORMAT_VERSION = 1

Record = TypeVar("Record")


def from_json(kind: type[Record], data: dict[str, Any]) -> Record:
    """Build a record, which may keep `data`, passing over fields that a later release added."""
    names, plain = _layout(kind)  # type: ignore[arg-type]
    if not plain or data.keys() != names:
        return kind(**{name: value for name, value in data.items() if name in names})
    record = object.__new__(kind)
    # A large run is a million records, and a frozen class's __init__ is slow.
    object.__setattr__(record, "__dict__", data)
    return record


@cache
def _layout(kind: type) -> tuple[frozenset[str], bool]:
    """Its fields, and whether __init__ only puts them in a __dict__."""
    plain = not {"__slots__", "__post_init__"} & vars(kind).keys()
    return frozenset(item.name for item in fields(kind)), plain


@dataclass(frozen=True)
class Metric:
    rank: int
    name: str
    unit: str
    value: float
    samples: list[float] = field(default_factory=list)
    size: int | None = None  # bytes, in a sweep over message sizes
    steps: list[int] | None = None  # of each sample, where they are a job's curve


@dataclass(frozen=True)
class RankResult:
    rank: int
    host: str
    gpu: str | None = None  # as in CUDA_VISIBLE_DEVICES
    gpu_uuid: str | None = None
    exit_code: int | None = None  # negative for a signal; None if the harness stopped the rank
    phase: str = Phase.LAUNCH
    log: str | None = None  # relative to the run directory
    timeline: list[tuple[str, float]] = field(default_factory=list)  # phase, seconds into the case
    stack: str = ""  # where the rank was when the case failed
    straggler: bool = False  # the other ranks of a job kept waiting for it
    delay: float | None = None  # seconds a step that it cost the job; None if not measured


@dataclass(frozen=True)
class Attempt:
    """One launch of one case on one stack."""

    case: str
    suite: str
    stack: str
    attempt: int  # from 1
    ranks: int
    nodes: int
    backend: Backend
    status: Status
    params: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None
    cause: Cause | None = None
    phase: str | None = None
    culprits: list[int] = field(default_factory=list)
    message: str = ""
    details: list[str] = field(default_factory=list)  # the evidence behind the message
    next: list[str] = field(default_factory=list)  # what to try
    labels: list[str] = field(default_factory=list)
    rerun: str = ""
    evidence: str | None = None  # a directory, relative to the run directory
    repeat: int = 1  # the round of --repeat; stacks are paired within a round
    retried: bool = False  # it was left incomplete, and a later attempt stands for it
    unplaced: bool = False  # it did not run because the cluster can't hold it
    started: float | None = None  # Unix time
    seconds: float = 0.0
    start: Launcher | None = None
    exclusive: bool = False  # no other case shared its nodes
    comparable: bool = True  # False when ranks shared a GPU or ran under the profiler
    torch: str | None = None
    cuda: str | None = None
    nccl: str | None = None
    rank_results: list[RankResult] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    culprit_nodes: list[str] = field(default_factory=list)  # the hosts where the fault was
    error: str | None = None  # the first fault's exception, signal or exit status
    backend_class: str | None = None  # torch's class for the default group
    symptoms: list[str] = field(default_factory=list)  # all that went wrong, a line for each
    bugs: list[str] = field(default_factory=list)  # known ones, if they explain every symptom
    warnings: list[str] = field(default_factory=list)  # what is amiss, and fails nothing
    unseeded: list[str] = field(default_factory=list)  # generators that a job used with no seed
    # Of what chance may decide in a job: its seed, weights, batches and draws.
    digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Attempt:
        words = {name: known.get(data.get(name), data.get(name)) for name, known in _WORDS.items()}
        nested = {
            "rank_results": [from_json(RankResult, row) for row in data.get("rank_results", [])],
            "metrics": [from_json(Metric, row) for row in data.get("metrics", [])],
        }
        return from_json(cls, data | words | nested)


# A word that only a later release knows stays a plain string.
_WORDS: dict[str, Mapping[Any, object]] = {
    "backend": Backend._value2member_map_,
    "status": Status._value2member_map_,
    "failure": Failure._value2member_map_,
    "cause": Cause._value2member_map_,
    "start": Launcher._value2member_map_,
}


@dataclass(frozen=True)
class StackOnNode:
    """What one stack turned out to be on one node."""

    stack: str
    host: str
    asked: dict[str, Any] = field(default_factory=dict)
    # python, torch, cuda, nccl, cudnn, driver, deepspeed, transformer_engine, ...
    versions: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)  # by the same names
    gpus: list[str] = field(default_factory=list)  # model names
    cpu: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # NCCL_*, TORCH_*, CUDA_*, ...
    added: dict[str, str] = field(default_factory=dict)  # the variables that the harness set
    nccl_config: dict[str, str] = field(default_factory=dict)  # from NCCL's config files
    transports: list[str] = field(default_factory=list)
    interfaces: list[str] = field(default_factory=list)
    error: str | None = None  # why the stack could not be used here
    packages: dict[str, str] = field(default_factory=dict)  # all that is installed, loaded or not


@dataclass(frozen=True)
class KnownFailure:
    case: str  # a selection expression, as for -k
    reason: str
    stacks: list[str] = field(default_factory=list)  # empty: every stack
    bug: str | None = None  # if given, only failures that are this known bug


@dataclass(frozen=True)
class Policy:
    """How results are judged; it comes from the matrix file."""

    required: list[str] = field(default_factory=list)  # selection expressions
    known_failures: list[KnownFailure] = field(default_factory=list)
    time_threshold: float = 0.05
    memory_threshold: float = 0.05
    strict: bool = False  # bugs that no release fixes fail the run too
    thresholds: dict[str, float] = field(default_factory=dict)  # by a metric's name


@dataclass(frozen=True)
class Manifest:
    """What a run set out to do."""

    id: str
    started: str  # ISO 8601
    command: list[str]
    backend: Backend
    profile: str
    stacks: list[dict[str, Any]]  # as asked for, each with its `name`; the baseline is first
    cases: list[dict[str, Any]]  # the fields of harness.model.specs.Case
    repeat: int = 1
    nodes: list[dict[str, Any]] = field(default_factory=list)  # host, address, slots, gpus
    policy: Policy = field(default_factory=Policy)
    named_suites: list[str] = field(default_factory=list)  # those asked for by name
    sized: bool = False  # --ranks or --nodes was given
    narrowed: bool = False  # the command line chose among the matrix file's cases
    request: dict[str, Any] = field(default_factory=dict)  # the options, for --resume and triage
    fingerprint: dict[str, str] = field(default_factory=dict)  # what --resume requires unchanged
    rankcheck: str = ""
    format: int = FORMAT_VERSION
    commit: str | None = None  # of the git checkout that the run started in
    tags: list[str] = field(default_factory=list)  # each NAME or NAME=VALUE
    auto_repeat: bool = False  # cases were launched beyond `repeat` until their verdicts settled

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        saved = data.get("policy", {})
        known = [from_json(KnownFailure, row) for row in saved.get("known_failures", [])]
        policy = from_json(Policy, saved | {"known_failures": known})
        return from_json(cls, data | {"policy": policy, "backend": Backend(data["backend"])})


@dataclass(frozen=True)
class Verdict:
    """On a whole run."""

    status: Status
    exit_status: ExitStatus
    summary: str
    counts: dict[str, int]  # attempts by status; known failures are apart from `failed`
    reasons: list[str] = field(default_factory=list)  # why it is not a pass
    notes: list[str] = field(default_factory=list)
    not_tested: dict[str, str] = field(default_factory=dict)  # suites skipped whole, and why
