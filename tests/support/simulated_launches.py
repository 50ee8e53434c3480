"""Launch times as a busy cluster gives them, for measuring the verdicts' error rates."""

import numpy as np

from harness.comparison import statistics


def launch_times(generator, *, launches, slowdown=0.0, cases=100, noise=0.03, tails=3):
    """By case, round and stack. Only the first case is slowed.

    Noise is Student's t with `tails` degrees of freedom, scaled to a standard deviation of
    `noise`. One launch in 100 is also disturbed by 20% to 200%. The machine drifts as a random
    walk of 1% a launch plus a steady 0.2%, and the stacks swap order every round.
    """
    shape = cases, launches, 2
    logs = noise * generator.standard_t(tails, shape) / np.sqrt(tails / (tails - 2))
    logs += (generator.random(shape) < 0.01) * np.log(generator.uniform(1.2, 3, shape))
    drift = generator.normal(0.002, 0.01, (cases, 2 * launches)).cumsum(axis=1).reshape(shape)
    drift[:, 1::2] = drift[:, 1::2, ::-1].copy()
    times = np.exp(logs + drift)
    times[0, :, 1] *= 1 + slowdown
    return times


def verdicts(generator, **conditions):
    """Of one comparison run."""
    estimates = [
        statistics.paired(*case.T.tolist()) for case in launch_times(generator, **conditions)
    ]
    return [item.verdict for item in statistics.judge(estimates, [0.05] * len(estimates))]


def verdicts_with_peeking(generator, **conditions):
    """Of one run under `--repeat auto` with time to spare, and the rounds that each case took."""
    times = launch_times(generator, launches=statistics.LOOKS[-1], **conditions)
    looks = [iter(statistics.LOOKS) for _ in times]
    estimates, unsettled = [None] * len(times), range(len(times))
    while unsettled:
        for case in unsettled:
            estimates[case] = statistics.paired(*times[case, : next(looks[case])].T.tolist())
        judged = statistics.judge(estimates, [0.05] * len(times), peeked=True)
        unsettled = [
            case
            for case, item in enumerate(judged)
            if item.verdict == "inconclusive" and estimates[case].launches < statistics.LOOKS[-1]
        ]
    return [item.verdict for item in judged], [estimate.launches for estimate in estimates]
