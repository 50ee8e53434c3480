"""What the hooks in a job saw, as the metrics and digests of its record."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean, median
from zlib import crc32

from harness.model.learning import GRAD_NORM, PEAK_MEMORY, STEP, UNITS, Curve, Learning
from harness.model.records import Metric

#: Ranks beyond these keep a metric's value, and not its curve.
MOST_CURVES = 16
_FIRST_BATCHES = 2


def fingerprints_file(rank: int) -> str:
    return f"rank{rank}.fingerprints.json"


def metrics(ranks: Mapping[int, Learning]) -> list[Metric]:
    named: dict[str, dict[int, Curve]] = defaultdict(dict)
    never_printed = {name for name in UNITS if all(name in s.unmatched for s in ranks.values())}
    for rank, seen in ranks.items():
        for name, curve in seen.curves.items():
            # `--metric loss=...` replaces the hooks' curve, also on ranks that print nothing.
            replaced = name in seen.unmatched and name not in never_printed
            if curve.steps and not replaced:
                named[name][rank] = curve
    if any(seen.sharded for seen in ranks.values()):
        named[GRAD_NORM] = dict.fromkeys(named[GRAD_NORM], _whole_norm(named[GRAD_NORM]))
    found = []
    for name, curves in named.items():
        for index, (rank, curve) in enumerate(curves.items()):
            if curve.steps:
                kept = curve if index < MOST_CURVES else Curve()
                value = _value(name, curve.values)
                unit = UNITS.get(name, "")
                found.append(Metric(rank, name, unit, value, kept.values, steps=kept.steps))
    return found


def digests(ranks: Mapping[int, Learning]) -> dict[str, str]:
    trained = [seen for seen in ranks.values() if seen.steps]
    parts = {
        "seed": [seen.seed for seen in trained],
        "weights": [seen.weights for seen in trained],
        "batches": [seen.batches[:_FIRST_BATCHES] for seen in trained],
        "draws": [seen.seed if seen.draws else None for seen in trained],
    }
    return {name: f"{crc32(repr(part).encode()):08x}" for name, part in parts.items() if part}


def _value(name: str, samples: list[float]) -> float:
    if name == STEP:  # The first step also compiles, connects and allocates.
        return median(samples[1:] or samples)
    return max(samples) if name == PEAK_MEMORY else samples[-1]


def _whole_norm(estimates: Mapping[int, Curve]) -> Curve:
    """Each rank scaled its shards up to the whole model, so the whole is their quadratic mean."""
    ranks = [curve.by_step() for curve in estimates.values()]
    steps = sorted(set.intersection(*map(set, ranks))) if ranks else []
    return Curve(steps, [math.sqrt(fmean(rank[s] * rank[s] for rank in ranks)) for s in steps])
