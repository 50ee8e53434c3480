"""Follows a rank's parameters from step to step: which move, and what its replicas should hold."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from harness.model.learning import NonFinite, Replica, Role
from harness.rank.hooks import tensors
from harness.rank.hooks.models import Copies, Held
from harness.rank.hooks.thinning import Thinned

# Estimates, which must come out alike on every rank: seconds a tensor, and bytes a second.
_EACH, _SPEED = 15e-6, {"cpu": 4e9, "cuda": 5e11}
_SECONDS_A_STEP = 4e-4
_LONGEST_INTERVAL = 16
_FEWEST_UPDATES = 3


class _Reading(NamedTuple):
    name: str
    module: str
    copies: Copies | None
    size: int
    trainable: bool
    coarse: bool  # a small update may be lost in its rounding


@dataclass
class _Track:
    size: int
    state: tuple[float, float]  # a checksum and a norm
    trainable: bool
    ever_trainable: bool
    always_trainable: bool
    coarse: bool
    moved: bool = False


def local(parameter: Any) -> Tensor | None:
    return tensors.plain(getattr(parameter, "ds_tensor", parameter))


class Parameters:
    def __init__(self, readback: tensors.Readback) -> None:
        self._readback = readback
        self._interval = 1
        self._tracks: dict[str, _Track] = {}
        self._updated: set[str] = set()  # an optimizer had a gradient and a learning rate for it
        self._updates = 0
        self._histories: dict[Copies, Thinned] = defaultdict(lambda: Thinned(128, head=32))
        self._latest: dict[Copies, dict[str, int]] = {}
        self._thawed: dict[str, bool] = {}  # whether it was ever trainable
        self.weights: int | None = None
        self.non_finite: NonFinite | None = None

    def due(self, step: int) -> bool:
        return step % self._interval == 0 or step.bit_count() == 1

    def about_to_update(self, held: Sequence[Held], groups: Sequence[dict[str, Any]]) -> None:
        names = {id(item.parameter): item.name for item in held}
        for group in groups:
            if isinstance(rate := group.get("lr", 1), Tensor) or rate:
                found = [(names.get(id(p)), p) for p in group["params"]]
                self._updated.update(name for name, p in found if name and p.grad is not None)
                # It updates master copies, and there is no telling whose.
                if not any(name for name, _ in found):
                    self._updated.update(names.values())

    def read(self, held: Sequence[Held], step: int, updates: int) -> None:
        found = [(item, part) for item in held if (part := local(item.parameter)) is not None]
        found = [(item, part) for item, part in found if part.is_floating_point()]
        found = [(item, part) for item, part in found if part.element_size() > 1]
        readings = [
            _Reading(
                item.name,
                item.module,
                item.copies,
                part.numel(),
                item.parameter.requires_grad,
                part.element_size() < 4 or len(getattr(item.parameter, "ds_shape", part.shape)) < 2,
            )
            for item, part in found
        ]
        parts = [part for _, part in found]
        if step == 0:
            seconds = sum(_EACH + p.nbytes / _SPEED.get(p.device.type, 4e9) for p in parts)
            self._interval = min(
                1 << int(seconds / _SECONDS_A_STEP).bit_length(), _LONGEST_INTERVAL
            )
        values = [*map(tensors.checksum, parts), *tensors.norms(parts)]
        self._readback.later(values, partial(self.record, readings, step, updates))

    def record(
        self, readings: list[_Reading], step: int, updates: int, values: list[float]
    ) -> None:
        families: dict[Copies, dict[str, tuple[float, float]]] = defaultdict(dict)
        count = len(readings)
        for reading, state in zip(
            readings, zip(values[:count], values[count:], strict=True), strict=True
        ):
            self._track(reading, state, step)
            if reading.copies:
                families[reading.copies][reading.name] = state
        for copies, states in families.items():
            latest = self._latest[copies] = {name: int(bits) for name, (bits, _) in states.items()}
            norm = math.hypot(*(norm for _, norm in states.values()))
            self._histories[copies].add(step, [tensors.digest(list(latest.values())), norm])
        self._updates = updates
        if step == 0:
            self.weights = tensors.digest(values[:count])

    def replicas(self) -> list[Replica]:
        return [
            Replica(copies.group, copies.exact, history.curve(), self._latest[copies])
            for copies, history in self._histories.items()
        ]

    def unmoved(self) -> list[str] | None:
        """Trainable parameters of which this rank holds a part, and has not moved it."""
        if self._updates < _FEWEST_UPDATES:
            return None
        any_moved = any(track.moved for track in self._tracks.values())

        def idle(name: str, track: _Track) -> bool:
            lost = any_moved and track.coarse and name in self._updated
            return track.always_trainable and not track.moved and not lost

        return [name for name, track in self._tracks.items() if idle(name, track)]

    def thawed(self, taking_turns: bool) -> list[str]:
        """Optimizers that take turns, as a GAN's do, freeze each other's parameters."""
        return [name for name, once in self._thawed.items() if not (once and taking_turns)]

    def _track(self, reading: _Reading, state: tuple[float, float], step: int) -> None:
        track, trainable = self._tracks.get(reading.name), reading.trainable
        if track is None or track.size != reading.size:
            new = _Track(reading.size, state, trainable, trainable, trainable, reading.coarse)
            new.moved = track is not None and track.moved
            self._tracks[reading.name] = new
            return
        if math.isnan(state[1]) and not math.isnan(track.state[1]) and not self.non_finite:
            self.non_finite = NonFinite(step, Role.PARAMETER, reading.module, "NaN", 1 << 30)
        if state[0] != track.state[0] or abs(state[1] - track.state[1]) > 1e-6 * state[1]:
            track.moved = True
            if not (trainable or track.trainable) and step > 1:
                self._thawed[reading.name] = track.ever_trainable
        track.state, track.trainable = state, trainable
        track.ever_trainable |= trainable
        track.always_trainable &= trainable
