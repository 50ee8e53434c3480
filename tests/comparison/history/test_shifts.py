"""A small sample of what benchmarks/history.py measures."""

import math

import numpy as np
import pytest

from tests.support.simulated_histories import everything, normal, shifts_in

NIGHTS = np.arange(60)


@pytest.mark.parametrize("machine", [normal, everything])
def test_noise_alone_is_seldom_a_change(machine):
    generator = np.random.default_rng(0)
    assert sum(any(shifts_in(machine(generator, (30, 60), 0.03))) for _ in range(20)) <= 1


def test_a_step_and_a_creep_among_steady_cases():
    generator = np.random.default_rng(0)
    placed = crept = 0
    for _ in range(20):
        logs = normal(generator, (30, 60), 0.03)
        logs[0] += (NIGHTS >= 54) * math.log(1.1)
        logs[1] += (NIGHTS - 39).clip(0) * math.log(1.01)
        steps, creeps, *_ = shifts_in(logs)
        placed += any(abs(shift.start - 54) <= 1 for shift in steps)
        crept += sum(shift.size for shift in creeps) > 0.1
    assert min(placed, crept) >= 18
