"""The `suite` decorator: what a suite file declares about its cases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Body = TypeVar("Body", bound=Callable[..., object])

PROFILES = ("quick", "full", "bench")


@dataclass
class Declaration:
    """`needs`, `timeout`, `start`, `device_id` and `where` may be functions of the parameters."""

    grid: dict[str, list[Any]] = field(default_factory=dict)
    profiles: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    needs: Any = ()
    timeout: Any = None
    start: Any = None
    device_id: Any = False
    where: Any = True
    sample: bool = False
    together: tuple[str, ...] = ()


def declaration_of(function: object) -> Declaration | None:
    found = getattr(function, "__dict__", {}).get("_rankcheck")
    return found if isinstance(found, Declaration) else None


def _declare(function: Callable[..., object]) -> Declaration:
    return function.__dict__.setdefault("_rankcheck", Declaration())


def _axes(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {
        name: list(values) if isinstance(values, (list, tuple, range)) else [values]
        for name, values in grid.items()
    }


class _Suite:
    def __call__(
        self,
        body: Callable[..., object] | None = None,
        /,
        *,
        ranks: int | str | Sequence[int | str] = 2,
        nodes: int | Sequence[int] | None = None,
        needs: str | Sequence[str] | Callable[..., Sequence[str]] = (),
        timeout: float | Callable[..., float] | None = None,
        **grid: Any,
    ) -> Callable[[Body], Body]:
        """Declare a function as one case for each point of a grid.

        `ranks` takes counts, "node" (one whole node) and "all" (the whole cluster). `needs` names
        modules to import first: a missing one skips the case, and a broken one fails it.
        """

        def register(function: Any) -> Any:
            declared = _declare(function)
            placement = {"ranks": ranks} if nodes is None else {"ranks": ranks, "nodes": nodes}
            declared.grid = _axes({**placement, **grid})
            declared.needs, declared.timeout = needs, timeout
            return function

        return register if body is None else register(body)

    def options(
        self,
        *,
        where: Callable[..., bool] | bool = True,
        start: str | Callable[..., str | None] | None = None,
        device_id: bool | Callable[..., bool] = False,
        quick: Mapping[str, Any] | None = None,
        full: Mapping[str, Any] | None = None,
        bench: Mapping[str, Any] | None = None,
        accepts: Mapping[str, Any] | None = None,
        sample: bool = False,
        together: Sequence[str] = (),
    ) -> Callable[[Body], Body]:
        """Rarer settings, kept apart so that they take no names from the grid.

        `where` keeps only some points of the grid. `start` names a Launcher. `device_id` passes
        the rank's device to `init_process_group`. `quick`, `full` and `bench` replace axes in
        that profile; an empty axis leaves the function out of it. `accepts` has values that -p
        may name though no profile runs them. A function given here receives the parameters that
        it names, `ranks` included.

        With `sample`, `quick` and `bench` run few points that hold every pair of values, and
        `full` adds every triple, and every mix of the axes that `together` names.
        """

        def register(function: Body) -> Body:
            declared = _declare(function)
            declared.where, declared.start, declared.device_id = where, start, device_id
            declared.sample = sample
            declared.together = (together,) if isinstance(together, str) else tuple(together)
            given = zip((*PROFILES, "accepts"), (quick, full, bench, accepts), strict=True)
            declared.profiles = {name: _axes(axes) for name, axes in given if axes}
            return function

        return register


suite = _Suite()
