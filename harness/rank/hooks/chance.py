"""Whether a job is seeded, and the seeding for --diverge."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.rank.hooks.guard import Guard


@dataclass(frozen=True)
class _Generator:
    library: str
    seed: str  # the module's function for it
    state: Callable[[Any], object]  # from the module


GENERATORS = {
    "random": _Generator("random", "seed", lambda module: module.getstate()),
    "numpy.random": _Generator("numpy", "seed", lambda module: _numpy_state(*module.get_state())),
    "torch": _Generator("torch", "manual_seed", lambda module: _torch_state(module)),
}


class Chance:
    def __init__(self, guard: Guard, seed: int | None) -> None:
        self._guard, self._seed = guard, seed
        self._untouched: dict[str, object] = {}  # the states of those that have no seed yet
        self.unseeded: set[str] = set()

    def follow(self, name: str) -> None:
        module, generator = sys.modules[name], GENERATORS[name]
        if self._seed is not None:
            # Ranks that leave their batches to chance must still get different ones.
            getattr(module, generator.seed)((self._seed + int(os.environ.get("RANK", 0))) % 2**32)
            return
        self._untouched[name] = generator.state(module)
        self._guard.around(module, generator.seed, partial(self.seeding, name))
        self._guard.around(module, "default_rng", self.making_generator)

    def seeding(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name == "torch":  # A seed comes too late for a model that was made before it.
            self._check(name)
        elif next(iter((*args, *kwargs.values())), None) is not None:
            self._untouched.pop(name, None)  # Libraries draw from these as they are imported.

    def making_generator(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (args[0] if args else kwargs.get("seed")) is None and not _importing():
            self.unseeded.add("numpy")

    def settle(self) -> None:
        for name in list(self._untouched):
            self._check(name)

    def _check(self, name: str) -> None:
        state, generator = self._untouched.pop(name, None), GENERATORS[name]
        if state is not None and state != generator.state(sys.modules[name]):
            self.unseeded.add(generator.library)


def _importing() -> bool:
    """Whether a library is being imported. A module of the job's own is none."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    importing = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    return importing is not None and (
        importing.f_globals.get("__name__") != "__main__"
        and "-packages/" in importing.f_code.co_filename
    )


def _numpy_state(_kind: str, words: Any, position: int, *_: object) -> object:
    return words.tobytes(), position


def _torch_state(torch: Any) -> object:
    return torch.get_rng_state().tolist()
