"""torch: with HSDP's all-reduce deferred, microbatches that use different parameters raise."""

from common import nn, run, torch


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs, both):
        return self.sometimes(self.always(inputs)) if both else self.always(inputs)


def body(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(Branching(), mesh=mesh)
    for last in (False, True):
        model.set_requires_all_reduce(last)
        model(torch.ones(4), both=last).sum().backward()


run(body, raises="must match the size of tensor b")
