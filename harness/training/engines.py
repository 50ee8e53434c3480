"""DeepSpeed engines for pipelines, experts and split sequences, stepped by SGD for `Updates`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from harness.rank.context import Rank
from harness.training.deepspeed_engine import start_deepspeed
from harness.training.files import share_files

Model = TypeVar("Model", bound=nn.Module)

LEARNING_RATE, MOMENTUM = 0.5, 0.5
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextlib.contextmanager
def own_deepspeed_groups(rank: Rank) -> Iterator[None]:
    """Start DeepSpeed, which keeps its groups in globals, and leave none for the next case."""
    from deepspeed.utils import groups

    start_deepspeed(rank)
    before = {
        name: copy.copy(value) if isinstance(value, dict) else value
        for name, value in vars(groups).items()
        if not name.startswith("__")
    }
    try:
        yield
    finally:
        vars(groups).update(before)


def rounded(model: Model, precision: str) -> Model:
    """With weights that the precision holds exactly, since master weights are made from those."""
    return model.to(_TYPES[precision]).float()


def new_engine(
    model: nn.Module,
    parameters: Iterable[Any],
    precision: str,
    batch: int,
    mesh: tuple[int, int] | None = None,
    **config: Any,
) -> Any:
    """`config` is DeepSpeed's own. `mesh` is the data-parallel and sequence-parallel sizes."""
    import deepspeed

    defaults = {
        "train_micro_batch_size_per_gpu": batch,
        "bf16": {"enabled": precision == "bf16"},
        # The default scale begins by skipping steps.
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
        "zero_allow_untested_optimizer": True,
    }
    trained = [p for p in parameters if isinstance(p, dict) or p.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=LEARNING_RATE, momentum=MOMENTUM)
    options = {"mesh_param": mesh} if mesh else {}
    return deepspeed.initialize(
        model=model, optimizer=optimizer, config=defaults | config, **options
    )[0]


def master_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """The most precise copy of each weight that DeepSpeed gives out."""
    from deepspeed.utils import safe_get_full_fp32_param

    weights = {}
    for name, parameter in model.named_parameters():
        master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        weights[name] = (parameter if master is None else master).detach().clone()
    return weights


def reloaded(rank: Rank, old: Any, new: Any) -> Any:
    """The new engine, once it has loaded a checkpoint of the old one."""
    directory = rank.scratch / "checkpoint"
    with rank.phase("save"):
        (directory / "saved").mkdir(parents=True, exist_ok=True)  # DeepSpeed does on one node only.
        old.save_checkpoint(str(directory), tag="saved")
        share_files(rank, directory)
    with rank.phase("load"):
        new.load_checkpoint(str(directory), tag="saved")
    return new
