"""What to say of a case that failed in ranks that had run others, and passed alone."""

from __future__ import annotations

from dataclasses import replace

from harness.model.evidence import Diagnosis, InCompany
from harness.text import plural

_NAMED = 8


def in_company(diagnosis: Diagnosis, company: InCompany | None) -> Diagnosis:
    if company is None or company.guilty:
        return diagnosis
    before = [case.id for case in company.before]
    if not before:
        return replace(diagnosis, details=[*diagnosis.details, "it passed when launched again"])
    named = ", ".join(["..."] * (len(before) > _NAMED) + before[-_NAMED:])
    return replace(
        diagnosis,
        message=f"only in company: {diagnosis.message}",
        details=[
            f"its ranks had run {plural(len(before), 'case')} before it ({named}), "
            "and it passes alone",
            *diagnosis.details,
        ],
        next=[
            "Look for what an earlier case, or a library under it, leaves behind in the process. "
            "If the rerun passes, the failure is intermittent: try --repeat.",
            "--isolate gives every case ranks of its own.",
        ],
    )


def company_labels(company: InCompany | None) -> list[str]:
    if company is None:
        return []
    if company.guilty:
        return [f"failed in the ranks of {company.guilty[0]}, which fails alone"]
    return ["only in company"] * bool(company.before)
