"""Which failures are excused, and which skips are not."""

from __future__ import annotations

from harness.diagnosis.known_bugs import known_bugs
from harness.model.records import Attempt, KnownFailure, Policy
from harness.selection import matches


def known_failure(policy: Policy, attempt: Attempt) -> KnownFailure | None:
    """The matrix file's first entry that covers this case on this stack.

    One that names no bug covers it however the attempt ended.
    """
    entries = _entries(policy, attempt)
    if attempt.bugs and set(attempt.bugs) <= {entry.bug for entry in entries}:
        return next(entry for entry in entries if entry.bug in attempt.bugs)
    return next((entry for entry in entries if entry.bug is None), None)


def is_tolerated(policy: Policy, attempt: Attempt, baseline_passed: bool) -> bool:
    """Whether a failure is wholly due to known bugs, and must not fail the run.

    Nobody can act on a bug that no release fixes, unless their baseline is free of it.
    """
    table = known_bugs()
    excused = {entry.bug for entry in _entries(policy, attempt)}
    if not (policy.strict or baseline_passed):
        excused |= {bug for bug in attempt.bugs if bug in table and not table[bug].fixed}
    return bool(attempt.bugs) and set(attempt.bugs) <= excused


def _entries(policy: Policy, attempt: Attempt) -> list[KnownFailure]:
    return [
        entry
        for entry in policy.known_failures
        if (not entry.stacks or attempt.stack in entry.stacks) and _excuses(entry.case, attempt)
    ]


def _excuses(selection: str, attempt: Attempt) -> bool:
    """`reduce` must not excuse all_reduce, and nor must `not reduce`, which to -k leaves it out."""
    case, suite = attempt.case, attempt.suite
    return matches(selection, case, suite) and matches(selection, case, suite, whole=True)


def is_required(policy: Policy, attempt: Attempt) -> bool:
    """Whether skipping this case leaves the run incomplete. Words may be parts, as for -k."""
    return any(matches(wanted, attempt.case, attempt.suite) for wanted in policy.required)
