"""The `rankcheck` command. Command files import what is slow inside their functions."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from harness import __version__, signals
from harness.errors import UsageError
from harness.model.vocabulary import ExitStatus
from harness.redact import Redactor

_COMMANDS = "run list exec watch explain compare history triage doctor report submit stacks"
# How Typer reports Ctrl+C.
_INTERRUPTED = 130

app = typer.Typer(
    help="Test multi-GPU training stacks on Ray: does it work, is it right, is it slower?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _version(asked: bool) -> None:
    if asked:
        print(f"rankcheck {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass


for _command in _COMMANDS.split():
    importlib.import_module(f"harness.cli.{_command}").register(app)
# Calling `app` would build this anew each time.
_parser = typer.main.get_command(app)


class _Output(io.FileIO):
    """Output whose reader may leave, as `head` does. That must not change a verdict or a status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return len(data)


def main() -> None:
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            raw = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, None, True))
    # By default the collector walks what Ray and pandas import, again and again, and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with signals.stoppable():
        sys.exit(exit_status(sys.argv[1:]))


def exit_status(arguments: Sequence[str]) -> int:
    try:
        _parser(arguments, prog_name="rankcheck")
    except UsageError as error:
        print(f"rankcheck: {Redactor(commands=[arguments]).text(str(error))}", file=sys.stderr)
        return ExitStatus.MISUSE
    except ModuleNotFoundError as error:
        print(
            f"rankcheck: this command needs {error.name}. In a clone, `pip install .` adds it.",
            file=sys.stderr,
        )
        return ExitStatus.MISUSE
    except Exception:
        # Python's own status, 1, would read as a verdict on the stack under test.
        print(Redactor(commands=[arguments]).text(traceback.format_exc()), end="", file=sys.stderr)
        print("rankcheck: the harness itself failed, so there is no verdict.", file=sys.stderr)
    except SystemExit as ending:
        if ending.code != _INTERRUPTED:
            return int(ending.code or 0)
        print("rankcheck: stopped, so there is no verdict.", file=sys.stderr)
    return ExitStatus.INCOMPLETE
