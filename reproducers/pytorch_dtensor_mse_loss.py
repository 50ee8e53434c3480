"""torch: mse_loss of sharded DTensors divides by the shard's size, not the tensor's."""

from common import expect, run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    x, y = (distribute_tensor(t, mesh, [Shard(0)]) for t in (torch.ones(4), torch.zeros(4)))
    torch.nn.functional.mse_loss(x.requires_grad_(), y).backward()
    expect("the gradient", x.grad.full_tensor(), [0.5] * 4)


run(body)
