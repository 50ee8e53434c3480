"""Known problems of particular releases. The data is in known_versions.toml."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from typing import Any

from packaging.specifiers import SpecifierSet

from harness.diagnosis.signatures import read_data

# Builds add to the release: 2.7.0+cu126, 2.7.0a0+git1234, 2.26.2-1.
_RELEASE = re.compile(r"\d{1,4}(?:\.\d{1,4}){1,2}")


@cache
def _problems() -> list[dict[str, Any]]:
    return read_data("known_versions.toml")["problem"]


def known_problems(
    versions: dict[str, str], failure: str | None = None, signs: Collection[str] | None = None
) -> list[str]:
    """Notes on the known problems of these versions.

    `failure` keeps those that can produce it: hang, crash, wrong-result, exception, or the
    narrower hang-at-scale, hang-in-abort, gpu-oom and slow. A version
    that is missing or unreadable matches nothing. `signs` are the names of the facts and
    signatures in a log: given them, a problem also needs its own.
    """
    releases = {name: _release(version) for name, version in versions.items()}
    return [
        f"{problem['note'].format(**releases)} ({problem['source']})"
        for problem in _problems()
        if failure in (None, *problem["failures"])
        and (signs is None or all(sign in signs for sign in problem.get("needs", ())))
        and all(is_among(versions.get(name), wanted) for name, wanted in problem["when"].items())
    ]


def is_among(version: str | None, specifier: str) -> bool:
    release = _release(version)
    return release is not None and release in SpecifierSet(specifier)


def _release(version: str | None) -> str | None:
    found = _RELEASE.match(str(version).strip().removeprefix("v"))
    return found[0] if found else None
