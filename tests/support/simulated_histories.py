"""Nightly timings of several kinds of machine, for measuring history's error rates."""

import numpy as np

from harness.comparison.history.shifts import beyond, find_shifts


def normal(generator, shape, noise):
    return noise * generator.standard_normal(shape)


def uneven(generator, shape, noise):
    """Some cases are three times as noisy as the median, and some a third."""
    return normal(generator, shape, noise) * generator.lognormal(0, 0.5, (shape[0], 1))


def heavy_tails(generator, shape, noise):
    return noise * generator.standard_t(3, shape) / np.sqrt(3)


def outliers(generator, shape, noise):
    """One launch in 30 takes 1.2 to 3 times as long."""
    disturbed = (generator.random(shape) < 1 / 30) * np.log(generator.uniform(1.2, 3, shape))
    return normal(generator, shape, noise) + disturbed


def slow_nights(generator, shape, noise):
    """The machine varies by 2% a night, and on one night in 12 is 10% to 50% slower."""
    cases, nights = shape
    slow = (generator.random(nights) < 1 / 12) * np.log(generator.uniform(1.1, 1.5, nights))
    shared = slow + generator.normal(0, 0.02, nights)
    return normal(generator, shape, noise) + generator.uniform(0.5, 1.5, (cases, 1)) * shared


def lingering(generator, shape, noise):
    """Each night keeps 0.3 of the last one's deviation."""
    logs = normal(generator, shape, noise)
    for night in range(1, shape[1]):
        logs[:, night] = 0.3 * logs[:, night - 1] + np.sqrt(1 - 0.3**2) * logs[:, night]
    return logs


def two_speeds(generator, shape, noise):
    """One case in ten is 25% slower on one night in five."""
    torn = (np.arange(shape[0]) % 10 == 9)[:, None] & (generator.random(shape) < 0.2)
    return normal(generator, shape, noise) + torn * np.log(1.25)


def everything(generator, shape, noise):
    """Heavy tails, uneven noise, outliers and slow nights, and one value in 20 is missing."""
    logs = heavy_tails(generator, shape, noise) * generator.lognormal(0, 0.5, (shape[0], 1))
    logs += outliers(generator, shape, 0) + slow_nights(generator, shape, 0)
    return np.where(generator.random(shape) < 0.05, np.nan, logs)


MACHINES = (normal, uneven, heavy_tails, outliers, slow_nights, lingering, two_speeds, everything)


def shifts_in(logs, threshold=0.05):
    """For each row."""
    return [beyond(fit.shifts, threshold) for fit in find_shifts(logs, len(logs))[0]]
