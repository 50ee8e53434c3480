"""A comparison in words: its summary, reasons to doubt it, and what it left unsettled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from harness.comparison.changes import TENSORS, Change
from harness.comparison.curves import curves_of
from harness.comparison.differences import unlike_conditions
from harness.comparison.divergence import Likeness
from harness.comparison.measures import STEP, Kind
from harness.comparison.sides import Outcome, Pair
from harness.comparison.slow_nodes import Fault
from harness.errors import unknown
from harness.model.vocabulary import CaseStatus, ChangeVerdict, ExitStatus
from harness.text import plural

if TYPE_CHECKING:
    from harness.comparison.compare import Comparison

_LIKENESSES = {
    Likeness.DIVERGED: "diverged",
    Likeness.UNKNOWN: "with no tensors to compare",
    Likeness.ROUNDING: "within rounding",
    Likeness.IDENTICAL: "bit-identical",
}


def summary_of(result: Comparison) -> str:
    if result.surveyed:
        return _survey_summary(result)

    def count(verdict: ChangeVerdict, where: Callable[[Change], bool] = lambda _: True) -> int:
        return sum(
            any(change.verdict == verdict and where(change) for change in changes)
            for changes in result.by_cell.values()
        )

    v = ChangeVerdict
    counted = [
        (n := count(v.NEW_FAILURE, lambda c: c.fails), plural(n, "new failure")),
        (n := count(v.SLOWER), plural(n, "regression")),
        (n := count(v.DRIFT, lambda c: c.not_finite), f"{n:,} with values no longer finite"),
        (
            n := count(v.DRIFT, lambda c: c.fails and not c.not_finite and c.metric != TENSORS),
            f"{n:,} with {_drifting(result)} beyond the threshold",
        ),
        *(
            (n := sum(item.likeness == word for item in result.tensors), f"{n:,} {phrase}")
            for word, phrase in _LIKENESSES.items()
        ),
        (len(result.slow_nodes), _slow_nodes_named(result)),
        (n := count(v.FLAKY), f"{n:,} flaky"),
        (n := count(v.MISSING, lambda c: c.measure is None), f"{n:,} missing"),
        (n := len(result.pairing.dropped), f"{plural(n, 'stack')} missing"),
        (n := count(v.NEW_FAILURE, lambda c: not c.fails), plural(n, "known failure")),
        (n := count(v.STILL_FAILING), f"{n:,} still failing"),
        (n := count(v.MISSING, lambda c: bool(c.measure)), f"{n:,} with metrics missing"),
        (n := count(v.DRIFT, lambda c: not c.fails), f"{n:,} with numerical drift"),
        (n := count(v.FIXED), f"{n:,} fixed"),
        (n := count(v.FASTER), f"{n:,} improved"),
        (
            n := count(v.INCONCLUSIVE, lambda c: not (c.minor or _is_number(c))),
            f"{n:,} inconclusive in speed or memory",
        ),
        (n := count(v.INCONCLUSIVE, _is_number), f"{n:,} not seeded, so learning not judged"),
        (n := len(_untimed(result)), f"{n:,} with speed not judged"),
    ]
    phrases = [phrase for number, phrase in counted if number]
    if result.exit_status == ExitStatus.PASSED and not (count(v.NEW_FAILURE) or count(v.FLAKY)):
        phrases.insert(0, f"no new failure in {plural(result.compared, 'case')}")
    if result.unfinished:
        phrases.append(plural(len(result.unfinished), "unfinished run"))
    if result.damaged:
        phrases.append("not every file held its table")
    if not result.compared and result.exit_status != ExitStatus.FAILED:
        phrases.append("nothing could be compared")
    return ", ".join(phrases)


def warnings_of(result: Comparison) -> list[str]:
    found = [warning for pair in result.pairs for warning in unlike_conditions(pair)]
    found += [
        f"{path} has no verdict: it is still going, or its driver was killed."
        for path in result.unfinished
    ]
    found += [f"Stack {name} is only in the first run." for name in result.pairing.dropped]
    found += [f"Stack {name} is only in the second run." for name in result.pairing.added]
    for pair in result.pairs:
        if pair.overlaid and not any(result.changes_of(case, pair) for case in pair.cases):
            table = pair.baseline if pair.baseline.imported else pair.candidate
            found.append(
                f"The run has no undisturbed sweep with the collective, ranks, dtype and sizes "
                f"of {', '.join(table.outcomes)}. Make one with: rankcheck run collectives "
                "--profile bench --ranks N"
            )
    found += _doubts_about_jobs(result)
    for side in result.sides if result.pairs or result.surveyed else []:
        if side.imported:
            found += (side.run.verdict or {}).get("notes", [])
            for case, outcome in side.outcomes.items():
                details = [label for attempt in outcome.attempts for label in attempt.labels]
                if outcome.failing:
                    details.insert(0, outcome.telling.message)
                found += [f"{side.label}: {case}: {detail}" for detail in details]
        elif cut := sum(o.status == CaseStatus.INCOMPLETE for o in side.outcomes.values()):
            found.append(f"{side.label} is unfinished: {plural(cut, 'case')} incomplete.")
    return list(dict.fromkeys(found))


def notes_of(result: Comparison) -> Iterator[str]:
    yield from (item.sentence for item in result.tensors)
    if result.tensors and _untimed(result):
        yield "Fingerprints slow a job, so speed and memory aren't judged under --diverge."
        return
    outcomes = [(case, side.outcomes.get(case)) for side in result.sides for case in result.cases]
    if shared := {case for case, o in outcomes if o and o.headline and not o.undisturbed}:
        yield (
            f"No speed verdict for launches that shared nodes or GPUs, or were profiled "
            f"({plural(len(shared), 'case')}). --repeat or --profile bench gives each case "
            "its nodes to itself."
        )
    unsettled = (change for change in result.changes if not change.minor)
    totals = sorted((c.launches or 0) + c.more_repeats for c in unsettled if c.more_repeats)
    if totals:
        total = totals[len(totals) * 3 // 4]
        how = f"--repeat {total}"
        if any(side.imported for side in result.sides):
            how = f"{total} launches a side (put their nccl-tests outputs in one file or folder)"
        yield f"About {how} would settle most of what is inconclusive."
    if any(c.p is not None for c in result.changes) and not result.pairs[0].alternated:
        yield "These launches did not take turns, so drift in the cluster counts as a change."


def _slow_nodes_named(result: Comparison) -> str:
    nodes = sorted({f.nodes[0] for f in result.slow_nodes if f.kind == Fault.NODE})
    others = {tuple(f.nodes) for f in result.slow_nodes if f.kind != Fault.NODE}
    named = [f"node {node}" for node in nodes] + [
        f"pair {' and '.join(hosts)}" if len(hosts) == 2 else "many links"
        for hosts in sorted(others, key=lambda hosts: (len(hosts) == 2, hosts))
    ]
    more = f" and {len(named) - 3} more" * (len(named) > 3)
    return f"slow or failing: {', '.join(named[:3])}{more}"


def _survey_summary(result: Comparison) -> str:
    found = _slow_nodes_named(result) if result.slow_nodes else "no slow node or link"
    tables = (result.sides[0].run.verdict or {}).get("summary", "")
    return f"{found}, of {result.surveyed:,} pairs or nodes measured; {tables}"


def _drifting(result: Comparison) -> str:
    moved = (c.metric for c in result.changes if c.verdict == ChangeVerdict.DRIFT and c.fails)
    return " or ".join([name for name in dict.fromkeys(moved) if name != TENSORS][:3])


def _jobs(result: Comparison) -> list[tuple[Pair, str, Outcome, Outcome]]:
    """Users' own jobs that passed on both sides."""
    both = [
        (pair, case, old, new)
        for pair in result.pairs
        for case, old in pair.baseline.outcomes.items()
        if old.launches and (new := pair.candidate.outcomes.get(case)) and new.launches
    ]
    cases = (case for side in result.sides for case in side.run.manifest.cases)
    scripts = {case["id"] for case in cases if case.get("function", "") is None}
    return [item for item in both if item[1] in scripts or item[2].telling.digests]


