"""pytorch#159856: the norm of a DTensor of partial sums is taken before they are added."""

from common import WORLD, expect, run, torch
from torch.distributed.tensor import DTensor, Partial, init_device_mesh


def body(rank):
    part = torch.tensor([[3.0, -1.0], [0.0, 5.0]])[rank]
    tensor = DTensor.from_local(part, init_device_mesh("cpu", (WORLD,)), [Partial()])
    expect("the norm", torch.linalg.vector_norm(tensor).full_tensor(), 5.0)


run(body)
