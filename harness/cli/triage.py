"""`rankcheck triage`"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from harness.cli import options
from harness.cli.options import Out


@options.with_options(cluster=options.cluster_options)
def triage(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory.")],
    case: Annotated[str, Argument(metavar="CASE", help="A case's id, or a -k expression for one.")],
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[-- ARG...]", help="A script's arguments, in place of the saved ones."),
    ] = None,
    stack: Annotated[
        str | None, Option(metavar="NAME", help="The failing stack. Default: the first to fail.")
    ] = None,
    good: Annotated[
        str | None, Option(metavar="NAME", help="A stack that passes. Default: one from the run.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="Follow a regression in this metric. Default: the gravest."),
    ] = None,
    matrix: Annotated[
        str | None, Option(metavar="FILE", help="The stacks to search. Default: the run's file.")
    ] = None,
    budget: Annotated[int, Option(metavar="N", min=1, help="The most launches to make.")] = 150,
    minutes: Annotated[
        float, Option(metavar="M", min=0, help="Start no launch after this long.")
    ] = 30,
    stall: Annotated[
        float | None, Option(metavar="S", min=1, help="As for `run`. Default: the run's own.")
    ] = None,
    out: Out = None,
    *,
    cluster: Any,
) -> None:
    """Find the smallest change that ends a failure, a slowdown or a divergence."""
    from harness.plan.request import Request
    from harness.triage import command

    matrix = matrix and os.path.abspath(os.path.expanduser(matrix))
    request = Request(arguments=arguments or [], matrix=matrix, cluster=cluster)
    request.stall = stall or request.stall
    chosen = command.Options(run, case, stack, good, budget, minutes, out, request, metric)
    raise typer.Exit(command.triage(chosen))


def register(app: typer.Typer) -> None:
    app.command("triage")(triage)
