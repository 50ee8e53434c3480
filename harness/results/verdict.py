"""The verdict on a whole run, with what was planned set against what ran."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from harness.diagnosis.known_bugs import known_bugs
from harness.model.causes import Cause
from harness.model.records import Attempt, Manifest, Verdict
from harness.model.vocabulary import ExitStatus, Status
from harness.results.policy import is_required, is_tolerated, known_failure
from harness.selection import matches
from harness.text import plural

KNOWN_FAILURE = "known failure"
_REASONS_IN_A_SUMMARY = 3


def reconciled(manifest: Manifest, attempts: Iterable[Attempt]) -> list[Attempt]:
    """The attempts, then the launches that never ran, so that nothing drops out unseen."""
    listed = list(attempts)
    unfinished: dict[tuple[str, str, int], int] = {}
    for index, attempt in enumerate(listed):
        # A resumed run repeats what was left incomplete.
        key = attempt.case, attempt.stack, attempt.repeat
        if (earlier := unfinished.pop(key, None)) is not None:
            listed[earlier] = replace(listed[earlier], retried=True)
        if attempt.status == Status.INCOMPLETE:
            unfinished[key] = index
    return [*listed, *_not_run(manifest, listed)]


def standing(attempts: Iterable[Attempt]) -> list[Attempt]:
    """Where a launch was made again, the last attempt stands."""
    return [attempt for attempt in attempts if not attempt.retried]


def _not_run(manifest: Manifest, attempts: list[Attempt]) -> Iterator[Attempt]:
    done = {(attempt.case, attempt.stack, attempt.repeat) for attempt in standing(attempts)}
    counts = Counter((attempt.case, attempt.stack) for attempt in attempts)
    for case in manifest.cases:
        for stack in manifest.stacks:
            key = case["id"], stack["name"]
            for repeat in range(1, manifest.repeat + 1):
                if (*key, repeat) in done:
                    continue
                counts[key] += 1
                yield Attempt(
                    case=case["id"],
                    suite=case["suite"],
                    stack=stack["name"],
                    attempt=counts[key],
                    repeat=repeat,
                    ranks=case["ranks"],
                    nodes=case.get("nodes") or 0,
                    backend=manifest.backend,
                    params=case["params"],
                    status=Status.INCOMPLETE,
                    message="planned, but not run",
                )


def verdict_of(
    manifest: Manifest,
    attempts: Sequence[Attempt],
    cut_short: str | None = None,
    comparison: tuple[int, str] | None = None,
) -> Verdict:
    """`attempts` are reconciled. `comparison` is the stacks' exit status and summary."""
    counted = standing(attempts)
    counts = Counter[str](dict.fromkeys(Status, 0))
    listed_and_failed: dict[tuple[str, str], bool] = defaultdict(bool)
    for attempt in counted:
        failed = attempt.status == Status.FAILED
        known = (failed or attempt.status == Status.PASSED) and known_failure(
            manifest.policy, attempt
        )
        counts[KNOWN_FAILURE if known and failed else attempt.status] += 1
        if known:
            listed_and_failed[attempt.case, attempt.stack] |= failed
    tested = {attempt.suite for attempt in counted if attempt.status != Status.SKIPPED}
    not_tested = {a.suite: a.message for a in reversed(counted) if a.suite not in tested}
    lost = [a for a in attempts if a.retried and a.cause in (Cause.NODE_LOST, Cause.HOST_OOM)]
    notes = [f"{a.message}, under {a.case} on {a.stack}, which was launched again" for a in lost]
    notes += [
        f"{case} on {stack} is listed as a known failure, and now passes"
        for (case, stack), failed in listed_and_failed.items()
        if not failed
    ]

    compared, compared_in_words = comparison or (ExitStatus.PASSED, "")
    regressions = [compared_in_words] * (compared == ExitStatus.FAILED)
    gaps = [cut_short] if cut_short else []
    gaps += _gaps(manifest, counted, counts, tested)
    gaps += [compared_in_words] * (compared == ExitStatus.INCOMPLETE)
    excused = [a for a in tolerated(manifest, counted) if not known_failure(manifest.policy, a)]
    unexcused = counts[Status.FAILED] - len(excused)
    failures = [f"{unexcused} failed"] * bool(unexcused) + regressions
    notes += _bug_notes(counted)
    warnings = dict.fromkeys((a.case, a.stack, text) for a in counted for text in a.warnings)
    notes += ["warning: {} on {}: {}".format(*warning) for warning in warnings]
    if failures and not cut_short:
        status = ExitStatus.FAILED
    else:
        status = ExitStatus.INCOMPLETE if gaps else ExitStatus.PASSED

    tally = ", ".join(f"{number} {name}" for name, number in counts.items() if number)
    explained = [*regressions, *gaps, *[compared_in_words] * (compared == ExitStatus.PASSED)]
    parts = [f"{tally or 'no cases'} on {manifest.backend}", *explained[:_REASONS_IN_A_SUMMARY]]
    if lost:
        parts.append(f"a node was lost under {plural(len(lost), 'launch')}")
    parts += [plural(len(warnings), "warning")] * bool(warnings)
    parts += _bugs_named(manifest, counted)
    if excused:
        parts.append(
            f"{plural(len(excused), 'failure')} that no release fixes yet "
            f"would count only with --strict"
        )
    summary = "; ".join(filter(None, parts))
    reasons = failures + gaps
    return Verdict(Status[status.name], status, summary, dict(counts), reasons, notes, not_tested)


