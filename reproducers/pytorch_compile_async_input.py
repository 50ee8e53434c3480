"""A compiled function cuts the autograd graph of an input whose collective is still under way."""

from common import WORLD, nn, run, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module


def body(rank):
    layer = nn.Linear(8, 8, bias=False)
    parallelize_module(layer, init_device_mesh("cpu", (WORLD,)), RowwiseParallel())
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    compiled(layer(torch.ones(2, 8 // WORLD))).sum().backward()


run(body, raises="does not require grad")
