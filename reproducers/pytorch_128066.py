"""pytorch#128066: on NCCL, reduce_scatter_tensor ignores its input's strides. It needs two GPUs."""

import os

os.environ["REPRODUCER_BACKEND"] = "nccl"

from common import dist, expect, run, torch


def body(rank):
    torch.cuda.set_device(rank)
    strided = torch.arange(8.0, device="cuda")[::2]
    mine = torch.empty(2, device="cuda")
    dist.reduce_scatter_tensor(mine, strided)
    expect("the sum", mine.cpu(), 2 * strided.cpu().chunk(2)[rank])


run(body)
