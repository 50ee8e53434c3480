"""Expands suites into the cases of a run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from harness.errors import UsageError, unknown
from harness.model.specs import Case, case_id
from harness.plan.covering import Group, Row, Space, covering, covering_array
from harness.plan.discovery import Axes, Collector, Declared, SuiteFile
from harness.plan.overrides import count, typed
from harness.selection import matches

LARGEST_PLAN = 100_000
LARGEST_SPACE = 5_000_000
PLACEMENT = ("ranks", "nodes")

Point = dict[str, Any]


@dataclass
class Choice:
    """What the user asked for."""

    profile: str = "quick"
    expression: str | None = None
    parameters: dict[str, list[str]] = field(default_factory=dict)  # ranks and nodes too
    gpus_per_node: int | None = None

    def names(self, case: str) -> bool:
        """Whether -k spells out this point, which no sample may then leave out."""
        return case[case.index("[") :] in (self.expression or "")


def parameter_names(collector: Collector) -> set[str]:
    functions = (function for file in collector.declared.values() for function in file.values())
    grids = (grid for function in functions for grid in function.profiles.values())
    return {axis for grid in grids for axis in grid} | set(PLACEMENT)


def check_size(launches: int) -> None:
    if launches > LARGEST_PLAN:
        raise UsageError(
            f"the plan has {launches:,} launches, and a run takes at most {LARGEST_PLAN:,}. "
            "Narrow it with -p, or use fewer stacks or repeats."
        )


def plan_cases(
    suites: Sequence[SuiteFile], collector: Collector, choice: Choice, sizes: Sequence[int]
) -> list[Case]:
    """`sizes` are the slots of each node, for the rank counts that follow the cluster."""
    functions = functions_of(suites, collector)
    cases: list[Case] = []
    for function in functions:
        cases += function.cases(choice, sizes)
        check_size(len(cases))
    if not cases and choice.expression:
        everything = plan_cases(suites, collector, replace(choice, expression=None), sizes)
        names = {function.own_name for function in functions} | {case.id for case in everything}
        raise UsageError(f"-k selects nothing: {unknown('case', choice.expression, names)}")
    return cases


def functions_of(suites: Sequence[SuiteFile], collector: Collector) -> list[Function]:
    found = [(suite, name) for suite in suites for name in collector.declared[suite.path]]
    plain = Counter(name for _, name in found)
    qualified = Counter(f"{suite.name}.{name}" for suite, name in found)
    functions = []
    for suite, own_name in found:
        name = own_name if plain[own_name] == 1 else f"{suite.name}.{own_name}"
        if qualified[name] > 1:
            raise UsageError(f"two files called {suite.name}.py declare {own_name}. Rename one.")
        functions.append(Function(suite, own_name, name, collector))
    return functions


@dataclass(frozen=True)
class Grid:
    """A function's axes once the options have had their say."""

    placements: list[dict[str, int]]
    axes: Axes

    @property
    def sizes(self) -> list[int]:
        """To a `Space`, the placements are the first axis."""
        return [len(self.placements), *map(len, self.axes.values())]

    def point(self, row: Row) -> Point:
        values = zip(self.axes.items(), row[1:], strict=True)
        return self.placements[row[0]] | {axis: held[index] for (axis, held), index in values}

    def row(self, point: Point) -> Row | None:
        """None for a point that lies outside."""
        placement = {axis: point[axis] for axis in PLACEMENT if axis in point}
        try:
            indexes = (held.index(point[axis]) for axis, held in self.axes.items())
            return self.placements.index(placement), *indexes
        except (KeyError, ValueError):
            return None

    def group(self, names: Collection[str]) -> Group:
        placed = [0] * any(axis in names for axis in PLACEMENT)
        return *placed, *(index for index, axis in enumerate(self.axes, 1) if axis in names)

    def ids(self, name: str) -> Iterator[str]:
        """`case_id` of every point, in the order of a `Space`."""
        placements = [case_id(name, placement)[:-1] for placement in self.placements]
        parts = ([f",{axis}={value}" for value in held] for axis, held in self.axes.items())
        return map("".join, product(placements, *parts, "]"))


