"""The order in which things are tried, and what comes of it. Nothing here launches by itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from harness import signals
from harness.model.causes import Cause
from harness.model.vocabulary import ExitStatus, Failure, Phase
from harness.triage.smaller import fewer_nodes, fewer_ranks, shrink, simpler_value
from harness.triage.stacks import nccl_switch, other_stack
from harness.triage.surroundings import on_gloo, other_launcher, other_nodes
from harness.triage.trials import OutOfBudget, Trials
from harness.triage.variant import Outcome, Remedy, Subject, Variant

Search = Callable[[Subject, Trials], Remedy | None]

_OF_THE_NODE = (
    Cause.GPU_HARDWARE,
    Cause.DRIVER_MISMATCH,
    Cause.HOST_OOM,
    Cause.SHM_EXHAUSTED,
    Cause.PEER_LOST,
)
_OF_THE_TRANSPORT = (Cause.P2P, Cause.INFINIBAND, Cause.NETWORK_INTERFACE, Cause.COLLECTIVE_TIMEOUT)


@dataclass
class Conclusion:
    reproducer: Variant
    findings: list[Remedy] = field(default_factory=list)  # confirmed ones, the likeliest first
    tally: Counter[Outcome] = field(default_factory=Counter)  # of the unchanged case
    cut_short: str | None = None

    @property
    def reproduced(self) -> bool:
        return self.tally[Outcome.SAME] > 0

    @property
    def flaky(self) -> bool:
        return self.reproduced and self.tally[Outcome.PASSED] > 0

    @property
    def exit_status(self) -> ExitStatus:
        if self.findings:
            return ExitStatus.PASSED
        searched = self.reproduced and not self.cut_short
        return ExitStatus.FAILED if searched else ExitStatus.INCOMPLETE


def investigate(subject: Subject, trials: Trials, shrink_first: bool = False) -> Conclusion:
    """With `shrink_first`, only the smallest form's parameters are questioned."""
    conclusion = Conclusion(subject.original)
    try:
        _pursue(subject, trials, conclusion, shrink_first)
    except OutOfBudget as spent:
        conclusion.cut_short = str(spent)
    except KeyboardInterrupt as stop:
        conclusion.cut_short = signals.reason(stop)
    conclusion.findings = [f for f in conclusion.findings if trials.proven(f.failing, f.passing)]
    conclusion.tally = trials.tally(subject.original)
    return conclusion


def _pursue(subject: Subject, trials: Trials, conclusion: Conclusion, shrink_first: bool) -> None:
    if trials.run(subject.original) is not Outcome.SAME:
        if subject.regression:
            return
        trials.measure_rate()
        if not trials.fails(subject.original):
            return
    searches = _searches(subject)
    if shrink_first and not trials.saw_a_flake():
        conclusion.reproducer = shrink(subject, trials)
        subject = replace(subject, original=conclusion.reproducer)
        searches = [
            partial(simpler_value, name=name)
            for name, value in subject.original.case.params.items()
            if [value] != subject.values.get(name, [])[:1]
        ]
    for search in searches:
        # A pass that doesn't hold up is remembered as what it was, so each search goes elsewhere.
        while finding := search(subject, trials):
            confirmed = trials.confirm(finding.failing, finding.passing)
            if confirmed:
                conclusion.findings.append(finding)
            if trials.saw_a_flake():
                trials.measure_rate()
            if confirmed:
                break
    # A flake that showed itself late raises the bar for what was confirmed early.
    if not [found for found in conclusion.findings if trials.confirm(found.failing, found.passing)]:
        if subject.regression or shrink_first:
            return
        trials.measure_rate()
    if not (subject.regression or shrink_first or trials.tally(subject.original)[Outcome.PASSED]):
        conclusion.reproducer = shrink(subject, trials)


def _searches(subject: Subject) -> list[Search]:
    """The likeliest first, and then the cheapest: another stack may have to be built."""
    if subject.regression:  # Less work is no remedy for slow work.
        return [other_stack, nccl_switch]
    failure = subject.failure
    likely: list[tuple[Search, bool]] = [
        (other_launcher, failure.phase == Phase.LAUNCH or failure.cause == Cause.RENDEZVOUS),
        (other_stack, bool(subject.good)),
        (other_nodes, failure.cause in _OF_THE_NODE),
        (nccl_switch, failure.cause in _OF_THE_TRANSPORT or failure.failure == Failure.HANG),
    ]
    parameters = [partial(simpler_value, name=name) for name in subject.original.case.params]
    rest: list[Search] = [fewer_nodes, fewer_ranks, *parameters]
    rest += [other_nodes, nccl_switch, on_gloo, other_launcher, other_stack]
    return list(dict.fromkeys([*(search for search, first in likely if first), *rest]))
