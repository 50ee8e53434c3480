"""torch: the sum of a DTensor's norms over its sharded dimension is wrong."""

from common import expect, run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    x = distribute_tensor(torch.eye(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    expect("the sum", torch.linalg.vector_norm(x, dim=0).sum().full_tensor(), 2.0)


run(body)
