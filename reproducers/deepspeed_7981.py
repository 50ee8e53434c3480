"""DeepSpeed#7981: with an offloaded optimizer, only the last backward() of a step counts."""

from common import WORLD, batch, engine_for, expect, flat, mean_gradient, network, nn, run, torch


def body(rank):
    model, passes = network(), 3
    expected = mean_gradient(model, [batch(r, i) for r in range(WORLD) for i in range(passes)])
    before = flat(model.parameters())
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    engine = engine_for(model, torch.optim.SGD(model.parameters(), lr=1.0), zero_optimization=zero)
    for index in range(passes):
        inputs, targets = batch(rank, index)
        engine.set_gradient_accumulation_boundary(index == passes - 1)
        engine.backward(nn.functional.mse_loss(engine(inputs), targets) / passes)
    engine.step()
    expect("the SGD update", before - flat(model.parameters()), expected)


run(body)
