"""DeepSpeed#8152: each pipeline stage divides the gradient by the number of microbatches again."""

from common import (
    batch,
    engine_for,
    expect,
    flat,
    mean_gradient,
    network,
    nn,
    run,
    start_deepspeed,
    torch,
)


def body(rank):
    deepspeed = start_deepspeed()
    layers, batches = network(), [batch(0, index) for index in range(4)]
    expected = mean_gradient(layers, batches).chunk(2)[rank]  # One Linear on each stage.
    model = deepspeed.PipelineModule(
        list(layers), num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform"
    )
    before = flat(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = engine_for(
        model, optimizer, gradient_accumulation_steps=4, zero_optimization={"stage": 0}
    )
    engine.train_batch(iter(batches))
    expect(f"the SGD update of stage {rank}", before - flat(model.parameters()), expected)


run(body)
