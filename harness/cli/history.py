"""`rankcheck history`: where, over many runs, each case changed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.compare import Threshold, parse_threshold
from harness.errors import UsageError

PAGE = "history.html"


def history(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_OR_FOLDER...", help="Run directories, or folders of them."),
    ],
    accept: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUN[:EXPR]",
            help="Accept the regressions that this run had, or those of cases that match, as -k.",
        ),
    ] = None,
    threshold: Threshold = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE|DIR",
            help=f"The page of trends. [default: {PAGE}, in the folder if one is given, else here]",
        ),
    ] = None,
    junit: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write JUnit XML, a test for each case."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every change.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Find the run at which each case turned slower, faster, failing or flaky, and slow creep."""
    from harness.comparison.history.history import History
    from harness.report.files import write_whole
    from harness.report.history import print_history, render_history_junit
    from harness.report.trends import render_trends
    from harness.results.folders import holds_runs

    result = History(runs, threshold=parse_threshold(threshold), accept=accept or ())
    page = out or (runs[0] if len(runs) == 1 and holds_runs(runs[0]) else Path())
    page = page / PAGE if page.is_dir() or page.suffix.lower() not in (".html", ".htm") else page
    written = None
    try:
        if junit:
            write_whole(junit, render_history_junit(result))
    except OSError as error:
        raise UsageError(f"can't write {junit}: {error.strerror}.") from error
    try:
        written = write_whole(page, render_trends(result))
    except OSError as error:
        # The folder may be someone else's, and the verdict is still wanted.
        result.warnings.append(f"Can't write {page}: {error.strerror}. Choose another --out.")
    if as_json:
        print(json.dumps(result.to_json() | {"page": written and str(written)}, indent=1))
    else:
        print_history(result, written, everything=everything)
    raise typer.Exit(result.exit_status)


def register(app: typer.Typer) -> None:
    app.command("history")(history)
