"""What comes up: pulses while a case runs, and all that is known of it when it ends."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from harness.model.causes import Cause
from harness.model.hardware import GpuEvents
from harness.model.launchers import Launcher
from harness.model.learning import Learning
from harness.model.orders import Task, Turn
from harness.model.records import Metric
from harness.model.specs import Case
from harness.model.vocabulary import Backend, Ending, Failure, Phase, Status

#: Operations that a rank recorded as it issued them.
CALLS = "calls"
#: Operations that torch counted, and the rank copied. The two sources number theirs separately.
FLIGHT_RECORDER = "flight-recorder"


@dataclass(frozen=True, slots=True)
class Pulse:
    phase: str
    progress: float  # changes whenever the rank gets on: a phase, a metric, a collective
    waiting: bool  # has an unfinished operation, whatever its CPU use
    busy: bool
    exited: bool = False
    finished: bool = False  # reached the end of its body or script
    skipped: bool = False
    exit_code: int | None = None
    error: str | None = None
    check: bool = False

    @property
    def failed(self) -> bool:
        clean = (self.finished or self.skipped) and self.exit_code == 0
        return self.error is not None or (self.exited and not clean)

    @property
    def working(self) -> bool:
        return self.busy and not self.waiting and not self.exited and self.error is None


@dataclass(frozen=True, slots=True)
class NodePulse:
    ranks: list[Pulse]
    over: bool  # the launcher has gone or, without one, every rank
    launcher_failed: bool = False
    launcher_busy: bool = False
    may_recover: bool = False  # a command may go on from the failures that it has had
    output: list[str] = field(default_factory=list)  # lines that a user's job has just printed


@dataclass(frozen=True, slots=True)
class Group:
    name: str  # the same on every member
    members: tuple[int, ...]  # global ranks; empty when unknown
    description: str = ""


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception in a rank."""

    type: str
    message: str
    traceback: str = ""
    where: str = ""  # the innermost line of the user's own code
    phase: str = Phase.RUN
    time: float = 0.0
    own: bool = False  # raised by the user's code, not inside a library
    check: bool = False  # a failed check of a result, rather than an error
    culprits: tuple[int, ...] | None = None  # as the check itself named them
    function: str = ""  # that raised it


@dataclass(frozen=True, slots=True)
class Operation:
    source: str
    group: str  # a Group's name
    seq: int  # from 1, in its group; sends and recvs count separately for each peer
    name: str
    finished: bool
    size: int | None = None  # elements, where every member must give the same number
    dtype: str = ""
    detail: str = ""  # the reduce op or the root, where known
    peer: int | None = None  # of a send or recv, as a global rank
    failed: bool = False
    history: int | None = None  # a checksum of this operation and all before it in its group
    handling: Raised | None = None  # the exception in flight at the call, as in a `finally`
    queued: bool = False  # issued, but the GPU has not got through the work before it


@dataclass(frozen=True, slots=True)
class RankEvidence:
    rank: int
    host: str = ""
    gpu: str | None = None
    phase: str = Phase.LAUNCH
    finished: bool = False  # reached the end of its body or script
    exit_code: int | None = None  # negative for a signal; None if it was still there
    exit_time: float | None = None
    ended_by_launcher: bool = False
    oom_killed: bool = False  # something on its node was killed for memory
    skipped: str | None = None
    error: Raised | None = None
    state: str = ""  # as psutil names it: sleeping, running, stopped, disk-sleep
    busy: bool = False  # using the CPU, or reading or writing
    responsive: bool = True  # False when its Python threads can't run, as with a held GIL
    partly_recorded: bool = False  # what DDP and DTensor issue from C++ left no record
    unkillable: bool = False
    where: str = ""  # the innermost line of the user's own code
    lock: str = ""  # the file of a JIT build's lock that it waits for
    world_size: int | None = None  # in a user's job, where 0 means that it made no group
    stack: str = ""
    log: str = ""
    groups: list[Group] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)  # recent ones, oldest first
    gpu_events: GpuEvents | None = None  # None when the driver said nothing
    learning: Learning | None = None  # from the hooks in a user's job


@dataclass(frozen=True, slots=True)
class LauncherEvidence:
    """A process that had to work before the ranks could: a launcher, or a fork server."""

    name: str
    host: str
    phase: str
    exit_code: int | None
    log: str


