"""What `doctor` has to say."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.model.vocabulary import ExitStatus
from harness.text import plural

SEVERITIES = ("error", "warning", "info")
_MOST_NAMED = 6


@dataclass
class Finding:
    severity: str
    kind: str
    hosts: list[str]
    message: str
    blames: str | None = None  # "nodes" makes the hosts suspects, and "link" the path between them
    gpus: list[str] = field(default_factory=list)  # by UUID, or else by index


@dataclass
class Checkup:
    findings: list[Finding] = field(default_factory=list)
    pairs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def suspect_nodes(self) -> list[str]:
        return sorted({host for f in self.findings if f.blames == "nodes" for host in f.hosts})

    @property
    def suspect_links(self) -> list[list[str]]:
        links = {tuple(f.hosts) for f in self.findings if f.blames == "link"}
        return [list(link) for link in sorted(links)]

    @property
    def exit_status(self) -> ExitStatus:
        if any(finding.blames or finding.severity == "error" for finding in self.findings):
            return ExitStatus.FAILED
        unchecked = any(finding.kind == "not-checked" for finding in self.findings)
        return ExitStatus.INCOMPLETE if unchecked else ExitStatus.PASSED

    @property
    def summary(self) -> str:
        links = [" - ".join(link) for link in self.suspect_links]
        parts = [
            f"suspect {noun}{'s' * (len(names) > 1)}: {few(names)}"
            for noun, names in (("node", self.suspect_nodes), ("link", links))
            if names
        ] or ["no suspect node or link"]
        for severity in SEVERITIES[:2]:
            if count := sum(finding.severity == severity for finding in self.findings):
                parts.append(plural(count, severity))
        return "; ".join(parts)

    def gravest_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda finding: SEVERITIES.index(finding.severity))

    def to_json(self) -> dict[str, Any]:
        shown = ("severity", "kind", "hosts", "gpus", "message")
        return {
            "suspect_nodes": self.suspect_nodes,
            "suspect_links": self.suspect_links,
            "findings": [{key: getattr(f, key) for key in shown} for f in self.gravest_first()],
            "pairs": self.pairs,
        }


def few(names: Iterable[str]) -> str:
    listed = list(names)
    more = len(listed) - _MOST_NAMED
    return ", ".join(listed[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def gpu_named(host: str, index: str, uuid: str) -> str:
    return f"GPU {index} of {host}" + (f" ({uuid})" if uuid != index else "")
