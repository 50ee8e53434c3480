"""What pytest loads wherever rankcheck is installed.

It lies outside `harness`, and imports that only on meeting a suite: a project with none pays
nothing, and may have a module of its own by that name.
"""

from __future__ import annotations

import inspect
from typing import Any

import pytest

_HELP = "options of `rankcheck run` for @suite tests, as in '--ranks 4 --matrix matrix.yaml'"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankcheck").addoption("--rankcheck", metavar="OPTIONS", default="", help=_HELP)
    parser.addini("rankcheck", _HELP, type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rankcheck: a case of a @suite function, run on ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: Any
) -> list[pytest.Function] | None:
    if not (inspect.isfunction(obj) and "_rankcheck" in vars(obj)):
        return None
    from harness.pytest_plugin.collection import tests_of

    return tests_of(collector, name, obj) if collector.istestfunction(obj, name) else None