@dataclass(frozen=True, slots=True)
class CaseEvidence:
    """All that a diagnosis of ranks rests on."""

    ranks: list[RankEvidence]
    ending: Ending = Ending.EXIT
    limit: float = 0.0  # the seconds of that stall or timeout
    advancing: bool = False  # at a timeout: the ranks were still getting on together
    backend: Backend = Backend.GLOO
    transports: list[str] = field(default_factory=list)
    launchers: list[LauncherEvidence] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    full_directories: dict[str, str] = field(default_factory=dict)  # temporary ones, by host


@dataclass(frozen=True)
class CasePart:
    """One case's part of what a rank wrote."""

    started: float  # Unix time
    log: str = ""
    metrics: list[Metric] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    timeline: list[tuple[str, float]] = field(default_factory=list)
    skipped: str | None = None


@dataclass(frozen=True)
class RankReport:
    evidence: RankEvidence
    files: dict[str, str] = field(default_factory=dict)  # by suffix, as "log"
    metrics: list[Metric] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    timeline: list[tuple[str, float]] = field(default_factory=list)
    loaded: dict[str, Any] = field(default_factory=dict)  # as `harness.rank.loaded` reports it
    backend: str | None = None  # of its default group, which a script chooses for itself
    backend_class: str | None = None
    transports: list[str] = field(default_factory=list)
    interfaces: list[str] = field(default_factory=list)
    parts: list[CasePart] = field(default_factory=list)  # if it was given several cases


@dataclass(frozen=True)
class NodeReport:
    host: str
    ranks: list[RankReport]
    start: Launcher = Launcher.FORK
    launcher: LauncherEvidence | None = None
    added: dict[str, str] = field(default_factory=dict)  # the variables that the harness set
    cpu: str = ""
    full_directory: str | None = None
    packages: dict[str, str] = field(default_factory=dict)  # installed in the stack
    started: float = 0.0  # Unix time
    other_python: str | None = None  # that a command's ranks ran on, in place of the stack's


@dataclass(frozen=True)
class Readiness:
    """Whether a stack's imports work on a node."""

    missing: str | None = None  # a module that is not installed
    unbuilt: tuple[Cause, str] | None = None
    broken: LauncherEvidence | None = None

    @property
    def ready(self) -> bool:
        return not (self.missing or self.unbuilt or self.broken)


class Obstacle(Enum):
    EXCLUDED = auto()  # by the plan, or by what its launcher can do
    TOO_LARGE = auto()  # for the cluster, from the start
    NO_LONGER_FITS = auto()
    NOT_GRANTED = auto()  # other jobs held the slots for too long
    NODE_LOST = auto()
    NODE_OUT_OF_MEMORY = auto()  # Ray killed the node's supervisor for it
    DISK_FULL = auto()
    HARNESS_ERROR = auto()


@dataclass(frozen=True)
class Stopped:
    """The case didn't start, or nothing came back from it."""

    obstacle: Obstacle
    reason: str
    host: str | None = None  # the node that was lost or failed


@dataclass(frozen=True)
class Unready:
    """The stack could not be built, or a library is broken or missing."""

    nodes: list[tuple[str, Readiness]]  # with their hosts


@dataclass(frozen=True)
class Ran:
    case: CaseEvidence
    nodes: list[NodeReport]
    shared_gpus: bool = False

    @property
    def ranks(self) -> list[RankReport]:
        ranks = (rank for node in self.nodes for rank in node.ranks)
        return sorted(ranks, key=lambda rank: rank.evidence.rank)


@dataclass(frozen=True)
class InCompany:
    """The case failed in ranks that had run others, and passed alone."""

    before: list[Case]
    guilty: list[str]  # those of them that fail alone


@dataclass(frozen=True)
class LaunchEvidence:
    """What the cluster gives back for one turn of one task."""

    task: Task
    turn: Turn
    backend: Backend
    result: Ran | Unready | Stopped
    nodes: int = 0  # that it was given
    started: float | None = None  # Unix time
    seconds: float = 0.0
    exclusive: bool = False  # no other case shared its nodes
    retried: bool = False  # the turn will be taken again
    in_company: InCompany | None = None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The verdict on one launch. `Attempt` has the same fields, and says what they mean."""

    status: Status = Status.FAILED
    failure: Failure | None = None
    cause: Cause | None = None
    phase: str | None = None
    culprits: list[int] = field(default_factory=list)
    culprit_nodes: list[str] = field(default_factory=list)
    error: str | None = None
    message: str = ""
    details: list[str] = field(default_factory=list)
    next: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # These two go to the ranks' own records.
    stragglers: list[int] = field(default_factory=list)
    delays: dict[int, float] = field(default_factory=dict)
