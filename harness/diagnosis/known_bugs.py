"""Recognises the bugs that libraries have shipped. The table is known_bugs.toml."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from harness.diagnosis.known_versions import is_among
from harness.diagnosis.signatures import read_data
from harness.diagnosis.symptoms import symptoms_of
from harness.model.evidence import LaunchEvidence, Ran
from harness.model.records import Attempt
from harness.selection import matches


@dataclass(frozen=True)
class Sign:
    """One way in which a bug shows."""

    line: str  # a pattern that finds one of a launch's symptoms
    cases: str | None = None  # built-in ones, selected as by -k; None for any case or script
    backend: str | None = None

    def applies_to(self, attempt: Attempt, builtin: bool) -> bool:
        if self.backend not in (None, attempt.backend):
            return False
        return self.cases is None or (builtin and matches(self.cases, attempt.case, whole=True))


@dataclass(frozen=True)
class Bug:
    id: str
    library: str
    releases: str  # a version specifier
    symptom: str
    way_round: str
    reproducer: str  # in reproducers/
    signs: list[Sign]
    fixed: str | None = None  # the first release that is known to be good
    link: str | None = None  # None until it is reported

    @property
    def advice(self) -> str:
        cure = (
            f"Fixed in {self.library} {self.fixed}." if self.fixed else "No release fixes it yet."
        )
        sources = ", ".join(filter(None, [self.link, f"reproducers/{self.reproducer}"]))
        return f"{self.symptom} {cure} {self.way_round} ({sources})"


@cache
def known_bugs() -> dict[str, Bug]:
    return {
        row["id"]: Bug(**row | {"signs": [Sign(**sign) for sign in row["signs"]]})
        for row in read_data("known_bugs.toml")["bug"]
    }


def is_likely_to_fail(case: str) -> bool:
    """Whether this built-in case shows a bug that no release fixes."""
    signs = (sign for bug in known_bugs().values() if not bug.fixed for sign in bug.signs)
    return any(sign.cases and matches(sign.cases, case, whole=True) for sign in signs)


def explanations(
    attempt: Attempt, versions: Mapping[str, str], builtin: bool = True
) -> list[list[Bug]]:
    """For each symptom, the bugs of these versions that show in just that way in this case."""
    signs = [
        (bug, sign)
        for bug in (known_bugs().values() if attempt.symptoms else ())
        if is_among(versions.get(bug.library), bug.releases)
        for sign in bug.signs
        if sign.applies_to(attempt, builtin)
    ]
    return [
        list({bug.id: bug for bug, sign in signs if re.search(sign.line, symptom)}.values())
        for symptom in attempt.symptoms
    ]


def with_bugs(attempt: Attempt, launch: LaunchEvidence) -> Attempt:
    """Add the symptoms, and the known bugs if those account for every one."""
    ran = launch.result.case if isinstance(launch.result, Ran) else None
    attempt = replace(attempt, symptoms=symptoms_of(attempt, ran.ranks if ran else []))
    builtin = not os.path.isabs(launch.task.case.file)
    found = explanations(attempt, ran.versions if ran else {}, builtin)
    bugs = {bug.id: bug for some in found for bug in some}
    if all(found):
        named = [f"This stack has bug {bug.id}: {bug.advice}" for bug in bugs.values()]
        return replace(attempt, bugs=list(bugs), next=named or attempt.next)
    in_part = [f"Bug {bug.id} explains only a part of this: {bug.advice}" for bug in bugs.values()]
    return replace(attempt, next=[*in_part, *attempt.next])
