"""Imports a suite file by its path, and maps parameter values to and from plain data."""

from __future__ import annotations

import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from typing import Any

from harness.paths import builtin_suites
from harness.rank.declare import Declaration, declaration_of

Bodies = dict[str, tuple[Callable[..., object], Declaration]]


def import_suite(path: str) -> Bodies:
    # Under its own name, a file called deepspeed.py would stand in for the library.
    name = "rankcheck_suite_" + re.sub(r"\W", "_", Path(path).stem)
    # Last, for the same reason. The built-in suites have no modules beside them.
    if Path(path).parent != builtin_suites():
        sys.path.append(str(Path(path).parent))
    # A file in a package, as tests often are, may import its neighbours relatively.
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), Path(path).parents))
    if packages and Path(path).parent != builtin_suites():
        sys.path.append(str(packages[-1].parent))
        name = ".".join([*(folder.name for folder in reversed(packages)), name])
    loader = SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return {
        attribute: (value, declared)
        for attribute, value in vars(module).items()
        if inspect.isfunction(value)
        and (declared := declaration_of(value))
        and value.__module__ == name
    }


def plain(value: object) -> Any:
    """How a value appears in case ids and tables."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    name = getattr(value, "__name__", None)
    # An address would differ in every process.
    return name if isinstance(name, str) else re.sub(r" at 0x[0-9a-f]+", "", str(value))


def restore(declared: Declaration, params: Mapping[str, Any]) -> dict[str, Any]:
    """The declared objects that plain values stand for, such as a torch dtype for its name."""
    return restorer(declared)(params)


def restorer(declared: Declaration) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """`restore` for many points, which reads the grid only once."""
    objects = {
        (axis, name): value
        for grid in (declared.grid, *declared.profiles.values())
        for axis, values in grid.items()
        for value in values
        if isinstance(name := plain(value), str)
    }
    return lambda params: {
        axis: objects.get((axis, value), value) if isinstance(value, str) else value
        for axis, value in params.items()
    }
