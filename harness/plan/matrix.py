"""The matrix file: stacks, and optionally suites, parameters and how results are judged."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.diagnosis.known_bugs import known_bugs
from harness.errors import UsageError, unknown
from harness.model.records import KnownFailure, Policy
from harness.model.specs import Stack
from harness.plan.matrix_stacks import read_stacks
from harness.plan.matrix_yaml import Value, read_yaml
from harness.selection import compile_selection

FORMAT = "1"

_SECTIONS = ("format", "stacks", "suites", "parameters", "thresholds", "required", "known_failures")
_KNOWN_FAILURE = "{case: zero and stage=3, reason: hangs in backward}"


@dataclass(frozen=True)
class Matrix:
    stacks: list[Stack] = field(default_factory=lambda: [Stack()])  # the baseline is first
    suites: list[str] = field(default_factory=list)  # names, or absolute paths
    parameters: dict[str, list[str]] = field(default_factory=dict)  # text, as from -p
    policy: Policy = field(default_factory=Policy)


def read_matrix(path: Path) -> Matrix:
    try:
        return _matrix(read_yaml(path), Path(os.path.abspath(path)).parent)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a matrix file.") from None


def _matrix(root: Value, folder: Path) -> Matrix:
    sections = _sections(root)
    families = {"current": [Stack()]}
    if section := sections.get("stacks"):
        families = read_stacks(section, folder)
        if not families:
            raise section.error("'stacks' is empty. Indent some under it, such as `current: {}`.")

    def listed(key: str) -> list[Value]:
        return sections[key].items() if key in sections else []

    def mapped(key: str, example: str, allowed: tuple[str, ...] | None = None) -> dict[str, Value]:
        return sections[key].mapping(f"{key}: {example}", allowed) if key in sections else {}

    parameters = mapped("parameters", "{ranks: [2, 4]}")
    thresholds = mapped("thresholds", "{time: 5%, loss: 2%}")
    shares = {name: _share(value) for name, value in thresholds.items()}
    return Matrix(
        stacks=[stack for family in families.values() for stack in family],
        suites=list(dict.fromkeys(_suite(item, folder) for item in listed("suites"))),
        parameters={name: _parameter(name, value) for name, value in parameters.items()},
        policy=Policy(
            required=[_selection(item) for item in listed("required")],
            known_failures=[_known_failure(item, families) for item in listed("known_failures")],
            time_threshold=shares.pop("time", Policy().time_threshold),
            memory_threshold=shares.pop("memory", Policy().memory_threshold),
            thresholds=shares,
        ),
    )


def _sections(root: Value) -> dict[str, Value]:
    sections = root.mapping("stacks: {current: {}}")
    # First, since a later format's keys would be unknown.
    if (stated := sections.get("format")) and stated.text(FORMAT) != FORMAT:
        raise stated.error(f"this rankcheck reads format {FORMAT} only. Upgrade it.")
    for name, value in sections.items():
        # As in Compose files, `x-` keys are a place to keep anchors.
        if name not in _SECTIONS and not name.startswith("x-"):
            raise value.error(unknown("key", name, _SECTIONS))
    return sections


def _suite(item: Value, folder: Path) -> str:
    text = item.text("suites: [collectives, checks/mine.py]")
    if "/" not in text and not text.endswith(".py"):
        if not re.fullmatch(r"[\w.-]+", text):
            raise item.error(f"{text!r} is not a suite's name. Several go in brackets: [a, b].")
        return text
    path = os.path.abspath(folder / os.path.expanduser(text))
    if not os.path.exists(path):
        raise item.error(f"there is no suite at {path}. Paths start at the matrix file's folder.")
    return path


def _parameter(name: str, value: Value) -> list[str]:
    example = f"{name}: [2, 4]"
    if not name.isidentifier():
        raise value.error(f"{name!r} is not a parameter's name. Write `name: [1, 2]`.")
    if value.is_unquoted:
        texts = [text.strip() for text in value.text(example).split(",")]
    else:
        texts = [item.text(example) for item in value.items()]
    if not texts or not all(texts):
        raise value.error(f"{name!r} lacks a value. Write it as in {example}.")
    if len(set(texts)) < len(texts):
        raise value.error(f"{name!r} lists the same value twice. Remove one.")
    counts = {"ranks": r"0*[1-9][0-9]{0,8}|node|all", "nodes": r"0*[1-9][0-9]{0,8}"}
    for text in texts:
        if name in counts and not re.fullmatch(counts[name], text):
            raise value.error(f"{name!r} takes counts from 1, as in {example}, not {text!r}.")
    return texts


def _share(value: Value) -> float:
    text = value.text("5%")
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", text)
    # A bare 5 could mean 5% or 500%.
    if not match or (not match[2] and float(match[1]) >= 1):
        raise value.error(f"{value.label} must be a share such as 5% or 0.05, not {text!r}.")
    return float(match[1]) / (100 if match[2] else 1)


def _selection(value: Value) -> str:
    expression = value.text("'zero and stage=3'")
    try:
        compile_selection(expression)
    except UsageError as error:
        raise value.error(str(error)) from None
    return expression


def _known_failure(item: Value, families: dict[str, list[Stack]]) -> KnownFailure:
    fields = item.mapping(_KNOWN_FAILURE, ("case", "bug", "reason", "stacks"))
    for key in ("reason",) if "bug" in fields else ("case", "reason"):
        if key not in fields:
            raise item.error(f"a known failure needs a {key}, as in {_KNOWN_FAILURE}.")
    case = _selection(fields["case"]) if "case" in fields else "*"
    reason = fields["reason"].text(_KNOWN_FAILURE)
    bug = fields["bug"].text("bug: DeepSpeed#7948") if "bug" in fields else None
    if bug is not None and bug not in known_bugs():
        raise fields["bug"].error(unknown("bug", bug, known_bugs()))
    stacks: list[str] = []
    if listed := fields.get("stacks"):
        named = families | {stack.name: [stack] for made in families.values() for stack in made}
        for entry in listed.items():
            name = entry.text("stacks: [old]")
            if name not in named:
                raise entry.error(unknown("stack", name, named))
            stacks += [stack.name for stack in named[name] if stack.name not in stacks]
        if not stacks:
            raise listed.error("'stacks' is empty. Name some, or remove it to mean every stack.")
    return KnownFailure(case=case, reason=reason, stacks=stacks, bug=bug)
