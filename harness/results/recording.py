"""What a launch leaves in the run directory: its files, its stacks, and its one record."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.diagnosis.company import company_labels
from harness.diagnosis.hardware import hardware_labels
from harness.model.evidence import (
    CaseEvidence,
    Diagnosis,
    LaunchEvidence,
    Obstacle,
    Ran,
    RankEvidence,
    Stopped,
    Unready,
)
from harness.model.launchers import Launcher
from harness.model.records import Attempt, RankResult, StackOnNode
from harness.results import curves
from harness.stacks.proof import as_asked

# These differ from case to case, and would drown the differences between stacks.
_PER_CASE_SETTINGS = (
    "CUDA_VISIBLE_DEVICES",
    "NCCL_DEBUG_FILE",
    "NCCL_HOSTID",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)
_OPERATIONS_SAVED = 40
_PER_RANK = ("stragglers", "delays")


def attempt_of(
    launch: LaunchEvidence, diagnosis: Diagnosis, *, number: int, folder: str | None, rerun: str
) -> Attempt:
    """`folder` holds the launch's files."""
    task, result = launch.task, launch.result
    ran = result if isinstance(result, Ran) else Ran(CaseEvidence([], backend=launch.backend), [])
    ranks, versions = ran.ranks, ran.case.versions
    labels = ["shared GPU"] * ran.shared_gpus + [label for rank in ranks for label in rank.labels]
    labels += hardware_labels(ran.case) + company_labels(launch.in_company)
    start = ran.nodes[0].start if ran.nodes else None
    slowed = task.settings.trace or task.settings.hooks.diverge
    learned = {r.evidence.rank: r.evidence.learning for r in ranks if r.evidence.learning}
    judged = {name: value for name, value in vars(diagnosis).items() if name not in _PER_RANK}
    return Attempt(
        case=task.case.id,
        suite=task.case.suite,
        stack=launch.turn.stack.name,
        attempt=number,
        ranks=len(ranks) if start == Launcher.COMMAND else task.case.ranks,
        nodes=launch.nodes or task.case.nodes or len(task.hosts),
        backend=ran.case.backend,
        params=task.case.params,
        **judged,
        labels=list(dict.fromkeys(labels)),
        rerun=rerun,
        evidence=folder,
        repeat=launch.turn.repeat,
        retried=launch.retried,
        unplaced=isinstance(result, Stopped)
        and result.obstacle in (Obstacle.TOO_LARGE, Obstacle.NO_LONGER_FITS),
        started=launch.started,
        seconds=launch.seconds,
        start=start,
        exclusive=launch.exclusive,
        comparable=not (ran.shared_gpus or slowed or start == Launcher.REUSE),
        torch=versions.get("torch"),
        cuda=versions.get("cuda"),
        nccl=versions.get("nccl"),
        backend_class=next((rank.backend_class for rank in ranks if rank.backend_class), None),
        rank_results=[
            RankResult(
                rank=rank.evidence.rank,
                host=rank.evidence.host,
                gpu=rank.evidence.gpu,
                gpu_uuid=rank.loaded.get("gpu_uuid"),
                exit_code=rank.evidence.exit_code,
                phase=rank.evidence.phase,
                log=f"{folder}/rank{rank.evidence.rank}.log",
                timeline=rank.timeline,
                stack=rank.evidence.stack,
                straggler=rank.evidence.rank in diagnosis.stragglers,
                delay=diagnosis.delays.get(rank.evidence.rank),
            )
            for rank in ranks
        ],
        metrics=[metric for rank in ranks for metric in rank.metrics] + curves.metrics(learned),
        unseeded=sorted({name for seen in learned.values() for name in seen.unseeded}),
        digests=curves.digests(learned),
    )


