"""The checks of a step that need no reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import nn

from harness.rank.context import Rank
from harness.training.compare import Comparison
from harness.training.trainer import Batch, NamedTensors, named_parameters

#: Gives all ranks' microbatches for a step, and the slice of them that is this rank's.
StepData = Callable[[], tuple[list[Batch], slice]]


class AgreementChecker:
    """Every tensor is there, whole and finite, and replicas hold the same bits."""

    def __init__(self, rank: Rank, model: nn.Module) -> None:
        self._rank = rank
        #: The ranks that must hold the same bits as this one.
        self.replicas: Sequence[int] = ()
        self._names = [name for name, _ in named_parameters(model)]
        self._trained = [name for name, p in named_parameters(model) if p.requires_grad]
        #: The worst error so far of each kind, as in "gradient_error".
        self.worst: dict[str, float] = {}

    def after_backward(
        self, when: str, losses: torch.Tensor, gradients: NamedTensors, step: StepData
    ) -> None:
        self.agree(when, losses, "gradient of", gradients)

    def after_update(
        self,
        when: str,
        parameters: NamedTensors,
        max_norm: float | None = None,
        norm: float | None = None,
    ) -> None:
        self.agree(when, None, "parameter", parameters)

    def agree(self, when: str, losses: torch.Tensor | None, kind: str, read: NamedTensors) -> None:
        comparison = Comparison(self._rank, when, self.replicas)
        if losses is not None:
            comparison.add("loss", losses, replicated=False)
        unseen = dict.fromkeys(self._names if kind == "parameter" else self._trained)
        for name, tensor in read:
            if name in unseen:
                del unseen[name]
                comparison.add(f"{kind} {name}", tensor)
        for name in unseen:
            comparison.add(f"{kind} {name}", None)
        comparison.settle()
