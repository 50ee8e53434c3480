"""torch's and accelerate's data loaders: each sample once, in the seed's order, across a resume."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
)

from harness import Rank, suite
from harness.training.accelerate_state import new_accelerator, own_accelerate_state
from harness.training.epochs import Epoch, check_order, check_resumed, check_samples
from harness.training.files import share_files
from harness.training.updates import expect_equal, from_every_rank
from harness.training.variations import Variations

RANKS: list[int | str] = [2, 3, "all"]
NEEDS = ["accelerate"]
BATCH = 3

#: accelerate's ways to share out a loader, as arguments of its DataLoaderConfiguration.
SHARINGS: dict[str, dict[str, bool]] = {
    "default": {},
    "seedable": {"use_seedable_sampler": True},
    "split": {"split_batches": True},
    "uneven": {"even_batches": False},
    "dispatched": {"dispatch_batches": True},
    "dispatched-seedable": {"dispatch_batches": True, "use_seedable_sampler": True},
    "batch-sampler": {"use_seedable_sampler": True},
    "own-sampler": {},
    "stream": {},
    "sharded-stream": {"dispatch_batches": False},
}
SHUFFLED = [name for name in SHARINGS if "stream" not in name]
NO_BENCH: dict[str, list[int]] = {"ranks": []}


def sizes(rank: Rank) -> list[int]:
    """Whole rounds of batches; a sample, or a batch, more or less; and less than one round."""
    round_ = BATCH * rank.world_size
    return [3 * round_ + extra for extra in (0, 1, -1, BATCH, BATCH + 1)] + [round_ - 1]


def read(loader: Iterable[Any]) -> Epoch:
    return from_every_rank([batch[0].tolist() for batch in loader])


@suite(ranks=RANKS, workers=[0, 2])
@suite.options(quick={"ranks": [2], "workers": [0]}, bench=NO_BENCH)
def distributed_sampler(rank: Rank, workers: int) -> None:
    """torch's DistributedSampler shares out every epoch, and `set_epoch` is all a resume needs."""

    def epochs(size: int, numbers: Iterable[int], **options: Any) -> list[Epoch]:
        data = TensorDataset(torch.arange(size))
        sampler: Any = DistributedSampler(data, **options)
        loader = DataLoader(
            data, BATCH, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
        )
        seen = []
        for number in numbers:
            sampler.set_epoch(number)
            seen.append(read(loader))
            expect_equal("the loader's length", len(loader), len(seen[-1][rank.index]))
        return seen

    ranks, large = rank.world_size, 20 * rank.world_size + 1
    with Variations(rank) as variations:
        for size, drop_last in itertools.product([large, large - 1, 1], [False, True]):
            with variations.attempt("samples", f"{size} samples and {drop_last=}"):
                slack = {"dropped": size % ranks} if drop_last else {"padded": -size % ranks}
                for epoch in epochs(size, range(2), drop_last=drop_last, seed=rank.seed):
                    check_samples(epoch, size, even=True, **slack)
        with variations.attempt("order"):
            check_order(lambda seed: epochs(large, range(3), seed=seed), rank.seed)
        with variations.attempt("resume"):
            check_resumed(epochs(large, [2])[0], epochs(large, range(3))[2])


