"""pytorch#143828: set_optimizer_state_dict drops the settings of a group that has no parameter."""

from common import network, run, torch
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)


def body(rank):
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": []}])
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    model(torch.ones(16)).sum().backward()
    optimizer.step()


run(body, raises="KeyError: 'betas'")
