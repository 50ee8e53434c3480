"""What goes down: tasks from a session to the cluster, and orders from there to each node."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from harness.model.learning import Hooks
from harness.model.specs import Case, Stack
from harness.model.vocabulary import Backend

DEFAULT_TIMEOUT = 900.0
#: Ranks begin no further case after this. Their results wait for their exit.
LAST_START_SECONDS = 10.0
#: In the log of ranks that run several.
CASE_HEADING = "[rankcheck: case {} of these ranks]\n"


@dataclass
class ClusterOptions:
    address: str | None = None
    backend: str | None = None  # as typed
    hosts: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    share_gpu: bool = False
    wait: float = 600.0  # seconds, for slots that other jobs hold


@dataclass(frozen=True)
class Settings:
    stall: float = 30.0
    timeout: float | None = None  # None: the case's own, or DEFAULT_TIMEOUT
    profile: str = "quick"
    seed: int = 0
    trace: bool = False
    hooks: Hooks = field(default_factory=Hooks)


@dataclass(frozen=True)
class Turn:
    stack: Stack
    repeat: int = 1
    backend: Backend | None = None  # None: the cluster's


@dataclass(frozen=True)
class Task:
    """A case, run once for each turn, one after another on the same GPUs."""

    case: Case
    turns: tuple[Turn, ...]
    hosts: tuple[str, ...] = ()  # exactly these nodes, in this order
    exclusive: bool = False  # nothing else runs on its nodes
    # For each of `hosts`, which of its GPUs, counted from 0. It needs `exclusive`.
    slots: tuple[tuple[int, ...], ...] = ()
    settings: Settings = field(default_factory=Settings)
    reuse: bool = False  # its ranks may run other cases too
    company: tuple[Case, ...] = ()  # which they then go on to, for as long as they see fit

    @property
    def timeout(self) -> float:
        """A user's own job has none, unless it is given one."""
        default = DEFAULT_TIMEOUT if self.case.function else math.inf
        return self.settings.timeout or self.case.timeout or default


@dataclass(frozen=True)
class Shipment:
    """What every node is given before any task."""

    bundle: bytes  # this package and the user's files
    needs: list[str]  # of all the run's cases, for stacks that must be built
    directory: str  # where ranks start


@dataclass(frozen=True)
class NodeSetup:
    host: str
    address: str
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them; one for each reserved slot
    needs: list[str]
    directory: str
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Order:
    """One node's share of one launch."""

    key: str
    case: Case
    stack: Stack
    backend: Backend
    layout: list[list[str]]  # for each of the case's nodes, each rank's GPU ("" for none)
    node_index: int
    master_address: str
    master_port: int
    timeout: float
    settings: Settings = field(default_factory=Settings)
    company: tuple[Case, ...] = ()

    @property
    def gpus(self) -> list[str]:
        """Of each rank on this node."""
        return self.layout[self.node_index]

    @property
    def first_rank(self) -> int:
        return sum(map(len, self.layout[: self.node_index]))