@dataclass(frozen=True)
class Function:
    suite: SuiteFile
    own_name: str
    name: str  # in case ids
    collector: Collector

    @property
    def declared(self) -> Declared:
        return self.collector.declared[self.suite.path][self.own_name]

    def grid(self, choice: Choice, sizes: Sequence[int]) -> Grid | None:
        """None if the function is not in the profile."""
        profiles = self.declared.profiles
        axes = dict(profiles[choice.profile])
        if not all(axes.values()):
            return None
        for axis, texts in choice.parameters.items():
            if axis in axes and axis not in PLACEMENT:
                declared = [value for grid in profiles.values() for value in grid.get(axis, ())]
                values = typed(axis, texts, declared, self.suite.builtin)
                axes[axis] = list({str(value): value for value in values}.values())
        try:
            placements = placements_of(axes.pop("ranks"), axes.pop("nodes", []), choice, sizes)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        return Grid(placements, axes)

    def space(self, grid: Grid, expression: str | None = None) -> Space:
        """The points that `where` keeps, and that the expression selects."""
        if (size := math.prod(grid.sizes)) > LARGEST_SPACE:
            raise UsageError(
                f"{self.name} has {size:,} points, and at most {LARGEST_SPACE:,} can be sampled. "
                "Split it into two functions, or narrow it with -p."
            )
        allowed = "".join(
            self.collector.allowed(self.suite.path, self.own_name, _only(placement) | grid.axes)
            for placement in grid.placements
        )
        if expression is not None:
            allowed = "".join(
                "1" if digit == "1" and matches(expression, case, self.suite.name) else "0"
                for digit, case in zip(allowed, grid.ids(self.name), strict=True)
            )
        return Space(grid.sizes, allowed)

    def case_at(self, point: Point) -> Case:
        """The point must be one that `where` keeps."""
        (row,) = self.collector.points(self.suite.path, self.own_name, _only(point))
        return self._case(**row)

    def cases(self, choice: Choice, sizes: Sequence[int]) -> list[Case]:
        if (grid := self.grid(choice, sizes)) is None:
            return []
        if self.declared.sample:
            kept = [self.case_at(point) for point in self._sample(grid, choice, sizes)]
            possible = [bool(holding) for holding in self.space(grid).holding[0]]
            return kept + self._selected(self._impossible(grid, possible, choice), choice)
        check_size(math.prod(grid.sizes))
        cases = [
            self._case(**row)
            for placement in grid.placements
            for row in self.collector.points(
                self.suite.path, self.own_name, _only(placement) | grid.axes
            )
        ]
        placed = {(case.ranks, case.nodes) for case in cases}
        possible = [(at["ranks"], at.get("nodes")) in placed for at in grid.placements]
        cases = self._selected(cases + self._impossible(grid, possible, choice), choice)
        if choice.profile == "quick" and self.suite.builtin:
            points = [_placement(case) | case.params for case in cases]
            chosen = set(covering(points, choice.parameters))
            named = (index for index, case in enumerate(cases) if choice.names(case.id))
            return [cases[index] for index in sorted(chosen.union(named))]
        return cases

    def _sample(self, grid: Grid, choice: Choice, sizes: Sequence[int]) -> list[Point]:
        """`full` holds `quick`, and what -k selects holds what it would pick out of the profile."""
        space = self.space(grid, choice.expression)
        if space.points.bit_count() < 2:
            return [grid.point(space.row(space.allowed.index("1")))] if space.points else []
        given: list[Row | None] = []
        together = [grid.group(choice.parameters)]
        if choice.expression is not None:
            given += map(grid.row, self._sample(grid, replace(choice, expression=None), sizes))
            ids = enumerate(grid.ids("") if "[" in choice.expression else ())
            given += (
                space.row(at) for at, case in ids if space.allowed[at] == "1" and choice.names(case)
            )
        if choice.profile == "full":
            together.append(group := grid.group(self.declared.together))
            # Each with the other axes at their first value, so that no other bug can hide its own.
            for mix in space.mixes(group) if group else ():
                values = dict(zip(group, mix, strict=True))
                given.append(tuple(values.get(axis, 0) for axis in range(len(space.sizes))))
            quick = replace(choice, profile="quick")
            if choice.expression is None and (narrower := self.grid(quick, sizes)):
                given += map(grid.row, self._sample(narrower, quick, sizes))
        strength = 3 if choice.profile == "full" else 2
        rows = covering_array(space, strength, together, filter(None, given))
        return [grid.point(row) for row in rows]

    def _impossible(self, grid: Grid, possible: Sequence[bool], choice: Choice) -> list[Case]:
        """Skipped cases for placements without a point: what was typed must not vanish unseen."""
        empty = [at for at, some in zip(grid.placements, possible, strict=True) if not some]
        if "ranks" not in choice.parameters:
            empty = [] if any(possible) else empty[-1:]
        typed_axes = (axis for axis in choice.parameters if axis in grid.axes)
        asked = {axis: ",".join(map(str, grid.axes[axis])) for axis in typed_axes}
        cases = []
        for at in empty:
            if choice.parameters.keys() & {*at, *grid.axes}:
                words = ", ".join(f"{axis}={value}" for axis, value in (at | asked).items())
                cases.append(self._case(at, skip=f"{self.own_name} has no case with {words}"))
        return cases

    def _selected(self, cases: list[Case], choice: Choice) -> list[Case]:
        unique: dict[str, Case] = {}
        for case in cases:
            if choice.expression is None or matches(choice.expression, case.id, case.suite):
                unique.setdefault(case.id, case)
        return list(unique.values())

    def _case(self, point: Point, **settings: Any) -> Case:
        return Case(
            id=case_id(self.name, point),
            suite=self.suite.name,
            file=self.suite.path.name if self.suite.builtin else str(self.suite.path),
            function=self.own_name,
            ranks=point["ranks"],
            nodes=point.get("nodes"),
            params={axis: value for axis, value in point.items() if axis not in PLACEMENT},
            **settings,
        )


