"""`--repeat auto`: which cases to launch again, until their verdicts settle or the time is up."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.comparison import statistics
from harness.comparison.changes import find_changes
from harness.comparison.sides import Outcome, within
from harness.model.vocabulary import ChangeVerdict
from harness.results.tables import Run, load_run
from harness.text import plural


def more_rounds(
    directory: Path, minutes: float, say: Callable[[str], None]
) -> Iterator[dict[str, int]]:
    """Yield, for each case to launch again, the round that it is to reach before the next call.

    Verdicts are looked at only after the rounds of `statistics.LOOKS`, which they allow for.
    """
    deadline = time.monotonic() + 60 * minutes
    stuck: set[tuple[str, int]] = set()
    while True:
        run = load_run(directory)
        rounds: dict[str, int] = defaultdict(int)
        seconds: dict[str, float] = defaultdict(float)
        for attempt in run.standing:
            rounds[attempt.case] = max(rounds[attempt.case], attempt.repeat)
            seconds[attempt.case] += attempt.seconds
        goals = {
            case: next(look for look in statistics.LOOKS if look > rounds[case])
            for case in unsettled(run)
            if rounds[case] < statistics.LOOKS[-1] and (case, rounds[case]) not in stuck
        }
        if not goals:
            return
        stuck |= {(case, rounds[case]) for case in goals}
        pace = {case: seconds[case] / rounds[case] for case in goals}
        say(f"{plural(len(goals), 'case')} not settled yet; launching again")
        while due := [case for case, goal in goals.items() if rounds[case] < goal]:
            # A round of every case at a time, so that all have had their share when time is up.
            if time.monotonic() + sum(pace[case] for case in due) > deadline:
                say(f"the budget of {minutes:g} min is spent; --budget MINUTES sets another")
                return
            for case in due:
                rounds[case] += 1
            yield {case: rounds[case] for case in due}


def unsettled(run: Run) -> set[str]:
    """The cases whose speed or memory more launches could settle."""
    pairing, policy = within(run), run.manifest.policy
    if not pairing.pairs:
        outcomes = pairing.sides[0].outcomes.items()
        return {case for case, outcome in outcomes if _imprecise(outcome, policy.time_threshold)}
    return {
        change.case
        for change in find_changes(pairing.pairs, policy)
        if change.verdict == ChangeVerdict.INCONCLUSIVE and change.launches and not change.minor
    }


def _imprecise(outcome: Outcome, threshold: float) -> bool:
    """With one stack, the verdict comes later: could a run like this be called the same?"""
    values = outcome.fair_values(outcome.headline).values() if outcome.headline else ()
    if not (positive := [value for value in values if value > 0]):
        return False
    estimate = statistics.unpaired(positive, positive)
    return not estimate.testable or estimate.margin() > math.log1p(threshold)
