"""Decides, from the ranks' pulses, when a case is over."""

from __future__ import annotations

from collections.abc import Sequence

from harness.diagnosis.signatures import find_cause
from harness.model.evidence import CaseEvidence, NodePulse, NodeReport, Pulse
from harness.model.vocabulary import Backend, Ending, Phase

_STARTING_PHASES = (Phase.LAUNCH, Phase.IMPORT, Phase.INIT)
# After a failure, the others get a moment to fail in their own way.
_GRACE_SECONDS = 1.2
# They get longer while the cause is not yet in sight.
_LONG_GRACE_SECONDS = 8.0


def starting_allowance(stall: float) -> float:
    """Imports and rendezvous can be quiet for longer, on a slow file system or resolver."""
    return max(3 * stall, 15)


class Watch:
    def __init__(self, stall: float, timeout: float, now: float) -> None:
        self.limit = 0.0  # the seconds that ran out
        self.advancing = False
        self._stall = stall
        self._timeout = timeout
        self._started = self._active = now
        self._failed: float | None = None
        self._progress: list[float] = []
        self._advanced: list[float] = []

    def update(self, nodes: Sequence[NodePulse], now: float) -> Ending | None:
        """None while the case goes on."""
        pulses = [pulse for node in nodes for pulse in node.ranks]
        if all(node.over for node in nodes):
            return Ending.EXIT
        failed = [p for node in nodes if not node.may_recover for p in node.ranks if p.failed]
        if any(pulse.skipped for pulse in pulses):
            # Those that a skip strands are no reason to stop watching the rest.
            failed = [pulse for pulse in failed if not _is_victim(pulse)]
        if failed or any(node.launcher_failed for node in nodes):
            self._failed = now if self._failed is None else self._failed
            return Ending.EXIT if now - self._failed >= _grace(pulses) else None
        return self.stalled(nodes, now)

    def stalled(self, nodes: Sequence[NodePulse], now: float) -> Ending | None:
        """Whether the time has run out, whatever has failed."""
        pulses = [pulse for node in nodes for pulse in node.ranks]
        self._note_progress(pulses, now)
        if any(pulse.working for pulse in pulses) or any(node.launcher_busy for node in nodes):
            self._active = now
        phases = [pulse.phase for pulse in pulses if not pulse.exited]
        # A command may have no rank running yet, or none for a while.
        between = not phases and any(node.may_recover for node in nodes)
        starting = between or any(phase in _STARTING_PHASES for phase in phases)
        allowance = starting_allowance(self._stall) if starting else self._stall
        if now - self._active > allowance:
            self.limit = allowance
            return Ending.STALL
        if now - self._started > self._timeout:
            self.limit = self._timeout
            recent = now - min(self._stall, self._timeout / 2)
            moved = [advanced > recent for advanced in self._advanced]
            held = any(p.waiting and not lately for p, lately in zip(pulses, moved, strict=True))
            self.advancing = any(moved) and not held
            return Ending.TIMEOUT
        return None

    def _note_progress(self, pulses: Sequence[Pulse], now: float) -> None:
        if len(self._progress) != len(pulses):
            self._progress, self._advanced = [-1.0] * len(pulses), [now] * len(pulses)
        for index, pulse in enumerate(pulses):
            if pulse.progress != self._progress[index]:
                self._progress[index] = pulse.progress
                self._active = self._advanced[index] = now


def combined(
    nodes: Sequence[NodeReport], ending: Ending, watch: Watch, backend: Backend
) -> CaseEvidence:
    """`backend` stands unless the ranks chose another."""
    ranks = sorted((r for node in nodes for r in node.ranks), key=lambda r: r.evidence.rank)
    chosen = {rank.backend for rank in ranks if rank.backend}
    return CaseEvidence(
        ranks=[rank.evidence for rank in ranks],
        ending=ending,
        limit=watch.limit,
        advancing=watch.advancing,
        backend=next((known for known in Backend if chosen == {known}), backend),
        transports=sorted({transport for rank in ranks for transport in rank.transports}),
        launchers=[node.launcher for node in nodes if node.launcher],
        versions=next((rank.loaded["versions"] for rank in ranks if rank.loaded), {}),
        full_directories={node.host: node.full_directory for node in nodes if node.full_directory},
    )


def _grace(pulses: Sequence[Pulse]) -> float:
    failed = [pulse for pulse in pulses if pulse.failed]
    # A slower rank may be about to fail the same check, and then none is to blame.
    undecided = failed and all(pulse.check or _is_victim(pulse) for pulse in failed)
    if undecided and any(pulse.working for pulse in pulses):
        return _LONG_GRACE_SECONDS
    return _GRACE_SECONDS


def _is_victim(pulse: Pulse) -> bool:
    finding = find_cause(pulse.error) if pulse.error else None
    return finding is not None and finding.secondary
