"""Compares every rank's tensors with expected values and with each other."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness.rank.context import Rank
from harness.rank.outcome import UNSETTLED, WrongResult

# Stand-ins for an error, so that one table of numbers tells every rank what the others found.
_MISSING, _MISSHAPEN = -1.0, -2.0
# In wider words, two flipped signs would cancel in the checksum.
_WORDS = {1: torch.int8, 2: torch.int16}
# The bits of a 64-bit integer that a float64 may have no room for.
_LOW_BITS = 2**11 - 1


class TensorError(NamedTuple):
    """How far one rank's copy of one tensor is from what was expected."""

    error: float
    tolerance: float
    checksum: float
    #: Ranks with the same number must hold the same bits. Negative where none need.
    replica_set: float

    @property
    def is_close(self) -> bool:
        return 0 <= self.error <= self.tolerance  # False for NaN.


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """max|actual - expected| / max|expected|; NaN if either holds a NaN or an infinity."""
    if actual.shape != expected.shape:
        raise ValueError(f"shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
    if expected.numel() == 0:
        return 0.0
    high, low = _exact(actual.to(expected.device))
    expected_high, expected_low = _exact(expected)
    difference = ((high - expected_high) + (low - expected_low)).abs().max().item()
    scale = (expected_high + expected_low).abs().max().item()
    if not (math.isfinite(difference) and math.isfinite(scale)):
        return math.nan
    # However small, a difference must not round to none.
    return max(difference / scale, math.ulp(0.0)) if scale and difference else difference


def _exact(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
    """Two parts in double precision whose sum is the tensor, with nothing rounded away."""
    tensor = _dense(tensor)
    if tensor.is_complex():
        return tensor.to(torch.complex128), 0.0
    if tensor.is_floating_point() or tensor.element_size() < 8:
        return tensor.double(), 0.0
    # uint64 has no arithmetic of its own, and a DTensor may have no views of another type.
    signed = tensor if tensor.dtype == torch.int64 else tensor.view(torch.int64)
    low = signed & _LOW_BITS
    high = signed - low
    return (high if signed is tensor else high.view(tensor.dtype)).double(), low.double()


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def checksum(tensor: torch.Tensor) -> float:
    """Changes with any one bit, and with the order of the elements."""
    flat = _dense(tensor).resolve_conj().resolve_neg().reshape(-1).contiguous()
    words = flat.view(_WORDS.get(tensor.element_size(), torch.int32))
    weights = torch.arange(1, 2 * words.numel() + 1, 2, device=words.device)
    # The sum wraps at 64 bits; a prime below 2**53 then makes it exact as a float.
    return float(int((words * weights).sum()) % (2**53 - 111))


class Comparison:
    """Collects tensors on every rank, then gives all ranks the same verdict.

    All ranks add the same names in the same order. `when` starts the message, as in "step 2".
    `replicas` is this rank's group of ranks that must hold the very same bits. A rank whose body
    ends with tensors added and not settled fails.
    """

    def __init__(self, rank: Rank, when: str, replicas: Sequence[int] = ()) -> None:
        self._rank, self._when = rank, when
        self._replica_set = min(replicas, default=-1)
        self._findings: dict[str, TensorError] = {}
        self._unsettled: str | None = None  # its entry in UNSETTLED

    def add(
        self,
        name: str,
        actual: torch.Tensor | None,
        expected: torch.Tensor | None = None,
        tolerance: float = 0.0,
        *,
        replicated: bool = True,
    ) -> float:
        """Return this rank's error. With nothing `expected`, `actual` need only be finite."""
        if name in self._findings:
            raise ValueError(f"{name} was already added to this comparison")
        if actual is None:
            error = _MISSING
        elif expected is None:
            error = 0.0 if actual.isfinite().all() else math.nan
        elif actual.shape != expected.shape:
            error = _MISSHAPEN
        else:
            error = relative_error(actual, expected)
        replica_set = self._replica_set if replicated else -1
        bits = checksum(actual) if actual is not None and replica_set >= 0 else 0.0
        self._findings[name] = TensorError(error, tolerance, bits, replica_set)
        if self._unsettled is None:
            self._unsettled = (
                f"{self._when}: {name} was added to a Comparison that was never settled"
            )
            UNSETTLED.append(self._unsettled)
        return error

    def settle(self) -> None:
        """Raise WrongResult on every rank, for the first tensor that is wrong on any."""
        if not self._findings:
            raise ValueError(f"{self._when}: there is nothing to compare")
        if self._unsettled is not None:
            UNSETTLED.remove(self._unsettled)
            self._unsettled = None
        mine = list(self._findings.values())
        sent = torch.tensor(mine, dtype=torch.float64, device=self._rank.device)
        received = [torch.empty_like(sent) for _ in range(self._rank.world_size)]
        dist.all_gather(received, sent)
        table = [[TensorError(*row) for row in part.tolist()] for part in received]
        # The collective is under test too: it must not be able to hide this rank's own finding.
        table[self._rank.index] = mine
        for name, findings in zip(self._findings, zip(*table, strict=True), strict=True):
            judge(f"{self._when}: {name}", findings)


def check_close(
    rank: Rank,
    actual: Mapping[str, torch.Tensor | None],
    expected: Mapping[str, torch.Tensor],
    tolerance: float,
    when: str = "check",
) -> float:
    """Check each expected tensor on every rank, and return this rank's worst error."""
    for name, tensor in expected.items():
        # To `Comparison.add`, None means that any finite value will do.
        if tensor is None:
            raise ValueError(f"{when}: the expected {name} is None, so there is nothing to compare")
    comparison = Comparison(rank, when)
    errors = [
        comparison.add(name, actual.get(name), expected[name], tolerance) for name in expected
    ]
    comparison.settle()
    return max(errors)


def check_equal(when: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """For a library's own books, such as its count of steps, which every rank keeps alike."""
    for name, value in expected.items():
        if actual[name] != value:
            raise WrongResult(f"{when}: {name} is {actual[name]}, not {value}")


def judge(subject: str, findings: Sequence[TensorError]) -> None:
    """Raise WrongResult unless every rank's finding is close and replicas agree."""
    wrong = [index for index, finding in enumerate(findings) if not finding.is_close]
    if wrong:
        others = f" ({len(wrong)} of {len(findings)} ranks are wrong)"
        message = f"{subject} on rank {wrong[0]} {_describe(findings[wrong[0]])}{others}"
        raise WrongResult(message, culprits=wrong if _alone_at_fault(wrong, findings) else [])
    for replica_set in sorted({finding.replica_set for finding in findings} - {-1}):
        sums = {i: f.checksum for i, f in enumerate(findings) if f.replica_set == replica_set}
        usual, count = Counter(sums.values()).most_common(1)[0]
        odd = [index for index, value in sums.items() if value != usual]
        if odd:
            peer = next(index for index, value in sums.items() if value == usual)
            raise WrongResult(
                f"{subject} on rank {odd[0]} differs from rank {peer}'s copy; "
                "replicas must hold the same bits",
                culprits=odd if len(odd) == 1 and count > 1 else [],
            )


def _describe(finding: TensorError) -> str:
    if finding.error == _MISSING:
        return "is missing"
    if finding.error == _MISSHAPEN:
        return "has the wrong shape"
    if math.isnan(finding.error):
        return "is not finite"
    return f"has error {finding.error:.3g}, over the tolerance of {finding.tolerance:.3g}"


def _alone_at_fault(wrong: list[int], findings: Sequence[TensorError]) -> bool:
    """Collectives spread a fault, so blame a rank only where its replicas are clearly right."""
    suspect = findings[wrong[0]]
    if len(wrong) > 1 or suspect.replica_set < 0:
        return False
    peers = [f for f in findings if f.replica_set == suspect.replica_set and f is not suspect]
    error = suspect.error if suspect.error > 0 else math.inf
    return bool(peers) and all(peer.error < error / 10 for peer in peers)
