"""pytorch#162692: the mean of a DTensor weighs uneven shards equally."""

from common import WORLD, expect, run, torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def body(rank):
    values = torch.tensor([1.0, 1.0, 1.0, 6.0, 6.0])
    tensor = distribute_tensor(values, init_device_mesh("cpu", (WORLD,)), [Shard(0)])
    mean = tensor.mean()
    if mean.placements[0].is_partial():  # Done by hand, since old gloo has no averaging reduction.
        parts = [torch.zeros(()) for _ in range(WORLD)]
        torch.distributed.all_gather(parts, mean.to_local())
        assert mean.placements[0].reduce_op == "avg"
        result = torch.stack(parts).mean()
    else:
        result = mean.full_tensor()
    expect("the mean", result, 3.0)


run(body)
