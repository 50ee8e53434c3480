"""What an epoch of a distributed data loader must hold. Samples are known by their index."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from harness.rank.outcome import WrongResult

#: For each rank, its batches in order.
Epoch = Sequence[Sequence[Sequence[int]]]


def check_samples(
    epoch: Epoch, size: int, *, padded: int = 0, dropped: int = 0, even: bool = True
) -> None:
    """Each of `size` samples comes once, but for `padded` repeats or `dropped` ones at the most."""
    seen = Counter(sample for batches in epoch for batch in batches for sample in batch)
    missing = sorted(set(range(size)) - set(seen))
    repeats = sum(seen.values()) - len(seen)
    counts = [len(batches) for batches in epoch]
    if unknown := sorted(set(seen) - set(range(size))):
        problem = f"samples {_some(unknown)} are not among the {size} in the data set"
    elif len(missing) > dropped:
        problem = f"{len(missing)} of {size} samples are never seen: {_some(missing)}"
    elif repeats > padded:
        repeated = sorted(sample for sample, count in seen.items() if count > 1)
        problem = f"samples {_some(repeated)} make {repeats} repeats, where padding needs {padded}"
    elif even and len(set(counts)) > 1:
        problem = f"the ranks get {_some(counts)} batches, so some would wait for ever"
    else:
        return
    raise WrongResult(problem, culprits=[])


def check_order(epochs_with: Callable[[int], Sequence[Epoch]], seed: int) -> None:
    """The seed alone decides a shuffled order, and each epoch has its own.

    Use 20 samples or more, so that two orders are never the same by chance.
    """
    # Samplers add the epoch to the seed, so near seeds share orders by design.
    first, again, other = (epochs_with(value) for value in (seed, seed, seed + 1000))
    if first != again:
        problem = f"two runs with seed {seed} see the samples in different orders"
    elif any(mine == theirs for mine, theirs in zip(first, other, strict=True)):
        problem = f"seeds {seed} and {seed + 1000} give the same order of samples"
    elif len({repr(epoch) for epoch in first}) < len(first):
        problem = "two epochs have the same order of samples"
    else:
        return
    raise WrongResult(problem, culprits=[])


def check_resumed(resumed: Epoch, uninterrupted: Epoch) -> None:
    """Both hold the batches from the point of the resume on."""
    for index, (actual, expected) in enumerate(zip(resumed, uninterrupted, strict=True)):
        for number, (batch, right) in enumerate(zip(actual, expected, strict=False)):
            if batch != right:
                raise WrongResult(
                    f"batch {number} after the resume on rank {index} holds samples "
                    f"{_some(batch)}, and {_some(right)} in a run that never stopped",
                    culprits=[],
                )
        if len(actual) != len(expected):
            raise WrongResult(
                f"rank {index} gets {len(actual)} batches after the resume, and {len(expected)} "
                "in a run that never stopped",
                culprits=[],
            )


def _some(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:8])) + (", ..." if len(numbers) > 8 else "")
