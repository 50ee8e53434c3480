"""Lists suites' cases for the driver, which imports neither torch nor a suite itself.

It answers questions on one socket, each a line of JSON: what the files declare, and then, given
a function's final axes, which points remain and what they need.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import operator
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from harness.model.launchers import Launcher
from harness.rank.declare import PROFILES, Declaration
from harness.rank.frames import describe_error
from harness.rank.suite_file import Bodies, import_suite, plain, restorer

_PLACEMENT = ("ranks", "nodes")


def main() -> None:
    with socket.socket(fileno=int(sys.argv[1])) as driver, driver.makefile("rw") as channel:
        bodies: dict[str, Bodies] = {}
        for line in channel:
            file, question = json.loads(line)
            try:
                if question is None:
                    bodies[file] = _import_beside(file)
                reply = {"answer": answer(bodies[file], question)}
                print(json.dumps(reply), file=channel, flush=True)
            except BaseException as error:
                print(json.dumps({"error": describe_error(error, "")}), file=channel, flush=True)
    os._exit(0)


def answer(bodies: Bodies, question: dict[str, Any] | None) -> Any:
    if question is None:
        return {name: _grid(name, *body) for name, body in bodies.items()}
    declared, axes = bodies[question["function"]][1], question["axes"]
    return _allowed(declared, axes) if question.get("brief") else list(_points(declared, axes))


def _import_beside(file: str) -> Bodies:
    """Import a file as its ranks will, where no other suite's neighbours are in the way."""
    directory = os.path.dirname(file)
    before, search = set(sys.modules), list(sys.path)
    try:
        return import_suite(file)
    finally:
        sys.path[:] = search
        for name in set(sys.modules) - before:
            if os.path.dirname(vars(sys.modules[name]).get("__file__") or "") == directory:
                del sys.modules[name]


def _grid(name: str, body: Callable[..., object], declared: Declaration) -> dict[str, Any]:
    names = dict.fromkeys([*PROFILES, *declared.profiles])
    grids = {profile: declared.grid | declared.profiles.get(profile, {}) for profile in names}
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(body) for test in lazy):
        raise TypeError(f"{name} is a generator or async, so calling it would run nothing")
    for grid in grids.values():
        parameters = dict.fromkeys(axis for axis in grid if axis not in _PLACEMENT)
        try:
            inspect.signature(body).bind(None, **parameters)
        except TypeError as error:
            expected = ", ".join(["rank", *parameters])
            raise TypeError(f"{name} must take ({expected}) to match its grid: {error}") from None
    for axis, values in declared.grid.items():
        if not values:
            raise ValueError(f"{name} gives no values for {axis}, so it would never run")
        if len({str(plain(value)) for value in values}) < len({repr(value) for value in values}):
            raise ValueError(f"{name} has values of {axis} that print alike; give them names")
    if declared.together and not declared.sample:
        raise ValueError(f"{name} gives `together`, which means nothing without sample=True")
    if strangers := [axis for axis in declared.together if axis not in grids["full"]]:
        axes = ", ".join(grids["full"])
        raise ValueError(f"{name} has {strangers[0]!r} in `together`, but its axes are {axes}")
    profiles = {
        profile: {axis: [plain(value) for value in values] for axis, values in grid.items()}
        for profile, grid in grids.items()
    }
    return {"profiles": profiles, "sample": declared.sample, "together": declared.together}


def _allowed(declared: Declaration, axes: dict[str, list[Any]]) -> str:
    """A 0 or 1 for each point. `where` is asked once for each mix of the axes that it reads."""
    restore = restorer(declared)
    read = _arguments_of(declared.where, list(axes)) if callable(declared.where) else []

    @functools.cache
    def digit(indexes: tuple[int, ...]) -> str:
        point = {axis: axes[axis][index] for axis, index in zip(read, indexes, strict=False)}
        return "1" if _setting(declared.where, {"nodes": None, **restore(point)}) else "0"

    # With fewer than two positions, itemgetter gives no tuple.
    project = operator.itemgetter(*map(list(axes).index, read), 0, 0)
    points = itertools.product(*(range(len(values)) for values in axes.values()))
    return "".join(map(digit, map(project, points)))


def _points(declared: Declaration, axes: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    restore = restorer(declared)
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        arguments = {"nodes": None, **restore(point)}
        if not _setting(declared.where, arguments):
            continue
        needs = _setting(declared.needs, arguments)
        timeout = _setting(declared.timeout, arguments)
        start = _setting(declared.start, arguments)
        if start not in (None, *Launcher):
            raise ValueError(f"start must be one of {', '.join(Launcher)}, not {start!r}")
        if timeout is not None and not float(timeout) > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        yield {
            "point": point,
            "needs": [needs] if isinstance(needs, str) else [str(need) for need in needs],
            "timeout": None if timeout is None else float(timeout),
            "start": Launcher.FORK if start in (None, Launcher.REUSE) else start,
            "reuse": None if start is None else start == Launcher.REUSE,
            "device_id": bool(_setting(declared.device_id, arguments)),
        }


def _setting(setting: Any, arguments: dict[str, Any]) -> Any:
    if not callable(setting):
        return setting
    return setting(**{name: arguments[name] for name in _arguments_of(setting, list(arguments))})


def _arguments_of(setting: Callable[..., object], offered: list[str]) -> list[str]:
    wanted = inspect.signature(setting).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return offered
    return [name for name in wanted if name in offered]
