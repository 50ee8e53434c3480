"""rankcheck: a test harness for multi-GPU training stacks.

Importing this package loads neither Ray nor pandas nor torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from harness.rank.declare import suite
from harness.rank.outcome import WrongResult

if TYPE_CHECKING:
    from harness.api import load, run
    from harness.comparison.compare import compare
    from harness.rank.context import Rank

__version__ = "0.1.0"
__all__ = ["Rank", "WrongResult", "compare", "load", "run", "suite"]

_IMPORTED_ON_USE = {
    "Rank": "harness.rank.context",
    "compare": "harness.comparison.compare",
    "load": "harness.api",
    "run": "harness.api",
}


def __getattr__(name: str) -> object:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
