"""torch: the backward pass of a DTensor's prod(dim) raises."""

from common import expect, run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    x = distribute_tensor(torch.ones(2, 2), mesh, [Replicate()]).requires_grad_()
    x.prod(0).sum().backward()
    expect("the gradient", x.grad.full_tensor(), torch.ones(2, 2))


run(body, raises="got mixed torch.Tensor and DTensor")
