"""torch: a whole state can't be loaded into FSDP2 over tensor parallelism if sizes don't divide."""

from common import nn, run


def body(rank):
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layer = parallelize_module(nn.Linear(4, 11), mesh["tp"], ColwiseParallel())
    fully_shard(layer, mesh=mesh["dp"])
    whole = states.get_model_state_dict(
        layer, options=states.StateDictOptions(full_state_dict=True)
    )
    # As set_state_dict does with each of the optimizer's moments.
    distribute_tensor(whole["weight"], layer.weight.device_mesh, layer.weight.placements)


run(body, raises="AssertionError", world=4)