def tolerated(manifest: Manifest, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Of the standing attempts, those that failed for known bugs and don't fail the run."""
    baseline = manifest.stacks[0]["name"] if manifest.stacks else None
    statuses = defaultdict(set)
    for attempt in attempts:
        if attempt.stack == baseline:
            statuses[attempt.case].add(attempt.status)
    return [
        attempt
        for attempt in attempts
        if attempt.bugs
        and is_tolerated(manifest.policy, attempt, statuses[attempt.case] == {Status.PASSED})
    ]


def _bugs_named(manifest: Manifest, attempts: Sequence[Attempt]) -> Iterator[str]:
    for name in (stack["name"] for stack in manifest.stacks):
        if bugs := sorted({bug for a in attempts if a.stack == name for bug in a.bugs}):
            subject = "this stack" if len(manifest.stacks) == 1 else f"stack {name}"
            yield f"{subject} has bug {', bug '.join(bugs)}"


def _bug_notes(attempts: Sequence[Attempt]) -> Iterator[str]:
    cases = Counter(bug for bug, _ in {(bug, a.case) for a in attempts for bug in a.bugs})
    for name, bug in sorted(known_bugs().items()) if cases else ():
        if cases[name]:
            yield f"bug {name} fails {plural(cases[name], 'case')}: {bug.advice}"


def verdict_of_a_search(
    status: ExitStatus, summary: str, attempts: Sequence[Attempt], reasons: Sequence[str] = ()
) -> Verdict:
    """For `triage` and `doctor`, whose launches are expected to fail."""
    counts = Counter[str](attempt.status for attempt in standing(attempts))
    return Verdict(Status[status.name], status, summary, dict(counts), list(reasons))


def with_gap(verdict: Verdict, gap: str) -> Verdict:
    """The verdict, once something turns out to be missing. A failure is still a failure."""
    status = verdict.exit_status or ExitStatus.INCOMPLETE
    return replace(
        verdict,
        status=Status[status.name],
        exit_status=status,
        summary=f"{verdict.summary}; {gap}",
        reasons=[*verdict.reasons, gap],
    )


def _gaps(
    manifest: Manifest, attempts: list[Attempt], counts: Counter[str], tested: set[str]
) -> list[str]:
    gaps = []
    if counts[Status.INCOMPLETE]:
        gaps.append(f"{counts[Status.INCOMPLETE]} did not finish")
    elif not tested:
        gaps.append("nothing ran")
    skipped = [attempt for attempt in attempts if attempt.status == Status.SKIPPED]
    if manifest.sized and (unplaced := [attempt for attempt in skipped if attempt.unplaced]):
        gaps.append(f"the ranks or nodes asked for couldn't be met: {unplaced[0].message}")
    planned = {attempt.suite for attempt in attempts}
    for suite in (suite for suite in manifest.named_suites if suite not in tested):
        if suite in planned:
            gaps.append(f"every case of {suite} was skipped")
        elif not manifest.request.get("expression"):  # -k may leave a suite out on purpose.
            gaps.append(f"{suite} has no case in the {manifest.profile} profile")
    required = {a.case for a in skipped if is_required(manifest.policy, a)}
    gaps += [f"{case} is required, and was skipped" for case in sorted(required)]
    gaps += [
        f"no planned case is the required {wanted!r}"
        for wanted in manifest.policy.required
        if not manifest.narrowed and not any(matches(wanted, a.case, a.suite) for a in attempts)
    ]
    return gaps
