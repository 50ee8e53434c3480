"""pytorch#196996: with sync deferred, FSDP2 raises if only the last microbatch uses a weight."""

from common import WORLD, nn, run, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = (nn.Parameter(torch.zeros(4)) for _ in range(2))

    def forward(self, both):
        return self.always.sum() + self.sometimes.sum() if both else self.always.sum()


def body(rank):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = fully_shard(Model(), mesh=init_device_mesh("cpu", (WORLD,)), mp_policy=policy)
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last)
        model(is_last).backward()


run(body, raises="expects uniform gradient dtype")
