"""torch: on a 2-D mesh, an embedding raises if its rows and its indexes are both sharded."""

from common import run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2))
    indexes = distribute_tensor(torch.arange(77).view(7, 11) % 15, mesh, [Replicate(), Shard(0)])
    table = distribute_tensor(torch.ones(15, 11), mesh, [Shard(0), Replicate()])
    torch.nn.functional.embedding(indexes, table).full_tensor()


run(body, raises="The shape of the mask", world=4)
