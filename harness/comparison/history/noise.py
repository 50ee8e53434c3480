"""What a history's own scatter says about its noise: how wide, how wild, and how lasting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.comparison.history.segments import Floats

#: Deviations are counted in whole cells, so that their costs can be looked up.
CELLS_PER_SIGMA = 8
# Rounded or deterministic values can agree exactly, which is not infinite precision.
LEAST_SIGMA = 0.001
_REACH = 512
_SPACING = 0.07
_HALF = round(np.arcsinh(_REACH) / _SPACING)
# Deviations in sigmas, dense near 0.
_NODES = np.sinh(_SPACING * np.arange(-_HALF, _HALF + 1))
_CELLS = np.arange(-_REACH * CELLS_PER_SIGMA, _REACH * CELLS_PER_SIGMA + 1) / CELLS_PER_SIGMA

# A shape is a mixture of normals: some about 0, and outliers at any distance on either side.
_CORE = {0.35: 0.005, 0.5: 0.02, 0.7: 0.1, 1: 0.7, 1.4: 0.1, 2: 0.04, 3: 0.01}
_FAR = 4 * 1.6 ** np.arange(11)
_MEANS = np.concatenate([np.zeros(len(_CORE)), _FAR, -_FAR])
_WIDTHS = np.concatenate([list(_CORE), 0.3 * _FAR, 0.3 * _FAR])
_DENSITIES = np.exp(-0.5 * ((_NODES[:, None] - _MEANS) / _WIDTHS) ** 2) / _WIDTHS
# Before any evidence, about one run in 30 is far too slow, and fewer are far too fast.
_USUAL = np.concatenate([list(_CORE.values()), 0.016 / np.sqrt(_FAR), 0.003 / np.sqrt(_FAR)])
# A shape counts for this many deviations when it meets new ones.
_INERTIA = 50


@dataclass(frozen=True)
class Shape:
    """How likely a deviation of so many sigmas is."""

    weights: Floats

    def learnt(self, deviations: Floats) -> Shape:
        """After these deviations, in sigmas, by expectation-maximisation."""
        nodes = np.rint(np.arcsinh(deviations) / _SPACING).astype(int).clip(-_HALF, _HALF)
        counts = np.bincount(nodes + _HALF, minlength=len(_NODES))
        densities, counts = _DENSITIES[counts > 0], counts[counts > 0]
        weights = self.weights
        for _ in range(5 if len(deviations) < 500 else 100):
            shares = weights * (counts / (densities @ weights) @ densities)
            weights = (shares + _INERTIA * self.weights) / (len(deviations) + _INERTIA)
        return Shape(weights)

    def cost(self, cells: NDArray[np.int64]) -> Floats:
        """Minus the log-likelihood of each deviation."""
        return self._costs.take(cells + len(_CELLS) // 2, mode="clip")

    @cached_property
    def _costs(self) -> Floats:
        costs = -np.log(_DENSITIES @ self.weights)
        # Further out is never likelier, or a level could sit where its outliers fit best.
        costs[_HALF:] = np.minimum.accumulate(costs[: _HALF - 1 : -1])[::-1]
        costs[: _HALF + 1] = np.minimum.accumulate(costs[: _HALF + 1])
        return np.interp(_CELLS, _NODES, costs)


USUAL_SHAPE = Shape(_USUAL / _USUAL.sum())


def sigmas_of(residuals: Sequence[Floats], freedoms: Floats) -> tuple[Floats, Floats]:
    """Each series' sigma without its outliers, and the degrees of freedom that it is known to."""
    own = np.log(
        [_sigma(r) * np.sqrt(len(r) / f) for r, f in zip(residuals, freedoms, strict=True)]
    )
    # Leaving out outliers costs about a fifth of the precision.
    logs, variances = _pooled(own, 1 / (1.6 * freedoms))
    return np.exp(logs).clip(LEAST_SIGMA), 1 / (2 * variances)


def persistence_of(deviations: Sequence[Floats]) -> Floats:
    """By how much each series' means vary more than those of independent runs would, in sigmas."""
    clipped = [item.clip(-2.5, 2.5) for item in deviations]
    counts = np.array([len(item) for item in clipped])
    # About its own mean, a series seems to alternate a little.
    own = [item[1:] @ item[:-1] / max(item @ item, 1) + 1 / len(item) for item in clipped]
    correlations, variances = _pooled(np.array(own), 1 / counts)
    sure = (correlations - np.sqrt(variances)).clip(0, 0.7)
    return np.sqrt((1 + sure) / (1 - sure))


def _sigma(residuals: Floats) -> float:
    sizes = np.sort(np.abs(residuals))
    # The upper quartile, since the median is 0 for a coarse timer.
    rough = sizes[len(sizes) * 3 // 4] / 1.15
    kept = sizes[: np.searchsorted(sizes, 3.2 * rough, "right")]
    return max(np.sqrt(kept @ kept / len(kept)), LEAST_SIGMA)


def _pooled(own: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Estimates drawn towards each other as far as they agree (empirical Bayes), and variances."""
    if len(own) < 5:
        return own, variances
    centre = np.average(own, weights=1 / variances)
    # The spread is itself uncertain, by about its second term.
    spread = max(np.mean((own - centre) ** 2 - variances), 0) + np.mean(variances) * 2 / len(own)
    trust = spread / (spread + variances)
    # One series that is unlike all the rest keeps most of its difference.
    pull = ((1 - trust) * (centre - own)).clip(-2 * np.sqrt(variances), 2 * np.sqrt(variances))
    return own + pull, trust * variances + (1 - trust) * variances / len(own)
