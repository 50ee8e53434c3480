"""Everything that went wrong in a launch, line by line, and whether two launches failed alike."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from harness.diagnosis.faults import Fault, fault_of
from harness.model.evidence import RankEvidence
from harness.model.records import Attempt
from harness.model.vocabulary import Status

#: Like a failed check, this exception has a line for each thing that went wrong.
_SEVERAL = "VariationsRaised"
_LONGEST = 600
_VARYING = re.compile(
    r"(?<!\w)/[^\s'\"]+|\b0x[0-9a-f]+|\b(?:nan|inf)\b|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
)


def symptoms_of(attempt: Attempt, ranks: Iterable[RankEvidence]) -> list[str]:
    """A launch's message tells of its first fault. These are all of them, from every rank."""
    if attempt.status != Status.FAILED:
        return []
    faults = [fault for rank in ranks if (fault := fault_of(rank)) and not fault.secondary]
    lines = [line for fault in faults for line in _lines(fault)]
    if all((fault.failure, fault.cause) != (attempt.failure, attempt.cause) for fault in faults):
        lines.append(f"{attempt.failure} in {attempt.phase}, {attempt.cause}: {attempt.message}")
    return list(dict.fromkeys(line[:_LONGEST] for line in lines))


def _lines(fault: Fault) -> Iterator[str]:
    error = fault.error
    if error is None:
        yield f"{fault.what} in {fault.evidence.phase}"
    elif (error.check or error.type == _SEVERAL) and error.message.strip():
        yield from filter(None, map(str.strip, error.message.splitlines()))
    else:
        yield fault.what


def fails_in_a_new_way(before: Sequence[Attempt], after: Sequence[Attempt]) -> bool:
    """Whether `after` has a failure of a kind that none of `before` has."""
    old, new = ([a for a in side if a.status == Status.FAILED] for side in (before, after))
    if not all(attempt.symptoms for attempt in (*old, *new)):  # An earlier release's run.
        return not {a.failure for a in new} <= {a.failure for a in old}
    if all(attempt.bugs for attempt in old):
        bugs = {bug for attempt in old for bug in attempt.bugs}
        return not all(attempt.bugs and set(attempt.bugs) <= bugs for attempt in new)
    kinds = {kind for attempt in old for kind in kinds_of(attempt)}
    return not all(kinds_of(attempt) <= kinds for attempt in new)


def kinds_of(attempt: Attempt) -> set[str]:
    """Its symptoms, without what differs from one launch of the same fault to the next."""
    return set(map(_kind, attempt.symptoms))


def _kind(symptom: str) -> str:
    """In "mean: ...", the subject says what failed. In "step 2: ..." and exceptions it doesn't."""
    subject, colon, rest = symptom.partition(": ")
    if colon and not re.search(r"^raised |\b\d+\b", subject):
        return subject + "".join(re.findall(r" raised \w+", rest)[:1])
    # A note in brackets counts things, and comes and goes.
    return _VARYING.sub("#", re.sub(r" [(\[][^()\[\]]*[)\]]$", "", symptom))