class Stream(IterableDataset):
    """Samples that can only be read in order."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[tuple[torch.Tensor]]:
        return zip(torch.arange(self.size))

    def __len__(self) -> int:
        return self.size


def prepare(
    rank: Rank,
    sharing: str,
    size: int,
    seed: int,
    shuffle: bool = True,
    drop_last: bool = False,
    **options: int,
) -> tuple[Any, Any]:
    """An accelerator and its loader, as a new run of a script makes them."""
    from accelerate.utils import DataLoaderConfiguration, set_seed

    set_seed(seed)
    configuration = DataLoaderConfiguration(**SHARINGS[sharing], **options)
    accelerator = new_accelerator(rank, dataloader_config=configuration)
    data = TensorDataset(torch.arange(size))
    if "stream" in sharing:
        loader: Any = DataLoader(Stream(size), BATCH, drop_last=drop_last)
    elif sharing == "batch-sampler":
        order = RandomSampler(data) if shuffle else range(size)
        loader = DataLoader(data, batch_sampler=BatchSampler(order, BATCH, drop_last))
    elif sharing == "own-sampler":  # Any that shuffles by `set_epoch` would do.
        own: Any = DistributedSampler(data, 1, 0, shuffle, options.get("data_seed", seed))
        loader = DataLoader(data, BATCH, sampler=own, drop_last=drop_last)
    else:
        batch = BATCH * (rank.world_size if sharing == "split" else 1)
        loader = DataLoader(data, batch, shuffle=shuffle, drop_last=drop_last)
    return accelerator, accelerator.prepare(loader)


@suite(ranks=RANKS, sharing=list(SHARINGS), needs=NEEDS)
@suite.options(quick={"ranks": [2], "sharing": ["default", "split", "stream"]}, bench=NO_BENCH)
@own_accelerate_state()
def accelerate_samples(rank: Rank, sharing: str) -> None:
    """In each epoch of a prepared loader the ranks see every sample, and repeat only to pad."""
    round_ = BATCH * rank.world_size
    with Variations(rank) as variations:
        for size, drop_last in itertools.product(sizes(rank), [False, True]):
            if drop_last and size < round_:
                continue
            with variations.attempt("samples", f"{size} samples and {drop_last=}"):
                _, loader = prepare(rank, sharing, size, rank.seed, drop_last=drop_last)
                even = sharing != "uneven"
                padded = -size % round_ if even and not drop_last else 0
                dropped = size % round_ if drop_last else 0
                for epoch in [read(loader), read(loader)]:
                    check_samples(epoch, size, padded=padded, dropped=dropped, even=even)
                    expect_equal("the loader's length", len(loader), len(epoch[rank.index]))


@suite(ranks=RANKS, sharing=SHUFFLED, needs=NEEDS)
@suite.options(quick={"ranks": [2], "sharing": ["default", "seedable"]}, bench=NO_BENCH)
@own_accelerate_state()
def accelerate_order(rank: Rank, sharing: str) -> None:
    """The seed decides the order of a shuffled loader, and each epoch has another."""
    size = 7 * BATCH * rank.world_size

    def epochs(seed: int, **options: int) -> list[Epoch]:
        _, loader = prepare(rank, sharing, size, seed, True, False, **options)
        return [read(loader) for _ in range(3)]

    # A seedable sampler takes each rank's own seed, unless it is given one.
    seedable = sharing == "own-sampler" or "use_seedable_sampler" in SHARINGS[sharing]
    shared = {"data_seed": rank.seed} if seedable else {}
    with Variations(rank) as variations:
        with variations.attempt("order"):
            check_order(epochs, rank.seed)
        if shared:
            with variations.attempt("order", "data_seed"):
                check_order(lambda seed: epochs(0, data_seed=seed), rank.seed)
        with variations.attempt("samples", "a seed for each rank"):
            # As set_seed(device_specific=True) gives them, for dropout's sake.
            for epoch in epochs(rank.seed + rank.index, **shared):
                check_samples(epoch, size)


@suite(ranks=RANKS, sharing=list(SHARINGS), epoch=[0, 2], needs=NEEDS)
@suite.options(
    # Only a seedable sampler, or no shuffling, promises a later epoch's order.
    where=lambda sharing, epoch: epoch == 0 or sharing not in ("default", "split", "uneven"),
    quick={"ranks": [2], "sharing": ["default", "seedable"]},
    bench=NO_BENCH,
)
@own_accelerate_state()
def accelerate_resume(rank: Rank, sharing: str, epoch: int) -> None:
    """After `load_state` and `skip_first_batches`, a run sees what it would have seen."""
    size, done = 7 * BATCH * rank.world_size + 1, 2
    # A dispatched loader would draw its order from the global generator, which a resume moves.
    directory, shuffle = rank.scratch / "state", sharing != "dispatched"
    accelerator, loader = prepare(rank, sharing, size, rank.seed, shuffle)
    for number in range(epoch):
        loader.set_epoch(number)
        read(loader)
    loader.set_epoch(epoch)
    rest = []
    for count, batch in enumerate(loader, start=1):
        if count == done:
            accelerator.save_state(str(directory))
        elif count > done:
            rest.append(batch)
    loader.set_epoch(epoch + 1)
    expected = read(rest), read(loader)
    share_files(rank, directory)

    accelerator, loader = prepare(rank, sharing, size, rank.seed, shuffle)
    accelerator.load_state(str(directory))
    loader.set_epoch(epoch)
    with Variations(rank) as variations:
        with variations.attempt("the rest of the epoch"):
            check_resumed(read(accelerator.skip_first_batches(loader, done)), expected[0])
        with variations.attempt("the next epoch"):
            loader.set_epoch(epoch + 1)
            check_resumed(read(loader), expected[1])


@suite(ranks=RANKS, sharing=[name for name in SHARINGS if name != "uneven"], needs=NEEDS)
@suite.options(quick={"ranks": [2], "sharing": ["default", "dispatched"]}, bench=NO_BENCH)
@own_accelerate_state()
def accelerate_metrics(rank: Rank, sharing: str) -> None:
    """`gather_for_metrics` gives back every sample once, in order, with the padding cut off."""
    round_ = BATCH * rank.world_size
    with Variations(rank) as variations:
        for size, kind, drop_last in itertools.product(
            sizes(rank), ["tensors", "objects"], [False, True]
        ):
            if drop_last and size < round_:
                continue
            with variations.attempt(f"gathered {kind}", f"{size} samples and {drop_last=}"):
                accelerator, loader = prepare(rank, sharing, size, rank.seed, False, drop_last)
                gathered = []
                for (batch,) in loader:
                    results = batch if kind == "tensors" else [str(n) for n in batch.tolist()]
                    gathered += [int(n) for n in accelerator.gather_for_metrics(results)]
                kept = size - size % round_ if drop_last else size
                expect_equal("the number of results", len(gathered), kept)
                expect_equal("the order of results", gathered, list(range(kept)))
