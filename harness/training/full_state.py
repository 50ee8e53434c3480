"""Restarts a run of torch's own parallelism from whole tensors, as people export a model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from harness.training.features import require_torch
from harness.training.job import Training
from harness.training.trainer import Trainer


def restart_whole(job: Training, first: Trainer, start: Callable[[], Trainer]) -> Trainer:
    """Check `first`'s whole weights, and give a new trainer all of its state."""
    require_torch(job.rank, "loading a whole state dictionary", "2.6")
    from torch.distributed.checkpoint import state_dict

    job.rank.phase("save")
    # A parameter that was never used has no optimizer state, which a strict load refuses.
    options = state_dict.StateDictOptions(full_state_dict=True, strict=False)
    state: Any = state_dict.get_state_dict(first.model, first.optimizer, options=options)
    weights, optimizer = copy.deepcopy(state)
    job.check_exported(weights)

    job.rank.phase("load")
    second = start()
    state_dict.set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=weights,
        optim_state_dict=optimizer,
        options=options,
    )
    second.follow(first)
    job.check_restored(second)
    return second
