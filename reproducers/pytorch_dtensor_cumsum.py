"""torch: cumsum(-1) of a DTensor that is sharded there restarts on each rank."""

from common import expect, run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    ones = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    expect("the cumulative sum", ones.cumsum(-1).full_tensor(), [1, 2, 3, 4])


run(body)