def _untimed(result: Comparison) -> list[str]:
    """Jobs whose speed has no verdict, not even an inconclusive one."""
    return [
        case
        for pair, case, _, _ in _jobs(result)
        if not any(change.measure == STEP for change in result.changes_of(case, pair))
    ]


def _doubts_about_jobs(result: Comparison) -> Iterator[str]:
    for change in result.changes:
        if change.verdict == ChangeVerdict.INCONCLUSIVE and _is_number(change):
            yield (
                f"{change.case} is {change.note}, so its {change.metric} can't be compared. "
                "Seed it, or pass --diverge, which does."
            )
    for pair, case, old, new in _jobs(result):
        before, after = (max(map(max, curves_of(o, STEP.name)), default=0) for o in (old, new))
        if not (before or after):
            yield f"{case} made no optimizer step, so its learning and speed weren't judged."
        elif before != after:
            yield (
                f"{case} made {plural(after, 'step')} on {pair.candidate.label}, and "
                f"{before:,} on {pair.baseline.label}."
            )
    recorded = {m.name for side in result.sides for o in side.outcomes.values() for m in o.measures}
    for name in result.policy.thresholds if result.pairs and recorded else ():
        if name not in recorded:
            known = sorted({*recorded, "time", "memory"})
            yield f"A threshold judged nothing: {unknown('metric', name, known)}"


def _is_number(change: Change) -> bool:
    return change.measure is not None and change.measure.kind is Kind.NUMBER
