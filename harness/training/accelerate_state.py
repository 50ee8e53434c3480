"""Starts accelerate on a rank, and leaves none of its process-wide state for the next case."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from harness.rank.context import Rank
from harness.training.updates import expect_equal


@contextlib.contextmanager
def own_accelerate_state() -> Iterator[None]:
    """A decorator for a body. accelerate keeps its settings in singletons and in variables."""
    from accelerate.state import AcceleratorState, GradientState

    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def new_accelerator(rank: Rank, **options: Any) -> Any:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=rank.device.type == "cpu", **options)
    # Ranks that each believed themselves alone would pass many checks.
    place = accelerator.process_index, accelerator.num_processes
    expect_equal("accelerate's rank and world size", place, (rank.index, rank.world_size))
    return accelerator
