"""Finds the ranks of a job that come late to its collectives.

Every rank's step takes equally long, so the late rank is the one that waits least. Only lengths
of time are compared, so the nodes' clocks need not agree.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median, median_high, median_low, stdev

from harness.model.learning import Learning, Stage, Timing

_WARM_UP = 2
_FEWEST_STEPS = 5
# A straggler is late by all of these: seconds, a share of a rank's own work, a share of the step,
_LEAST_SECONDS, _OF_OWN_WORK, _OF_STEP = 0.004, 0.1, 0.03
# and seconds over all timed steps, since a busy host may favour one rank through a few short ones.
_LEAST_IN_ALL = 0.05
_STAGES = {
    Stage.DATA: "outside the model, as in loading data",
    Stage.FORWARD: "in forward",
    Stage.BACKWARD: "in backward",
    Stage.OPTIMIZER: "in the optimizer",
}


@dataclass(frozen=True)
class Lateness:
    delay: float  # seconds a step
    warning: str | None  # for a straggler


def lateness(peers: Mapping[int, Learning]) -> dict[int, Lateness]:
    """By rank, among ranks that have the same work to do. Empty if too few steps were timed."""
    timed = {rank: {t.step: t for t in seen.timings} for rank, seen in peers.items()}
    steps = sorted(set.intersection(*map(set, timed.values())) - set(range(_WARM_UP + 1)))
    if len(peers) < 2 or len(steps) < _FEWEST_STEPS:
        return {}
    by_step = [[timings[step] for timings in timed.values()] for step in steps]
    works = [sorted(map(_work, row)) for row in by_step]
    waits = [median_high(t.waited for t in row) for row in by_step]
    seconds = median(row[0].seconds for row in by_step)
    own_work = median(map(median_low, works))
    least = max(
        _LEAST_SECONDS, _OF_OWN_WORK * own_work, _OF_STEP * seconds, _LEAST_IN_ALL / len(steps)
    )
    found = {}
    for rank, timings in timed.items():
        late = [_beyond(_work(timings[step]), row) for step, row in zip(steps, works, strict=True)]
        # It costs the job only as much as the others wait.
        delay = max(min(median(late), median(waits)), 0.0)
        warning = None
        if delay >= least and _steadily(late):
            warning = (
                f"rank {rank} is a straggler: it comes {delay * 1000:,.0f} ms late to collectives "
                f"in a step of {seconds * 1000:,.0f} ms, and spends that time {_where(rank, peers)}"
            )
        found[rank] = Lateness(delay, warning)
    return found


def _work(timing: Timing) -> float:
    return sum(timing.own.values())


def _beyond(work: float, everyone: list[float]) -> float:
    """By how much it exceeds the low median of the others. `everyone` is sorted, and has it."""
    middle = (len(everyone) - 2) // 2
    return work - everyone[middle + (work <= everyone[middle])]


def _steadily(late: list[float]) -> bool:
    """Whether it is more than noise. An evaluation or a checkpoint now and then is left out."""
    cut = max(len(late) // 8, 1)
    kept = sorted(late)[cut:-cut]
    # Tukey and McLaughlin's error. The spread of the kept steps alone would understate it.
    error = stdev(kept + [kept[0], kept[-1]] * cut) * math.sqrt(len(late)) / len(kept)
    return median(kept) >= (4 + 20 / (len(kept) - 1)) * error  # about Student's t at 1 in 10,000


def _where(rank: int, peers: Mapping[int, Learning]) -> str:
    own, others = peers[rank], [seen for other, seen in peers.items() if other != rank]

    def spent(seen: Learning, stage: Stage) -> float:
        return median(timing.own.get(stage, 0.0) for timing in seen.timings)

    stage = max(Stage, key=lambda s: spent(own, s) - median_low(spent(o, s) for o in others))
    excess = {
        line: share - median_low(other.lines.get(line, 0.0) for other in others)
        for line, share in own.lines.items()
    }
    line = max(excess, key=excess.__getitem__, default=None)
    return _STAGES[stage] + (f", most of all at {line}" if line and excess[line] > _OF_STEP else "")