def _only(point: Point) -> Axes:
    return {axis: [value] for axis, value in point.items()}


def _placement(case: Case) -> Point:
    return {"ranks": case.ranks} | ({} if case.nodes is None else {"nodes": case.nodes})


def placements_of(
    own_ranks: Sequence[object], own_nodes: Sequence[object], choice: Choice, sizes: Sequence[int]
) -> list[dict[str, int]]:
    """Each `ranks`, with its `nodes` where one was asked for."""
    asked_ranks = choice.parameters.get("ranks")
    ranks = [count("ranks", value) for value in asked_ranks or own_ranks]
    nodes = [int(count("nodes", value)) for value in choice.parameters.get("nodes") or own_nodes]
    largest_first = sorted(sizes, reverse=True) or [1]
    found: list[tuple[int, int | None]] = []
    node_counts: Sequence[int | None] = nodes if nodes else (None,)
    for node_count in node_counts:
        usable = largest_first[:node_count]
        # A node that the cluster lacks counts in full, so that the case is skipped, not shrunk.
        usable += usable[-1:] * ((node_count or 0) - len(usable))
        if per_node := choice.gpus_per_node:
            usable = [per_node for size in usable if size >= per_node or node_count] or [per_node]
        counts = [{"node": usable[0], "all": sum(usable)}.get(str(n)) or int(n) for n in ranks]
        found += _on_nodes(counts, node_count, choice.gpus_per_node, typed=bool(asked_ranks))
    unique = dict.fromkeys(found)
    return [{"ranks": n} if on is None else {"ranks": n, "nodes": on} for n, on in unique]


def _on_nodes(
    counts: Sequence[int], nodes: int | None, per_node: int | None, typed: bool
) -> Iterator[tuple[int, int | None]]:
    if per_node is None:
        # A suite's own counts that are too small for --nodes give way; typed ones are reported.
        kept = [ranks for ranks in counts if typed or ranks >= (nodes or 1)]
        yield from ((ranks, nodes) for ranks in kept or [nodes or 1])
    elif nodes is not None and not typed:
        yield nodes * per_node, nodes
    else:
        for ranks in [ranks for ranks in counts if typed or ranks % per_node == 0] or [per_node]:
            if ranks % per_node or (nodes is not None and ranks != nodes * per_node):
                shape = f"{nodes} nodes x {per_node}" if nodes else f"a multiple of {per_node}"
                raise UsageError(f"--ranks {ranks} is not {shape}, as --gpus-per-node asks.")
            yield ranks, ranks // per_node
