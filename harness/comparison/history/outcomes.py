"""Finds where a case turned failing, flaky or sound."""

from __future__ import annotations

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from harness.comparison.history.segments import best_segments
from harness.model.vocabulary import CaseStatus

# The share of launches that fail: none, all, and four degrees of flakiness.
_SHARES = np.array([0, 1, 0.1, 0.25, 0.5, 0.75]).clip(1e-100, 1 - 1e-15)
# In log-likelihood. Two failures within about 12 runs are then flakiness, not two breakages.
_TURN = 3.0


def turns_of(failed: NDArray[np.int64], passed: NDArray[np.int64]) -> list[tuple[int, CaseStatus]]:
    """Each run from which a new status holds, the first run included. Every run has a launch."""
    costs = -(failed[:, None] * np.log(_SHARES) + passed[:, None] * np.log1p(-_SHARES))
    segments = best_segments(costs, np.full((1, 1), _TURN))
    statuses = np.where(failed == 0, 0, np.where(passed == 0, 1, 2))
    ends = [start for start, _ in segments[1:]] + [len(failed)]
    for (start, _), end in zip(segments, ends, strict=True):
        bad = start + np.flatnonzero(failed[start:end])
        # One unbroken spell of failures is a breakage and its fix, however short.
        if len(bad) and (bad[-1] - bad[0] >= len(bad) or passed[bad].any()):
            statuses[bad[0] : end] = 2
    words = CaseStatus.PASSED, CaseStatus.FAILED, CaseStatus.FLAKY
    spells = groupby(range(len(failed)), statuses.__getitem__)
    return [(next(runs), words[status]) for status, runs in spells]
