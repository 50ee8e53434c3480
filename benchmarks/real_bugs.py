"""Scores the built-in suites on bugs that libraries have shipped, as listed in real_bugs.toml.

    python benchmarks/real_bugs.py [--cache DIR] [--set NAME] [--reproducers] [ID ...]

A profile catches a bug if one of its cases fails on the bad stack just as the bug's entry in the
table of known bugs says, and passes on the good stack. It runs only the bug's own suites, and of
those the cases that the entry selects, until one catches it. Other failures are printed, so a bug
that has no entry yet shows what its entry should say.

The stacks lie over this interpreter, which needs CPU torch. Those of torch need micromamba.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tomllib

from harness.cluster.connection import node_sizes
from harness.diagnosis.known_bugs import explanations, known_bugs
from harness.model.orders import Task, Turn
from harness.model.specs import Stack
from harness.model.vocabulary import Status
from harness.plan.planner import needs_of, planning
from harness.plan.request import Request
from harness.selection import matches
from harness.session import Session

REPRODUCERS = Path(__file__).parents[1] / "reproducers"
BUGS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["bug"]
PROFILES = ("quick", "full")


def built(recipe: str, cache: Path) -> Stack:
    """A pip recipe is a folder for PYTHONPATH, and a conda one a whole environment."""
    registry, *packages = recipe.split()
    if registry == "current":
        return Stack()
    name = re.sub("=+", "-", packages[0]).replace("pytorch-cpu", "torch")
    folder = cache / name
    if registry == "conda":
        command = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", folder]
        stack = Stack(name, python=str(folder / "bin/python"))
    else:
        # DeepSpeed imports torch in order to build.
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade"]
        command += ["--no-build-isolation", "--no-compile", "--target", folder]
        stack = Stack(name, env={"PYTHONPATH": str(folder)})
    if not (folder / ".complete").exists():
        variables = os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
        subprocess.run([*command, *packages], env=variables, check=True)
        (folder / ".complete").touch()
    return stack


def confirmed(bug: dict, bad: Stack, good: Stack) -> str | None:
    script = REPRODUCERS / known_bugs()[bug["id"]].reproducer
    commands = (([s.python or sys.executable, script], os.environ | s.env) for s in (bad, good))
    statuses = [subprocess.run(words, env=env).returncode for words, env in commands]
    return script.name if statuses == [1, 0] else None


@functools.cache
def planned(suite: str, profile: str):
    request = Request([suite], profile=profile)
    with planning(request, print) as planner:
        return planner(node_sizes(request.cluster))


def candidates(bug: dict, profile: str) -> list:
    """The profile's cases that could count, the cheapest first."""
    entry = known_bugs().get(bug["id"])
    selections = [sign.cases or "*" for sign in entry.signs] if entry else ["*"]
    cases = [case for suite in bug["suites"] for case in planned(suite, profile).cases]
    kept = [c for c in cases if any(matches(s, c.id, whole=s != "*") for s in selections)]
    return sorted(kept, key=lambda case: case.ranks)


def catcher(session: Session, bug: dict, bad: Stack, good: Stack, profile: str) -> str | None:
    """The first case that catches the bug."""
    request = Request(profile=profile)

    def run(cases: list, stack: Stack) -> list:
        tasks = [
            Task(case, (Turn(stack),), settings=request.settings, reuse=request.reuses(case))
            for case in cases
        ]
        return list(zip(cases, session.run_each(tasks) if tasks else [], strict=True))

    def for_that_reason(attempt) -> bool:
        rows = (row for row in session.directory.stacks.values() if row.stack == attempt.stack)
        versions = {name: version for row in rows for name, version in row.versions.items()}
        return any(b.id == bug["id"] for some in explanations(attempt, versions) for b in some)

    cases, size = candidates(bug, profile), 2
    while batch := cases[:size]:
        cases, size = cases[size:], 2 * size
        failed = {case.id: a for case, a in run(batch, bad) if a.status == Status.FAILED}
        for case, attempt in run([case for case in batch if case.id in failed], good):
            passes = attempt.status == Status.PASSED
            if passes and for_that_reason(failed[case.id]):
                return case.id
            why = "not as the entry says" if passes else f"{attempt.status} on {good.name}"
            print(f"  {case.id} fails, but {why}:", *failed[case.id].symptoms, sep="\n    ")
    return None


def catchers(bugs: list, bad: Stack, good: Stack, out: Path, profiles: list[str]) -> Iterator:
    """Each bug, profile and catcher. Bugs of one pair of stacks share their warm imports."""
    every = [case for bug in bugs for name in profiles for case in candidates(bug, name)]
    plan = planned(bugs[0]["suites"][0], profiles[0])
    plan = replace(plan, cases=[], stacks=[bad, good], needs=needs_of(every), named_suites=[])
    with Session(str(out / f"{bad.name}-{good.name}")) as session:
        session.connect(Request().cluster)
        session.begin(Request(), plan, repeatable=False)
        for bug in bugs:
            found = None
            for profile in profiles:
                if found not in {case.id for case in candidates(bug, profile)}:
                    found = catcher(session, bug, bad, good, profile)
                yield bug, profile, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ids", nargs="*", metavar="ID", help="as in DeepSpeed#7718, or 7718")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/rankcheck/real-bugs")
    parser.add_argument("--set", choices=sorted({bug["set"] for bug in BUGS}))
    parser.add_argument("--profile", choices=PROFILES, help="only this one")
    parser.add_argument("--reproducers", action="store_true", help="check those instead")
    parser.add_argument("--out", type=Path, help="keep the run directories here")
    options = parser.parse_args()
    chosen = [
        bug
        for bug in BUGS
        if options.set in (None, bug["set"])
        and (not options.ids or bug["id"].endswith(tuple(options.ids)))
    ]
    if not chosen:
        parser.error("no bug of real_bugs.toml is chosen")
    profiles = [options.profile] if options.profile else list(PROFILES)
    caught: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for pair in dict.fromkeys((bug["bad"], bug["good"]) for bug in chosen):
            bugs = [bug for bug in chosen if (bug["bad"], bug["good"]) == pair]
            bad, good = (built(recipe, options.cache.absolute()) for recipe in pair)
            if options.reproducers:
                results = ((bug, "reproducer", confirmed(bug, bad, good)) for bug in bugs)
            else:
                results = catchers(bugs, bad, good, options.out or Path(scratch), profiles)
            for bug, name, found in results:
                print(f"{bug['id']}, {name}: {found or 'MISSED'}", flush=True)
                caught[bug["set"], name] += bool(found)
    sizes = Counter(bug["set"] for bug in chosen)
    for (group, name), count in caught.items():
        print(f"{group}, {name}: {count} of {sizes[group]}")


if __name__ == "__main__":
    main()
