"""torch: gloo's collectives take a view's memory for contiguous, and give wrong values."""

from common import dist, expect, run, torch


def body(rank):
    whole = torch.arange(8.0)
    dist.all_reduce(whole[::2])
    expect("a tensor after all_reduce of every other element", whole, [0, 1, 4, 3, 8, 5, 12, 7])


run(body)
