"""pytorch#164929: get_state_dict steps a new optimizer, which changes Adam's later updates."""

from common import batch, expect, flat, network, run, torch


def body(rank):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def update(saved):
        model = network()
        optimizer, before = torch.optim.Adam(model.parameters()), flat(model.parameters())
        if saved:
            get_state_dict(model, optimizer)
        torch.nn.functional.mse_loss(model(batch(0, 0)[0]), batch(0, 0)[1]).backward()
        optimizer.step()
        return flat(model.parameters()) - before

    expect("the first update after get_state_dict", update(True), update(False))


run(body)
