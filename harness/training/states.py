"""Copies and compares the nested states that go into checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from harness.rank.context import Rank
from harness.rank.outcome import WrongResult
from harness.training.compare import relative_error


def copy_of_state(state: Any, path: str = "") -> dict[str, Any]:
    """Every leaf by its path, copied. Of a DTensor it takes this rank's shard."""
    if isinstance(state, (Mapping, list, tuple)):
        items = state.items() if isinstance(state, Mapping) else enumerate(state)
        copies = (copy_of_state(value, f"{path}.{key}".lstrip(".")) for key, value in items)
        return {name: leaf for leaves in copies for name, leaf in leaves.items()}
    if isinstance(state, torch.Tensor):
        local = state.to_local() if hasattr(state, "to_local") else state
        return {path: local.detach().to("cpu", copy=True)}
    return {path: copy.deepcopy(state)}


def check_same_state(
    rank: Rank, actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float = 0.0
) -> None:
    """Raise WrongResult, on this rank, unless two results of `copy_of_state` agree."""
    problems = {name: "should not be there" for name in actual if name not in expected}
    for name, value in expected.items():
        if name not in actual:
            problems[name] = "is missing"
        elif problem := _difference(actual[name], value, tolerance):
            problems[name] = problem
    if problems:
        name, problem = next(iter(problems.items()))
        count = f"{len(problems)} of {len(expected)} entries are wrong"
        raise WrongResult(f"{name} on rank {rank.index} {problem} ({count})", culprits=[])


def _difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        same = type(actual) is type(expected) and actual == expected
        return None if same else f"is {actual!r:.60}, not {expected!r:.60}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return (
            f"is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    error = relative_error(actual, expected)
    return (
        None
        if error <= tolerance
        else f"has error {error:.3g}, over the tolerance of {tolerance:.3g}"
    )
