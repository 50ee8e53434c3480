"""pytorch#162338: reduce_scatter_tensor on gloo sums when asked for a mean, as FSDP2 asks."""

from common import WORLD, batch, expect, flat, mean_gradient, network, nn, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def body(rank):
    expected = mean_gradient(network(), [batch(r, 0) for r in range(WORLD)])
    model = network()
    fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))
    inputs, targets = batch(rank, 0)
    nn.functional.mse_loss(model(inputs), targets).backward()
    expect("FSDP2's gradient", flat(p.grad.full_tensor() for p in model.parameters()), expected)


run(body)
