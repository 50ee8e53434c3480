"""Folders of nightly runs with invented results."""

import json
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

from harness.model.records import Manifest, StackOnNode
from tests.support.made_up_runs import PASSED


def started(night):
    return (datetime(2026, 1, 1, 3, tzinfo=UTC) + timedelta(days=night)).isoformat()


def write_night(
    folder, night, attempts, *, name=None, node=None, verdict=PASSED, **manifest_fields
):
    """Without the writer, which waits for the disk after every line. `node` is for each stack."""
    path = folder / (name or f"night-{night}")
    path.mkdir(parents=True)
    stacks = list(dict.fromkeys(row.stack for row in attempts))
    cases = {
        row.case: {"id": row.case, "suite": row.suite, "ranks": row.ranks, "params": row.params}
        for row in attempts
    }
    manifest = Manifest(
        path.name, started(night), ["rankcheck", "run"], "gloo", "quick",
        [{"name": stack} for stack in stacks], list(cases.values()),
    )  # fmt: skip
    (path / "run.json").write_text(json.dumps(asdict(replace(manifest, **manifest_fields))))
    nodes = [StackOnNode(stack, "node-a", **node or {}) for stack in stacks]
    for file, rows in (("cases.jsonl", attempts), ("stacks.jsonl", nodes)):
        (path / file).write_text("".join(json.dumps(row, default=vars) + "\n" for row in rows))
    if verdict:
        (path / "verdict.json").write_text(json.dumps(verdict))
    return path
