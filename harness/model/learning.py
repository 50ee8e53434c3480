"""What the hooks in a user's training job are asked for, and what they saw in one rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from harness.model.records import from_json
from harness.model.vocabulary import Word

STEP, LOSS, GRAD_NORM, PEAK_MEMORY = "step", "loss", "grad_norm", "peak_memory"
#: Of the metrics that every training job gets.
UNITS = {STEP: "s", LOSS: "", GRAD_NORM: "", PEAK_MEMORY: "bytes"}


@dataclass(frozen=True)
class Hooks:
    steps: int | None = None  # end the job after this many optimizer steps
    metrics: dict[str, str] = field(default_factory=dict)  # patterns for its output, by name
    diverge: bool = False
    seed: int = 0  # for --diverge; each rank adds its own number

    def words(self) -> list[str]:
        """As options on a command line."""
        words = ["--steps", str(self.steps)] if self.steps else []
        for name, pattern in self.metrics.items():
            words += ["--metric", f"{name}={pattern}"]
        return words + ["--diverge"] * self.diverge


class Role(Word):
    """What a tensor is to a step, in the order in which a step makes them."""

    INITIAL = "initial-parameter"
    INPUT = "input"
    OUTPUT = "output"
    LOSS = "loss"
    BACKWARD = "backward"  # the gradient that a module hands to the one before it
    GRADIENT = "gradient"  # of a module's parameters, from this rank's batch alone
    REDUCED = "reduced-gradient"  # as the optimizer gets it
    PARAMETER = "parameter"


class Stage(Word):
    """Where a step's time goes."""

    DATA = "data"  # and all else between the other three
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


@dataclass(frozen=True)
class Curve:
    steps: list[int] = field(default_factory=list)  # from 1
    values: list[Any] = field(default_factory=list)

    def by_step(self) -> dict[int, Any]:
        return dict(zip(self.steps, self.values, strict=True))


@dataclass(frozen=True)
class NonFinite:
    """The first tensor on a rank that was NaN or infinite, and that no loss scaler dealt with."""

    step: int
    role: Role
    module: str | None  # as in named_modules(); None outside any module
    value: str  # "NaN" or "inf"
    backwards: int = 0  # that the step had finished by then
    position: int = 0  # among the step's module calls


@dataclass(frozen=True)
class Timing:
    step: int
    seconds: float
    waited: float  # for other ranks, in collectives
    own: dict[str, float]  # the rest, by Stage


@dataclass(frozen=True)
class Replica:
    """Parameters of which other ranks should hold equal copies."""

    group: str  # the same on those ranks; empty if no library says which they are
    exact: bool  # whether the copies must agree in every bit
    history: Curve  # of [checksum, norm]; step 0 is the start
    latest: dict[str, int]  # each parameter's checksum, at the history's last step


@dataclass(frozen=True)
class Fingerprints:
    """For --diverge. A row is [index into `tensors`, elements, checksum, norm, *projections]."""

    tensors: list[list[str]]  # [role, module]
    rows: Curve  # of each step's rows, in the order in which the step made them
    epsilon: float  # of the coarsest precision that the job computed in
    pipelined: bool = False


@dataclass(frozen=True)
class Learning:
    steps: int = 0
    skipped: int = 0  # of those, by a loss scaler
    curves: dict[str, Curve] = field(default_factory=dict)
    sharded: bool = False  # grad_norm is an estimate from this rank's shards
    model: str = ""  # equal on ranks whose models have the same parameters and shapes
    pipelined: bool = False
    data_group: str = ""  # equal on ranks that a library says should get different batches
    non_finite: NonFinite | None = None
    settings: Curve = field(default_factory=Curve)  # of [a checksum of them, learning rates]
    replicas: list[Replica] = field(default_factory=list)
    unmoved: list[str] | None = None  # trainable parameters; None until there is enough to tell
    thawed: list[str] = field(default_factory=list)  # frozen parameters that moved
    weights: int | None = None  # a checksum of the parameters at the start
    batches: list[int] = field(default_factory=list)  # one of each of the first steps' inputs
    seed: int | None = None  # torch's
    draws: bool = False  # the first step drew random numbers from torch
    unseeded: list[str] = field(default_factory=list)  # generators that were used with no seed
    timings: list[Timing] = field(default_factory=list)  # recent ones
    lines: dict[str, float] = field(default_factory=dict)  # share of the time, by the job's line
    fingerprints: Fingerprints | None = None
    unmatched: list[str] = field(default_factory=list)  # names given to --metric
    errors: list[str] = field(default_factory=list)  # of hooks, which were then switched off

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Learning:
        born, prints = data.get("non_finite"), data.get("fingerprints")
        nested = {
            "curves": {name: Curve(**curve) for name, curve in data.get("curves", {}).items()},
            "non_finite": born and from_json(NonFinite, born | {"role": Role(born["role"])}),
            "settings": Curve(**data.get("settings", {})),
            "replicas": [
                from_json(Replica, row | {"history": Curve(**row["history"])})
                for row in data.get("replicas", [])
            ],
            "timings": [from_json(Timing, row) for row in data.get("timings", [])],
            "fingerprints": prints and fingerprints_from_json(prints),
        }
        return from_json(cls, data | nested)


def fingerprints_from_json(data: dict[str, Any]) -> Fingerprints:
    return from_json(Fingerprints, data | {"rows": Curve(**data["rows"])})