def files_of(launch: LaunchEvidence) -> Iterator[tuple[str, str | CaseEvidence]]:
    result = launch.result
    if isinstance(result, Unready):
        logs = [node.broken.log for _, node in result.nodes if node.broken]
        yield from (("import.log", log) for log in logs[:1])
    if isinstance(result, Ran):
        for node in result.nodes:
            for rank in node.ranks:
                for suffix, text in rank.files.items():
                    yield f"rank{rank.evidence.rank}.{suffix}", text
                if (seen := rank.evidence.learning) and seen.fingerprints:
                    text = json.dumps(seen.fingerprints, default=vars, separators=(",", ":"))
                    yield curves.fingerprints_file(rank.evidence.rank), text
            if node.launcher:
                whose = f"of-rank{node.ranks[0].evidence.rank}" if node.ranks else f"on-{node.host}"
                yield f"launcher-{whose}.log", node.launcher.log
        yield "evidence.json", _without_logs(result.case)


def _without_logs(case: CaseEvidence) -> CaseEvidence:
    def shortened(rank: RankEvidence) -> RankEvidence:
        unfinished = [operation for operation in rank.operations if not operation.finished]
        finished = [operation for operation in rank.operations if operation.finished]
        kept = finished[-_OPERATIONS_SAVED:] + unfinished[:_OPERATIONS_SAVED]
        # Curves are in the attempt's record, and fingerprints in files of their own.
        learning = rank.learning and replace(rank.learning, curves={}, fingerprints=None)
        return replace(rank, log="", operations=kept, learning=learning)

    launchers = [replace(launcher, log="") for launcher in case.launchers]
    return replace(case, ranks=[shortened(rank) for rank in case.ranks], launchers=launchers)


def evidence_json(case: CaseEvidence) -> str:
    """Without empty fields, and with each group's members said once."""

    def as_data(value: Any) -> dict[str, Any]:
        fields = ((name, getattr(value, name)) for name in value.__dataclass_fields__)
        return {
            name: item for name, item in fields if item not in (None, "", []) and name != "groups"
        }

    groups = {(group.name, group.members[:2]): group for r in case.ranks for group in r.groups}
    return json.dumps(as_data(case) | {"groups": [*groups.values()]}, default=as_data)


def stacks_of(launch: LaunchEvidence) -> Iterator[StackOnNode]:
    result, stack = launch.result, launch.turn.stack
    if isinstance(result, Unready):
        for host, readiness in result.nodes:
            if readiness.unbuilt:
                yield StackOnNode(stack.name, host, as_asked(stack), error=readiness.unbuilt[1])
    for node in result.nodes if isinstance(result, Ran) else ():
        if not (loaded := [rank.loaded for rank in node.ranks if rank.loaded]):
            continue
        settings = {k: v for k, v in loaded[0]["settings"].items() if k not in _PER_CASE_SETTINGS}
        if backend_class := node.ranks[0].backend_class:
            settings["backend_class"] = backend_class
        yield StackOnNode(
            stack=stack.name,
            host=node.host,
            asked=as_asked(stack),
            versions=loaded[0]["versions"],
            paths=loaded[0]["paths"],
            gpus=[report["gpu"] for report in loaded if report["gpu"]],
            cpu=node.cpu,
            packages=node.packages,
            settings=settings,
            added=node.added,
            nccl_config=loaded[0]["nccl_config"],
            transports=sorted({name for rank in node.ranks for name in rank.transports}),
            interfaces=sorted({name for rank in node.ranks for name in rank.interfaces}),
        )


def merged(known: StackOnNode, row: StackOnNode) -> StackOnNode:
    """Each case shows a part of a stack: the libraries that it imports, the paths that it takes."""
    return replace(
        row,
        versions=known.versions | row.versions,
        paths=known.paths | row.paths,
        packages=known.packages or row.packages,
        settings=row.settings | known.settings,
        added=row.added | known.added,
        gpus=max(known.gpus, row.gpus, key=len),
        transports=sorted({*known.transports, *row.transports}),
        interfaces=sorted({*known.interfaces, *row.interfaces}),
    )
