"""DeepSpeed: a float32 pipeline at stage 0 clips by the norm of its first stage alone."""

from common import batch, dist, engine_for, expect, flat, network, nn, run, start_deepspeed, torch


def body(rank):
    pipe = start_deepspeed().pipe
    loss = nn.functional.mse_loss
    model = pipe.PipelineModule(list(network()), 2, loss_fn=loss, partition_method="uniform")
    before = flat(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine_for(model, optimizer, gradient_clipping=0.01).train_batch(iter([batch(0, 0)]))
    square = (before - flat(model.parameters())).square().sum()
    dist.all_reduce(square)
    expect("the norm of the clipped update", square.sqrt(), 0.01, 1e-2)


run(body)
