"""What a stack asked for, held against what a case's ranks loaded, and those against each other."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from harness.model.specs import Stack, is_version
from harness.redact import Redactor
from harness.stacks.requirements import as_requirement, pin

Reports = Mapping[int, dict[str, Any]]

# Drivers differ in any cluster that is upgraded node by node; `doctor` lists them.
_MAY_DIFFER = ("driver",)
# torch loads these as it is imported, so a rank that has torch and lacks one was not given it.
_LOADED_WITH_TORCH = ("cuda", "nccl")


@dataclass(frozen=True)
class Mismatch:
    message: str
    ranks: list[int]  # the odd ones out; empty when it is all of them, or no side is the larger


def as_asked(stack: Stack) -> dict[str, Any]:
    """The fields that were given, other than the name, without their secrets."""
    given = {name: value for name, value in asdict(stack).items() if value and name != "name"}
    return given and Redactor(stack.env).data(given)


def check_loaded(stack: Stack, reports: Reports) -> Mismatch | None:
    reports = {rank: report for rank, report in sorted(reports.items()) if report.get("versions")}
    return next(_mismatches(stack, reports), None)


def _mismatches(stack: Stack, reports: Reports) -> Iterator[Mismatch]:
    with_torch = {rank: report for rank, report in reports.items() if "torch" in report["versions"]}
    for name, specifier, text in _requirements(stack):
        wrong = [
            rank
            for rank, report in (with_torch if name in _LOADED_WITH_TORCH else reports).items()
            if not _satisfies(name, report["versions"].get(name), specifier)
        ]
        if wrong:
            yield _not_as_asked(f"{name} {text}", name, wrong, reports)
    if stack.nccl and not is_version(stack.nccl):
        wrong = [rank for rank, report in with_torch.items() if not _has_file(stack.nccl, report)]
        if wrong:
            yield _not_as_asked(f"nccl {stack.nccl}", "nccl", wrong, reports)
    names = dict.fromkeys(name for report in reports.values() for name in report["versions"])
    for name in names:
        if name not in _MAY_DIFFER and (mismatch := _disagreement(name, reports)):
            yield mismatch


def _requirements(stack: Stack) -> Iterator[tuple[str, SpecifierSet | None, str]]:
    """Each library's name, the versions that will do (None: it must be absent), and the request."""
    if stack.cuda == "cpu":
        yield "cuda", None, "cpu"
    for name in ("python", "torch", "cuda", "nccl", "transformer_engine"):
        text = getattr(stack, name)
        if text and (is_version(text) or name in ("torch", "transformer_engine")):
            yield name, SpecifierSet(pin(text)), text
    for requirement in map(as_requirement, stack.pip):
        # A marker is for the node to judge.
        if requirement and requirement.specifier and not requirement.marker:
            name = re.sub(r"[-.]+", "_", requirement.name.lower())
            specifier = requirement.specifier
            if name.startswith("nvidia_cudnn_cu"):
                # The wheel has a fourth number, which the library does not report.
                name = "cudnn"
                specifier = SpecifierSet(re.sub(r"(==\d+\.\d+\.\d+)\.\d+", r"\1", str(specifier)))
            yield name, specifier, str(requirement.specifier).removeprefix("==")


def _satisfies(name: str, version: str | None, specifier: SpecifierSet | None) -> bool:
    if specifier is None:
        return version is None
    if version is None:
        return name not in _LOADED_WITH_TORCH
    try:
        return specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def _has_file(path: str, report: dict[str, Any]) -> bool:
    return bool(report.get("paths", {}).get("nccl") == report.get("nccl_asked", path))


def _not_as_asked(asked: str, name: str, wrong: list[int], reports: Reports) -> Mismatch:
    found = _describe(name, _by_version(name, {rank: reports[rank] for rank in wrong}), reports)
    message = f"the stack asks for {asked}, but {found}"
    return Mismatch(message, wrong if len(wrong) < len(reports) else [])


def _disagreement(name: str, reports: Reports) -> Mismatch | None:
    groups = _by_version(name, reports)
    groups.pop(None, None)  # a library that only some ranks imported
    if len(groups) < 2:
        return None
    largest, *others = sorted(groups.values(), key=len, reverse=True)
    odd = sorted(rank for ranks in others for rank in ranks)
    message = f"ranks differ in {name}: {_describe(name, groups, reports)}"
    return Mismatch(message, odd if len(largest) > len(others[0]) else [])


def _by_version(name: str, reports: Reports) -> dict[str | None, list[int]]:
    groups = defaultdict(list)
    for rank, report in reports.items():
        version = report["versions"].get(name)
        if version and name == "python":
            version = ".".join(version.split(".")[:2])
        # torch's suffix names its build. Others' is a commit, which varies with where it was built.
        elif version and name != "torch":
            version = version.partition("+")[0]
        groups[version].append(rank)
    return groups


def _describe(name: str, groups: Mapping[str | None, list[int]], reports: Reports) -> str:
    parts = []
    for ranks in sorted(groups.values(), key=len):
        first = reports[ranks[0]]
        listed = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8} more" * (len(ranks) > 8)
        version = first["versions"].get(name, "none")
        source = f" from {path}" if (path := first.get("paths", {}).get(name)) else ""
        parts.append(f"rank{'s' * (len(ranks) > 1)} {listed} loaded {version}{source}")
    return "; ".join(parts)
