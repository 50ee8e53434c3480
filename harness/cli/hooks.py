"""The options for the hooks in a user's job, which `exec` and `watch` share."""

from __future__ import annotations

import re
from typing import Annotated

from typer import Option

from harness.errors import UsageError
from harness.model.learning import Hooks

_EXAMPLE = r"--metric 'accuracy=acc: (\S+)'"


def hook_options(
    steps: Annotated[
        int | None, Option(metavar="N", min=1, help="End the job after N optimizer steps.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME=REGEX", help="Record a number that the job prints."),
    ] = None,
    diverge: Annotated[
        bool, Option("--diverge", help="Find the first tensor that differs between stacks.")
    ] = False,
) -> Hooks:
    patterns: dict[str, str] = {}
    for text in metric or ():
        name, _, pattern = text.partition("=")
        if not (re.fullmatch(r"[\w./@-]+", name) and pattern):
            raise UsageError(f"can't read --metric {text!r}. Write it as in {_EXAMPLE}.")
        if name in patterns:
            raise UsageError(f"--metric names {name} twice. Give one of them another name.")
        try:
            re.compile(pattern)
        except re.error as error:
            raise UsageError(
                f"--metric {name}: {pattern!r} is not a regular expression: {error}."
            ) from None
        patterns[name] = pattern
    return Hooks(steps, patterns, diverge)
