"""torch: a flattened optimizer state can't be loaded if one of its groups has no parameter."""

from common import network, run, torch
from torch.distributed.checkpoint import state_dict as states


def body(rank):
    model = network()
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": []}])
    flat = states.StateDictOptions(flatten_optimizer_state_dict=True)
    saved = states.get_optimizer_state_dict(model, optimizer, options=flat)
    states.set_optimizer_state_dict(model, optimizer, saved, options=flat)


run(body, raises="IndexError: list index out of range")
