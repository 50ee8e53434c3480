"""A conclusion in one sentence, and as a bug report for a library's issue tracker."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.model.causes import Cause
from harness.model.records import Attempt, StackOnNode
from harness.model.vocabulary import Failure
from harness.report.markdown import _inline, _longest_backticks, _table
from harness.stacks.proof import as_asked
from harness.text import plural, printable
from harness.triage.investigation import Conclusion
from harness.triage.stacks import name_in_matrix
from harness.triage.trials import Trials
from harness.triage.variant import Outcome, Regression, Remedy, Subject, changes_from

_LOG_LINES = 60
_LOG_CHARACTERS = 8000
_MOST_ROWS = 60


@dataclass(frozen=True)
class Script:
    """One that needs no rankcheck."""

    command: str
    shows: bool  # it was launched, and failed in the same way

    def __str__(self) -> str:
        return self.command + ("" if self.shows else "  # not seen to fail in the same way")


@dataclass
class BugReport:
    subject: Subject
    conclusion: Conclusion
    trials: Trials
    command: str
    attempt: Attempt  # a launch that shows the failure
    run: Path  # the directory that holds its evidence
    nodes: list[StackOnNode]
    script: Script | None = None

    def render(self) -> str:
        return "\n\n".join(self._blocks()) + "\n"

    def _blocks(self) -> Iterator[str]:
        attempt, stack = self.attempt, self.subject.original.stack
        regression = self.subject.regression
        how = f"{attempt.failure} in {attempt.phase}"
        how = f"it {regression.complaint}" if regression else how
        yield f"# {_inline(attempt.case)}: {_inline(how)}"
        yield _inline(sentence(self.subject, self.conclusion))
        yield "## To reproduce"
        yield _fenced(self.command, "sh")
        if self.script:
            yield "Or, with no need of rankcheck:"
            yield _fenced(str(self.script), "sh")
        if asked := as_asked(stack):
            yield f"Stack {_inline(stack.name)} is:"
            yield _fenced(json.dumps(asked, indent=2), "json")
        yield "## What happens"
        size = f"{plural(attempt.ranks, 'rank')} on {plural(attempt.nodes, 'node')}"
        yield f"With {size}, on {_inline(attempt.backend)}:"
        yield _fenced(how if regression else "\n".join([attempt.message, *attempt.details]))
        yield from () if regression else self._logs()
        if self.conclusion.findings:
            yield "## It comes back" if regression else "## It passes"
            yield "\n".join(f"- {_inline(finding.text)}" for finding in self.conclusion.findings)
        if self.trials.tried:
            yield "## What was tried"
            yield self._tried()
        if self.conclusion.cut_short:
            yield f"The search was cut short: {_inline(self.conclusion.cut_short)}."
        yield from self._environment()

    def _logs(self) -> Iterator[str]:
        attempt = self.attempt
        ranks = sorted(attempt.rank_results, key=lambda rank: rank.rank not in attempt.culprits)
        texts = [(f"Where rank {rank.rank} was", rank.stack) for rank in ranks[:1]]
        files = [self.run / rank.log for rank in ranks[:1] if rank.log]
        if attempt.evidence and not attempt.culprits:
            folder = self.run / attempt.evidence
            files += [*sorted(folder.glob("launcher-*.log"))[:1], folder / "import.log"]
        for file in filter(Path.is_file, files):
            texts.append((f"The end of {file.name}", file.read_text(errors="replace")))
        for title, text in texts:
            if text.strip():
                yield f"{_inline(title)}:"
                yield _fenced("\n".join(text.rstrip().split("\n")[-_LOG_LINES:])[-_LOG_CHARACTERS:])

    def _tried(self) -> str:
        rows = [
            [_inline(changes_from(self.subject.original, variant))]
            + [str(tally[outcome] or "") for outcome in Outcome]
            for variant, tally in list(self.trials.tried.values())[:_MOST_ROWS]
        ]
        return _table(["change", *map(self.subject.word_for, Outcome)], rows)

    def _environment(self) -> Iterator[str]:
        """The failing stack, beside those on either side of a finding."""
        sides = [self.subject.original]
        for finding in self.conclusion.findings:
            sides += [finding.failing, *finding.passing]
        names = dict.fromkeys(name_in_matrix(self.subject, side.stack) for side in sides)
        columns = {
            name: _facts([node for node in self.nodes if node.stack == name])
            for name in names
            if name
        }
        if facts := dict.fromkeys(fact for column in columns.values() for fact in column):
            rows = [
                [fact, *(column.get(fact, "") for column in columns.values())] for fact in facts
            ]
            yield "## Environment"
            cells = [[_inline(text) for text in row] for row in rows]
            yield _table(["stack", *map(_inline, columns)], cells)


def _facts(nodes: list[StackOnNode]) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for node in nodes:
        gpus = ", ".join(f"{count} x {model}" for model, count in Counter(node.gpus).items())
        hardware = {"GPUs": gpus, "CPU": node.cpu}
        network = {"transports": ", ".join(node.transports), "via": ", ".join(node.interfaces)}
        for name, value in (
            node.versions | hardware | network | node.nccl_config | node.settings
        ).items():
            if value:
                values.setdefault(name, {})[value] = None
    return {name: "; ".join(found) for name, found in values.items()}


def _fenced(text: str, language: str = "text") -> str:
    text = printable(text)
    fence = "`" * max(3, _longest_backticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


_MOST_FINDINGS = 3
_VERBS: dict[Failure | None, str] = {
    Failure.CRASH: "crashes",
    Failure.HANG: "hangs",
    Failure.EXCEPTION: "raises an exception",
    Failure.WRONG_RESULT: "gives a wrong result",
}


def sentence(subject: Subject, conclusion: Conclusion) -> str:
    failure, tally = subject.failure, conclusion.tally
    name = f"{failure.case} on {failure.stack}"
    stopped = f" ({conclusion.cut_short})" if conclusion.cut_short else ""
    if regression := subject.regression:
        return _of_a_regression(name, regression, conclusion, stopped)
    if not conclusion.reproduced:
        seen = ", ".join(f"{outcome.value}: {count}" for outcome, count in tally.items())
        return f"{name} did not fail in the same way again{stopped}; {seen or 'nothing ran'}."
    cause = "" if failure.cause in (None, Cause.UNKNOWN, failure.failure) else f"{failure.cause}, "
    how = f"{_VERBS.get(failure.failure, 'fails')} ({cause}in {failure.phase})"
    often = f"in {tally[Outcome.SAME]} of {tally.total()} launches"
    start = f"{name} is flaky: it {how} {often}" if conclusion.flaky else f"{name} {how} {often}"
    if not conclusion.findings:
        return f"{start}, and nothing that was tried avoids it{stopped}."
    findings = sorted(conclusion.findings, key=_is_unsurprising)[:_MOST_FINDINGS]
    return f"{start}, and passes {', or '.join(finding.text for finding in findings)}."


def _of_a_regression(
    name: str, regression: Regression, conclusion: Conclusion, stopped: str
) -> str:
    if not conclusion.reproduced:
        return f"It could not be shown again that {name} {regression.complaint}{stopped}."
    start = f"{name} {regression.complaint}"
    if not conclusion.findings:
        return f"{start}, and nothing that was tried brings it back{stopped}."
    ways = (f"{found.text}{regression.figure(found.passing[0])}" for found in conclusion.findings)
    return f"{start}, and comes back {', or '.join(ways)}."


def _is_unsurprising(finding: Remedy) -> bool:
    """Most distributed failures go away on one rank, or without NCCL."""
    return finding.kind == "backend" or finding.passing[0].case.ranks == 1
