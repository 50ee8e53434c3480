"""Launches variants within a budget, tells a real difference from luck, and bisects."""

from __future__ import annotations

import bisect
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from harness.triage.variant import Outcome, Variant

# A difference is believed once luck would produce it less often than this (Fisher's exact test).
_LUCK = 0.01
# A flake gives every variant that is tried its own chance of a lucky row of passes.
_LUCK_OF_A_FLAKE = 0.0005
# While searching, a flaky failure may hide behind a row of passes this often.
_MISS = 0.05
_FAILURES_WANTED = 5
_FEWEST_FOR_A_RATE = 12
_MOST_FOR_A_RATE = 25
_MOST_UNDECIDED = 3


class OutOfBudget(Exception):
    pass


class Trials:
    def __init__(
        self,
        original: Variant,
        launch: Callable[[Variant], Outcome],
        launches: int,
        minutes: float = math.inf,
        single: bool = True,
    ) -> None:
        """Unless `single`, a call of `launch` makes several launches, and must `charge` each."""
        self.original = original
        #: Every variant that was launched, in order, with its outcomes.
        self.tried: dict[Hashable, tuple[Variant, Counter[Outcome]]] = {}
        self.launched = 0
        self._launch = launch
        self._single = single
        self._launches = launches
        self._minutes = minutes
        self._started = time.monotonic()

    def tally(self, variant: Variant) -> Counter[Outcome]:
        return self.tried.get(variant.key, (variant, Counter()))[1]

    def charge(self) -> None:
        if self.launched >= self._launches:
            raise OutOfBudget(f"--budget {self._launches} was used up")
        if self.launched and time.monotonic() - self._started > self._minutes * 60:
            raise OutOfBudget(f"--minutes {self._minutes:g} ran out")
        self.launched += 1

    def run(self, variant: Variant) -> Outcome:
        if self._single:
            self.charge()
        outcome = self._launch(variant)
        self.tried.setdefault(variant.key, (variant, Counter()))[1][outcome] += 1
        return outcome

    def known(self, variant: Variant) -> Outcome | None:
        """One failure outweighs any number of passes."""
        tally = self.tally(variant)
        for outcome in (Outcome.SAME, Outcome.OTHER, Outcome.UNTESTED):
            if tally[outcome]:
                return outcome
        return Outcome.PASSED if tally[Outcome.PASSED] >= self._passes_needed() else None

    def outcome(self, variant: Variant) -> Outcome:
        while (outcome := self.known(variant)) is None:
            self.run(variant)
        return outcome

    def passes(self, variant: Variant) -> bool:
        return self.outcome(variant) is Outcome.PASSED

    def fails(self, variant: Variant) -> bool:
        return self.outcome(variant) is Outcome.SAME

    def saw_a_flake(self) -> bool:
        return any(t[Outcome.SAME] and t[Outcome.PASSED] for _, t in self.tried.values())

    def measure_rate(self) -> None:
        """Launch the original until it is known how often it fails."""
        while True:
            tally = self.tally(self.original)
            enough = tally[Outcome.SAME] >= _FAILURES_WANTED and tally.total() >= _FEWEST_FOR_A_RATE
            hopeless = tally.total() >= _MOST_UNDECIDED and not (
                tally[Outcome.SAME] or tally[Outcome.PASSED]
            )
            if enough or hopeless or tally.total() >= _MOST_FOR_A_RATE:
                return
            self.run(self.original)

    def confirm(self, failing: Variant, passing: Sequence[Variant]) -> bool:
        """Launch the two sides in turn, until luck is ruled out or a passing one doesn't pass."""
        while not self.proven(failing, passing):
            if not all(map(self._only_passed, passing)):
                return False
            weakest = min(passing, key=lambda variant: self.tally(variant).total())
            behind = self.tally(failing).total() <= self.tally(weakest).total()
            self.run(failing if behind else weakest)
        return True

    def proven(self, failing: Variant, passing: Sequence[Variant]) -> bool:
        failures, launches = self.tally(failing)[Outcome.SAME], self.tally(failing).total()
        passes = min(self.tally(variant).total() for variant in passing)
        luck = math.comb(launches, failures) / math.comb(launches + passes, failures)
        bar = _LUCK_OF_A_FLAKE if self.saw_a_flake() else _LUCK
        return luck < bar and all(map(self._only_passed, passing))

    def _only_passed(self, variant: Variant) -> bool:
        return self.known(variant) in (Outcome.PASSED, None)

    def _passes_needed(self) -> int:
        tally = self.tally(self.original)
        if not (tally[Outcome.SAME] and tally[Outcome.PASSED]):
            return 1
        pass_rate = tally[Outcome.PASSED] / (tally[Outcome.PASSED] + tally[Outcome.SAME])
        return math.ceil(math.log(_MISS) / math.log(pass_rate))


Item = TypeVar("Item")

_MOST_UNDECIDED = 4


def boundary(
    steps: Sequence[Variant], trials: Trials, eager: int = 0
) -> tuple[Variant | None, Variant]:
    """The last step that passes, if any does, and the first that fails. The final step must fail.

    The first `eager` steps are tried in order, and the rest by halving. A step that is skipped or
    fails in another way is stepped round, as `git bisect skip` does.
    """
    while True:
        known = [trials.known(step) for step in steps]
        failing = known.index(Outcome.SAME)
        passing = max((i for i in range(failing) if known[i] is Outcome.PASSED), default=-1)
        between = range(passing + 1, failing)
        untried = [index for index in between if known[index] is None]
        if not untried or len(between) - len(untried) >= _MOST_UNDECIDED:
            return steps[passing] if passing >= 0 else None, steps[failing]
        trials.outcome(steps[untried[0] if untried[0] < eager else untried[len(untried) // 2]])


def minimal_subset(items: Sequence[Item], holds: Callable[[list[Item]], bool]) -> list[Item]:
    """Some of the items for which `holds`, of which no one can be spared.

    It must hold for all of them, and not for none. Each item that is needed costs one bisection.
    """
    needed: list[Item] = []
    rest = list(items)

    def holds_with(count: int) -> bool:
        return holds(needed + rest[:count])

    while rest and not (needed and holds(needed)):
        last = bisect.bisect_left(range(1, len(rest)), True, key=holds_with)
        needed, rest = [rest[last], *needed], rest[:last]
    # Bisection assumes that adding an item never undoes the effect, and settings can.
    while len(needed) > 1:
        fewer = next((others for others in each_left_out(needed) if holds(others)), None)
        if fewer is None:
            break
        needed = fewer
    return needed


def each_left_out(items: list[Item]) -> list[list[Item]]:
    return [items[:index] + items[index + 1 :] for index in range(len(items))]
