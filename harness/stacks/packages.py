"""Every package that a rank could import, whether or not it did."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from functools import cache
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.model.evidence import RankReport


def packages_of(ranks: Iterable[RankReport]) -> dict[str, str]:
    """Versions by canonical name, on the node of these ranks. Each folder is read only once."""
    searches = (rank.loaded["search"] for rank in ranks if "search" in rank.loaded)
    search: list[str] = next(searches, [])
    # Importing setuptools puts its private copies on the path.
    return _installed(tuple(folder for folder in search if Path(folder).name != "_vendor"))


@cache
def _installed(search: tuple[str, ...]) -> dict[str, str]:
    # The first copy on the path is the one that an import finds.
    found = {name: version for folder in reversed(search) for name, version in _in_folder(folder)}
    return dict(sorted(found.items()))


@cache
def _in_folder(folder: str) -> list[tuple[str, str]]:
    found = []
    with contextlib.suppress(OSError):
        for record in sorted(Path(folder).glob("*.*-info")):
            # The name of the record spares us parsing a few hundred METADATA files.
            name, version, *_ = *record.stem.split("-"), ""
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                version = version or PathDistribution(record).version
                # Two installs from git may have one version.
                origin = json.loads((record / "direct_url.json").read_bytes())
                version += f" at {origin['vcs_info']['commit_id'][:12]}"
            found.append((str(canonicalize_name(name)), version or "unknown"))
    return found
