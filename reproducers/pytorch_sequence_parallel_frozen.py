"""SequenceParallel makes frozen parameters trainable."""

from common import WORLD, Bug, nn, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module


def body(rank):
    norm = nn.LayerNorm(8).requires_grad_(False)
    parallelize_module(norm, init_device_mesh("cpu", (WORLD,)), SequenceParallel())
    if norm.weight.requires_grad:
        raise Bug("a frozen LayerNorm requires gradients after parallelize_module")


run(body)
