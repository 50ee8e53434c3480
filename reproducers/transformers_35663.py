"""transformers#35663: Trainer sums accumulated microbatches where it should average them."""

from common import expect, run, trainer_update


def body(rank):
    lengths = [15] * 8
    expect("the accumulated update", trainer_update(lengths, 4), trainer_update(lengths, 1))


run(body)
