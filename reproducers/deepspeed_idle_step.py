"""At stage 0 in 16 bits, `initialize` takes an optimizer step, with gradients of zero."""

from common import engine_for, expect, network, run, torch


def body(rank):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    engine_for(model, optimizer, bf16={"enabled": True}, zero_optimization={"stage": 0})
    steps = max((float(state["step"]) for state in optimizer.state.values()), default=0.0)
    expect("the number of Adam's first step", steps + 1, 1.0)


run(body)
