"""Reads many runs into series: only like is set beside like."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.comparison.differences import Difference, find_differences
from harness.comparison.history.digest import Digest, digest_of
from harness.comparison.history.segments import Floats
from harness.comparison.measures import SETUP, Measure, is_derived
from harness.comparison.sides import Pair, Side
from harness.errors import UsageError
from harness.model.records import Attempt, StackOnNode
from harness.model.vocabulary import Backend, Status, Word
from harness.results import store
from harness.results.folders import Found, find_runs
from harness.results.tables import Run
from harness.text import plural

# Their launches are experiments, which are expected to fail.
_SEARCHES = ("triage", "doctor")
_READERS = 8


class Company(Word):
    """What a run's timings shared."""

    ALONE = "alone"
    SIDE_BY_SIDE = "side by side"
    REUSED = "in reused ranks"


class Conditions(NamedTuple):
    """Timings from runs that differ in these are never in one series."""

    backend: Backend
    profile: str
    company: Company

    def __str__(self) -> str:
        return f"{self.backend}, {self.profile} profile, {self.company}"


@dataclass(frozen=True)
class Night:
    """A run in a history, at whatever hour."""

    found: Found
    digest: Digest
    stacks: dict[str, str]  # its own name for each, by the name that the history uses
    nodes: list[StackOnNode]

    @property
    def name(self) -> str:
        return self.found.name

    @cached_property
    def conditions(self) -> Conditions:
        company = Company.ALONE if self.digest.alone else Company.SIDE_BY_SIDE
        manifest = self.found.manifest
        company = Company.REUSED if self.digest.reused else company
        return Conditions(manifest.backend, manifest.profile, company)

    @cached_property
    def planned(self) -> dict[str, str]:
        """The suite of each case."""
        return {case["id"]: case["suite"] for case in self.found.manifest.cases}

    @cached_property
    def failures(self) -> dict[tuple[str, str], list[Attempt]]:
        """By its own name for the stack, and case. This reads the whole run."""
        found = defaultdict(list)
        for attempt in store.read_attempts(self.found.path):
            if attempt.status == Status.FAILED:
                found[attempt.stack, attempt.case].append(attempt)
        return found

    def differences_from(self, earlier: Night, stack: str) -> list[Difference]:
        """Those that `compare` gives, then other nodes and other neighbours."""
        found = find_differences(Pair(earlier._side(stack), self._side(stack)))
        before, after = earlier._surroundings, self._surroundings
        return found + [
            Difference(self.name, earlier.name, "run", name, before[name], after[name])
            for name in after
            if before.get(name, after[name]) != after[name]
        ]

    def software(self, stack: str) -> list[object]:
        """Equal for two runs unless something was installed or set between them."""
        node = next((node for node in self.nodes if node.stack == self.stacks[stack]), None)
        return [node.packages or node.versions, node.asked, node.gpus[:1], node.cpu] if node else []

    @property
    def _surroundings(self) -> dict[str, str]:
        manifest = self.found.manifest
        hosts = sorted(str(node.get("host")) for node in manifest.nodes)
        facts = {"nodes": ", ".join(hosts), "rankcheck": manifest.rankcheck}
        if self.conditions.company != Company.ALONE:
            facts["cases that share the nodes"] = str(len(manifest.cases))
        return {name: value for name, value in facts.items() if value}

    def _side(self, stack: str) -> Side:
        run = Run(self.found.path, self.found.manifest, [], self.nodes)
        return Side(self.name, self.stacks[stack], run, {})


@dataclass(frozen=True)
class Timings:
    """Those of one stack under one set of conditions."""

    stack: str
    conditions: Conditions
    runs: list[int]  # for each column, its place in the history
    keys: list[tuple[str, Measure]]  # for each row, the case and the measure
    logs: Floats  # of costs; NaN where a run has none


def read_nights(sources: Iterable[str | os.PathLike[str]]) -> tuple[list[Night], list[str]]:
    """The runs, oldest first, and why others were left out."""
    found, left_out = find_runs(sources)
    runs = [run for run in found if not {*run.manifest.command[1:2]} & {*_SEARCHES}]
    if searches := len(found) - len(runs):
        left_out.append(f"Left out: {plural(searches, 'run')} of triage or doctor.")
    names = [[stack["name"] for stack in run.manifest.stacks] for run in runs]
    # As in `compare`, a run's only stack meets the next run's, unless stacks take turns.
    spells = [own for own, _ in groupby(map(tuple, names))]
    renamed = all(len(own) == 1 for own in spells) and len(set(spells)) == len(spells)

    def read(run: Found, own: list[str]) -> Night | str:
        stacks = {names[-1][0]: own[0]} if renamed else dict(zip(own, own, strict=True))
        try:
            return Night(run, digest_of(run.path), stacks, store.read_stacks(run.path))
        except (UsageError, OSError) as error:
            return f"Left out: {error}"

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _READERS)) as readers:
        results = list(readers.map(read, runs, names))
    left_out += [result for result in results if isinstance(result, str)]
    if not (nights := [result for result in results if isinstance(result, Night)]):
        raise UsageError(f"no run is left to read. {left_out[-1]}")
    return nights, left_out


def timings_of(nights: list[Night]) -> list[Timings]:
    groups: dict[tuple[str, Conditions], list[int]] = defaultdict(list)
    for place, night in enumerate(nights):
        for stack in night.stacks:
            groups[stack, night.conditions].append(place)
    return [_timings(*group, runs, nights) for group, runs in groups.items()]


def _timings(stack: str, conditions: Conditions, runs: list[int], nights: list[Night]) -> Timings:
    cases: dict[str, int] = {}
    measures: dict[Measure, int] = {}
    columns = []
    for night in map(nights.__getitem__, runs):
        digest, own = night.digest, night.stacks[stack]
        case_ids = [
            cases.setdefault(c, len(cases)) if s == own else -1 for s, c, *_ in digest.cases
        ]
        measure_ids = [measures.setdefault(Measure(*m), len(measures)) for m in digest.measures]
        case = np.array(case_ids, int)[digest.case_places]
        codes = case << 32 | np.array(measure_ids, int)[digest.measure_places]
        columns.append((codes[case >= 0], np.array(digest.logs)[case >= 0]))
    codes = np.unique(np.concatenate([own for own, _ in columns]))
    logs = np.full((len(codes), len(runs)), np.nan)
    for column, (own_codes, values) in enumerate(columns):
        logs[np.searchsorted(codes, own_codes), column] = values
    case_names, measure_names = list(cases), list(measures)
    keys = [(case_names[code >> 32], measure_names[code & 0xFFFFFFFF]) for code in codes.tolist()]
    recorded = defaultdict(set)
    for name, measure in keys:
        recorded[name].add(measure)
    # Start-up times are mostly a measure of who else was starting.
    crowded = conditions.company != Company.ALONE
    rows = [
        row
        for row, (name, measure) in enumerate(keys)
        if not is_derived(measure, recorded[name]) and not (crowded and measure.name in SETUP)
    ]
    return Timings(stack, conditions, runs, [keys[row] for row in rows], logs[rows])


def tallies_of(nights: list[Night]) -> dict[tuple[str, Backend, str], NDArray[np.int64]]:
    """By stack, backend and case, three rows: runs that it passed or failed in, and how often."""
    found = defaultdict(list)
    for place, night in enumerate(nights):
        names = {own: name for name, own in night.stacks.items()}
        backend = night.conditions.backend
        for stack, case, failed, passed in night.digest.cases:
            if failed or passed:
                found[names.get(stack, stack), backend, case].append((place, failed, passed))
    return {key: np.array(rows).T for key, rows in found.items()}
