"""What every format of a report says: the verdict, the setting, and the failures."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from harness.comparison.compare import Comparison
from harness.comparison.differences import describe
from harness.comparison.insights import Insights, find_insights
from harness.comparison.sides import Outcome, Side
from harness.model.vocabulary import CaseStatus, Word
from harness.report.grid import Row, case_rows
from harness.report.text import quantity, short_commit
from harness.results.tables import Run
from harness.text import one_line, plural

_KNOWN = "known failure"
_LIBRARIES = {
    "python": "Python", "torch": "torch", "cuda": "CUDA", "nccl": "NCCL", "cudnn": "cuDNN",
    "driver": "driver", "deepspeed": "DeepSpeed", "transformer_engine": "Transformer Engine",
}  # fmt: skip


class Headline(Word):
    """The gravest first."""

    FAILED = "failed"
    UNFINISHED = "unfinished"  # the run has no verdict
    INCOMPLETE = "incomplete"
    PASSED = "passed"


@dataclass(frozen=True)
class Table:
    title: str
    head: list[str]
    rows: list[list[str]]
    caption: str = ""

    @classmethod
    def of(cls, title: str, rows: list[dict[str, str]], caption: str = "") -> Table:
        """From rows that name their own columns."""
        return cls(title, list(rows[0]) if rows else [], [[*r.values()] for r in rows], caption)


@dataclass(frozen=True)
class Failure:
    side: Side
    outcome: Outcome

    @property
    def title(self) -> str:
        attempt = self.outcome.telling
        where = f", in {attempt.phase}" if attempt.phase else ""
        return one_line(f"{attempt.case} on {self.side.label}{where}", 400)


@dataclass
class Content:
    run: Run
    comparison: Comparison
    against_baseline: bool = False  # the comparison is with another run, not within this one

    @cached_property
    def own_status(self) -> Headline:
        if self.run.verdict is None:
            return Headline.UNFINISHED
        stated = self.run.verdict.get("status")
        return Headline(stated) if stated in list(Headline) else Headline.INCOMPLETE

    @property
    def status(self) -> Headline:
        """The run's verdict. Only a comparison that the verdict didn't weigh can make it worse."""
        compared = Headline[self.comparison.exit_status.name]
        if self.against_baseline:
            return min(self.own_status, compared, key=list(Headline).index)
        # As with a lower --threshold, or the stacks and nodes in nccl-tests output.
        overturned = self.own_status == Headline.PASSED and compared == Headline.FAILED
        return compared if overturned else self.own_status

    @property
    def summary(self) -> str:
        if self.run.verdict is None:
            own = "This run has no verdict: it is still going, or its driver was killed."
        else:
            own = str(self.run.verdict.get("summary", ""))
        if self.comparison.surveyed:
            return one_line(self.comparison.summary, 1000)
        if self.against_baseline or self.status != self.own_status:
            return one_line(f"{self.comparison.summary}. This run alone: {own}", 1000)
        return one_line(own, 1000)

    @property
    def reasons(self) -> list[str]:
        """Those that the summary doesn't already give."""
        found = [f"{fault.case}: {fault.message}" for fault in self.comparison.slow_nodes]
        found += (self.run.verdict or {}).get("reasons", [])
        summary = self.summary
        return [reason for item in found if (reason := one_line(str(item), 600)) not in summary]

    @cached_property
    def notes(self) -> list[str]:
        """What the verdict adds, such as a node that was lost under a case that then passed."""
        return [one_line(str(note), 600) for note in (self.run.verdict or {}).get("notes", [])]

    @property
    def own_sides(self) -> list[Side]:
        return [side for side in self.comparison.sides if side.run is self.run]

    @cached_property
    def counts(self) -> list[str]:
        """Of cases on stacks, as in "3 known failures"."""
        counts = Counter(
            _KNOWN if outcome.failing and outcome.known is not None else outcome.status
            for side in self.own_sides
            for outcome in side.outcomes.values()
        )
        s = CaseStatus
        order = [s.FAILED, s.FLAKY, s.INCOMPLETE, _KNOWN, s.SKIPPED, s.PASSED]
        return [
            plural(count, status) if status == _KNOWN else f"{count:,} {status}"
            for status in order
            if (count := counts[status])
        ]

    @property
    def setting(self) -> str:
        """As in "2 nodes, 16 x H100, nccl backend, bench profile"."""
        manifest, side = self.run.manifest, self.own_sides[0]
        nodes = len(manifest.nodes) or len(side.nodes)
        gpus = Counter(gpu for node in side.nodes for gpu in node.gpus)
        parts = [plural(nodes, "node")] if nodes else []
        parts += [f"{count} x {model}" for model, count in gpus.items()]
        parts.append(f"{manifest.backend} backend")
        parts.append("from nccl-tests" if side.imported else f"{manifest.profile} profile")
        if manifest.repeat > 1:
            parts.append(f"{manifest.repeat}{' or more' * manifest.auto_repeat} launches each")
        if manifest.commit:
            parts.append(f"commit {short_commit(manifest.commit)}")
        parts += manifest.tags
        return one_line(", ".join(parts))

    @cached_property
    def rows(self) -> list[Row]:
        return case_rows(self.comparison)

    @cached_property
    def failures(self) -> list[Failure]:
        """Known bugs after the rest, and known failures last."""
        found = [
            Failure(side, outcome)
            for side in self.comparison.sides
            for outcome in side.outcomes.values()
            if outcome.failing
        ]
        return sorted(
            found, key=lambda f: (f.outcome.known is not None, bool(f.outcome.telling.bugs))
        )

    @cached_property
    def insights(self) -> Insights:
        return find_insights(self.comparison.sides)

    @cached_property
    def warnings(self) -> list[str]:
        found = [*self.comparison.warnings, *(slow.sentence for slow in self.insights.slow_ranks)]
        for side in self.comparison.sides:
            errors = {node.error: node.host for node in reversed(side.nodes) if node.error}
            found += [f"Stack {side.label} is unusable on {h}: {e}" for e, h in errors.items()]
            found += [
                f"{case} now passes on {side.label}, but is listed as a known failure "
                f"({outcome.known}). Remove it from the matrix file."
                for case, outcome in side.outcomes.items()
                if outcome.known is not None and outcome.passed
            ]
        return [line for text in found if (line := one_line(text, 600)) not in self.notes]

    @property
    def stack_tables(self) -> list[Table]:
        sides = self.comparison.sides
        facts = [describe(side) for side in sides]
        names = [name for name in _LIBRARIES if any(("version", name) in item for item in facts)]
        loaded = [
            [side.label, *(item.get(("version", name), "-") for name in names)]
            for side, item in zip(sides, facts, strict=True)
        ]
        head = ["stack", *(_LIBRARIES[name] for name in names)]
        tables = [Table("What was loaded", head, loaded if names else [])]
        for pair in self.comparison.pairs:
            labels = [pair.baseline.label, pair.candidate.label]
            rows = [
                [item.title, *("-" if x is None else x for x in (item.before, item.after))]
                for item in self.comparison.differences
                if [item.baseline, item.stack] == labels
            ]
            title = f"What differs between {' and '.join(labels)}"
            tables.append(
                Table(title, ["", *labels], rows or [["nothing that was recorded", "", ""]])
            )
        return [table for table in tables if table.rows]

    @property
    def benchmark_tables(self) -> list[Table]:
        scaling = [
            {
                "case": item.case,
                "stack": item.stack,
                "per rank": quantity(item.tokens_per_rank, "tokens/s"),
                "efficiency": f"{item.efficiency:.0%}",
                "against": plural(item.base_ranks, "rank"),
            }
            for item in self.insights.scaling
        ]
        fp8 = [
            {
                "case": item.case,
                "stack": item.stack,
                "bf16 step": quantity(item.bf16_step, "s"),
                "FP8 step": quantity(item.fp8_step, "s"),
                "speed-up": f"{item.speedup:.2f}x" + "".join(f" ({x})" for x in item.labels),
            }
            for item in self.insights.fp8
        ]
        caption = "Throughput per rank, against the same case on the fewest ranks measured."
        tables = [
            Table.of("Scaling over ranks", scaling, caption),
            Table.of("FP8 against bf16", fp8),
        ]
        return [table for table in tables if table.rows]

    @property
    def skip_tables(self) -> list[Table]:
        reasons = Counter(
            (side.label, outcome.status, one_line(outcome.telling.message))
            for side in self.own_sides
            for outcome in side.outcomes.values()
            if outcome.status in (CaseStatus.SKIPPED, CaseStatus.INCOMPLETE)
        )
        rows = [
            {"stack": stack, "status": status, "why": why, "cases": f"{count:,}"}
            for (stack, status, why), count in reasons.most_common()
        ]
        return [Table.of("Not tested", rows)] if rows else []
