"""pytorch/ao#1873: converting to FP8 with FP8 all-gather unfreezes frozen weights."""

from common import WORLD, Bug, network, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def body(rank):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = network()
    model[0].requires_grad_(False)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    convert_to_float8_training(model, config=config)
    fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))
    if model[0].weight.requires_grad:
        raise Bug("a frozen weight is trainable after the conversion to FP8")


run(body)
