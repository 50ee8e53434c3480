"""A script that shows a suite's failure under plain torchrun, and the launch that checks it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness.diagnosis.symptoms import kinds_of
from harness.model.launchers import Launcher
from harness.model.records import Attempt
from harness.model.specs import case_id
from harness.paths import builtin_suites
from harness.results.store import RunWriter
from harness.text import printable
from harness.triage.bug_report import Script
from harness.triage.saved import Saved
from harness.triage.standalone import standalone
from harness.triage.variant import Variant, placement

SCRIPT = "reproducer.py"


@dataclass(frozen=True)
class Draft:
    """Files go to the nodes before the search, so this copy takes its parameters as an argument."""

    saved: Saved
    path: Path

    @classmethod
    def of(cls, saved: Saved, folder: Path) -> Draft | None:
        """None for a script, and where the fault is in the way that the ranks are started."""
        if saved.case.function is None or saved.change or saved.case.start.is_program:
            return None
        draft = cls(saved, folder / SCRIPT)
        params = "__import__('json').loads(__import__('sys').argv[1])"
        try:
            draft.path.write_text(draft._source("", params), "utf-8")
        except (KeyError, SyntaxError):  # The function isn't one that its file plainly defines.
            return None
        return draft

    def finish(
        self,
        variant: Variant,
        failure: Attempt,
        directory: RunWriter,
        launch: Callable[[Variant], Attempt],
    ) -> Script:
        case = variant.case
        heading = (
            f"torchrun --nproc-per-node {case.ranks} {SCRIPT}\n\n{printable(failure.message)}\n\n"
            f"Start reading at `{case.function}`, near the end. The rest is what it uses."
        )
        directory.write_text(SCRIPT, self._source(heading, repr(case.params)))
        script = replace(
            case,
            id=case_id(self.path.stem, placement(case.ranks, case.nodes)),
            file=str(self.path),
            function=None,
            params={},
            start=Launcher.TORCHRUN_STATIC,
            arguments=[json.dumps(case.params)],
        )
        attempt = launch(replace(variant, case=script))
        # Hangs and crashes are worded by phase, and a script has other phases.
        alike = (
            kinds_of(attempt) & kinds_of(failure)
            or not failure.error
            or attempt.error == failure.error
        )
        shows = (attempt.failure, attempt.cause) == (failure.failure, failure.cause) and bool(alike)
        words = ["torchrun", "--nproc-per-node", str(case.ranks), str(directory.path / SCRIPT)]
        return Script(shlex.join(words), shows)

    def _source(self, heading: str, params: str) -> str:
        case, request = self.saved.case, self.saved.request
        assert case.function is not None
        backend = str(self.saved.failure.backend)
        call = f"{params}, {backend!r}, profile={request.profile!r}, seed={request.seed}"
        return standalone(builtin_suites() / case.file, case.function, heading, call)
