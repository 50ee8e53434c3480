"""`rankcheck run`"""

from __future__ import annotations

from typing import Annotated, Any

import typer

from harness.cli import options
from harness.cli.options import Out, Resume, Targets


@options.with_options(
    suites=options.suite_options,
    placement=options.placement_options,
    patience=options.patience_options,
    cluster=options.cluster_options,
)
def run(
    targets: Targets = None,
    out: Out = None,
    resume: Resume = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the suites' weights and data.")] = 0,
    trace: Annotated[bool, typer.Option("--trace", help="Save a profiler trace per rank.")] = False,
    reuse: Annotated[
        bool | None,
        typer.Option(
            "--reuse/--isolate",
            help="Run cases one after another in the same ranks, or each in new ones. "
            "Default: reuse for built-in suites.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail even on library bugs that no release fixes.")
    ] = False,
    explore: Annotated[
        float | None,
        typer.Option(
            metavar="MINUTES",
            min=0,
            help="Run random points of the whole grids, drawn by --seed, and shrink what fails.",
        ),
    ] = None,
    *,
    suites: dict[str, Any],
    placement: dict[str, Any],
    patience: dict[str, Any],
    cluster: Any,
) -> None:
    """Run suites, and say whether they work, are right, and are slower."""
    from harness.plan.request import Request
    from harness.runner import execute

    fields = options.merged(suites, placement, patience)
    fields |= {"seed": seed, "trace": trace, "reuse": reuse, "strict": strict}
    request = Request(targets or [], cluster=cluster, **fields)
    if explore is not None:
        from harness import exploring

        raise typer.Exit(exploring.explore(request, explore, out, resume))
    raise typer.Exit(execute(request, out, resume))


def register(app: typer.Typer) -> None:
    app.command("run")(run)
