"""torch: x[i] = y is lost when the DTensor x is sharded in that dimension."""

from common import expect, run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    x = distribute_tensor(torch.ones(2, 2), mesh, [Shard(0)])
    x[1] = distribute_tensor(torch.full((2,), 7.0), mesh, [Replicate()])
    expect("the tensor", x.full_tensor(), [[1, 1], [7, 7]])


run(body)
