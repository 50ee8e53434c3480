"""torch: a DTensor's infinity norm is wrong for partial maxima, and so is a shard's gradient."""

from common import expect, run, torch


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial

    mesh = init_device_mesh("cpu", (2,))
    x = DTensor.from_local(torch.tensor([-5.0 if rank else 1.0]), mesh, [Partial("max")])
    expect("the norm", torch.linalg.vector_norm(x, torch.inf).full_tensor(), 1.0)


run(body)
