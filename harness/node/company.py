"""Divides what a rank wrote among the cases that it ran one after another."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.model.evidence import CasePart
from harness.model.orders import CASE_HEADING
from harness.model.records import Metric, from_json

Events = Mapping[str, list[dict[str, Any]]]

_HEADING = re.compile(re.escape(CASE_HEADING).replace(r"\{\}", r"(\d+)"))
_MOST_PHASES = 200


def whole(events: Events, log: str, rank: int, started: float) -> CasePart:
    """Of a rank that ran one case."""
    phases = events.get("phase", [])
    if len(phases) > _MOST_PHASES:
        phases = phases[: _MOST_PHASES // 2] + phases[-_MOST_PHASES // 2 :]
    return CasePart(
        started=started,
        log=log,
        metrics=[from_json(Metric, row | {"rank": rank}) for row in events.get("metric", ())],
        labels=[row["text"] for row in events.get("label", ())],
        timeline=[(row["name"], round(row["time"] - started, 3)) for row in phases],
    )


def parts(events: Events, log: str, rank: int, started: float) -> list[CasePart]:
    """One for each case that the rank began. The first holds the start, and the last the exit."""
    if "case" not in events:
        return []
    later = [event["time"] for event in events["case"][1:]]
    own: dict[int, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for kind in ("phase", "metric", "label"):
        for event in events.get(kind, ()):
            own[bisect_right(later, event["time"])][kind].append(event)
    first, *rest = _HEADING.split(log)
    logs = {int(number): text for number, text in zip(rest[::2], rest[1::2], strict=True)}
    logs[0] = first + logs.get(0, "")
    skipped = {event["number"]: event["reason"] for event in events.get("passed_over", ())}
    lost = "[rankcheck: left out, since these ranks' log was too long]\n"
    return [
        replace(whole(own[n], logs.get(n, lost), rank, began), skipped=skipped.get(n))
        for n, began in enumerate([started, *later])
    ]
