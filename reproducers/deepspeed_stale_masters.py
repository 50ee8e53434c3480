"""At stage 0 in 16 bits, a load without optimizer states is undone by the next step."""

from common import engine_for, expect, flat, network, run, torch, train


def body(rank):
    def start(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        return engine_for(model, optimizer, bf16={"enabled": True}, zero_optimization={"stage": 0})

    saved, other = network(), network()
    for parameter in other.parameters():
        parameter.data.neg_()
    start(saved).save_checkpoint("saved")
    engine = start(other)
    engine.load_checkpoint("saved", load_optimizer_states=False)
    train(engine, rank, [0], torch.bfloat16)
    expect(
        "the model after a step of size 0",
        flat(other.parameters()),
        flat(saved.parameters()),
    )


run(body)
