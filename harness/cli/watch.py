"""`rankcheck watch`"""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer import Option

from harness.cli import options
from harness.cli.hooks import hook_options
from harness.model.launchers import Launcher


@options.with_options(hooks=hook_options)
def watch_command(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND ...")],
    out: Annotated[str, Option(metavar="DIR", help="The run directory, shared by every node.")],
    kill: Annotated[bool, Option("--kill", help="End the job once it has stalled.")] = False,
    stall: options.Stall = 30,
    tag: options.Tags = None,
    *,
    hooks: Any,
) -> None:
    """Follow a job that Slurm or Kubernetes starts: one watch on each node, and no Ray.

    On a stall it writes the diagnosis and the stacks to DIR. It exits with the job's status.
    """
    from harness.plan.request import Request
    from harness.watching.command import watch

    program, *arguments = command
    request = Request(
        [], program, arguments, Launcher.COMMAND, stall=stall, tags=tag or [], hooks=hooks
    )
    raise typer.Exit(watch(request, out, kill))


def register(app: typer.Typer) -> None:
    app.command("watch", context_settings={"allow_interspersed_args": False})(watch_command)
