"""`rankcheck exec`"""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from harness.cli import options
from harness.cli.hooks import hook_options
from harness.cli.options import Out, Resume
from harness.cli.torchrun import torchrun_options, with_torchrun_flags
from harness.errors import UsageError
from harness.model.launchers import FOR_SCRIPTS, Launcher


@options.with_options(
    hooks=hook_options,
    torchrun=torchrun_options,
    placement=options.placement_options,
    patience=options.patience_options,
    cluster=options.cluster_options,
)
def execute_script(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT | -- COMMAND")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...")] = None,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT is a module, as for python -m.")
    ] = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Set a variable on every node, or pass one on."),
    ] = None,
    launcher: Annotated[
        str,
        typer.Option(metavar="NAME", help=f"For a SCRIPT: one of {', '.join(FOR_SCRIPTS)}."),
    ] = "direct",
    out: Out = None,
    resume: Resume = None,
    *,
    hooks: Any,
    torchrun: dict[str, Any],
    placement: dict[str, Any],
    patience: dict[str, Any],
    cluster: Any,
) -> None:
    """Run an unchanged job, and name the rank that breaks it.

    Give a SCRIPT as to torchrun, whose flags are taken too. Or put a whole launch line after --,
    and it runs as typed, once on each node. Options go first; the rest is the job's own.
    """
    from harness.plan.request import Request
    from harness.runner import execute

    if not module and _is_command(script, context.meta["dashes"]):
        if launcher != "direct":
            raise UsageError(f"{script} starts its own ranks, so leave out --launcher.")
        launcher = Launcher.COMMAND
    fields = options.merged(placement, patience)
    request = Request([], script, arguments or [], launcher, cluster=cluster, **fields)
    request = replace(request, hooks=hooks, module=module, env=env or [])
    raise typer.Exit(execute(with_torchrun_flags(request, torchrun), out, resume))


def _is_command(word: str, after_dashes: bool) -> bool:
    if word.endswith((".py", ".pyc")):
        return False
    if os.path.isfile(word):
        return word.endswith(".sh") or (after_dashes and bool(shutil.which(word)))
    return after_dashes or bool(shutil.which(word))


class _NotingDashes(TyperCommand):
    """The parser drops a `--` before the job's words, and we need to know of it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)
        rest = super().parse_args(ctx, args)
        before = typed[: len(typed) - 1 - len(ctx.params.get("arguments") or ())]
        ctx.meta["dashes"] = before[-1:] == ["--"]
        return rest


def register(app: typer.Typer) -> None:
    settings = {"allow_interspersed_args": False}
    app.command("exec", cls=_NotingDashes, context_settings=settings)(execute_script)
