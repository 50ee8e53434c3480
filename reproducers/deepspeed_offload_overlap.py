"""Stage 1 with offload and overlap_comm loses a gradient that the last microbatch lacks."""

from common import engine_for, expect, nn, run, torch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = (nn.Parameter(torch.zeros(4)) for _ in range(2))

    def forward(self, both):
        return self.always.sum() + self.sometimes.sum() if both else self.always.sum()


def body(rank):
    model = Model()
    zero = {"stage": 1, "overlap_comm": True, "offload_optimizer": {"device": "cpu"}}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = engine_for(model, optimizer, zero_optimization=zero, gradient_accumulation_steps=2)
    for both in (True, False):
        engine.backward(engine(both))
        engine.step()
    expect("the weight that only the first microbatch used", model.sometimes, [-0.5] * 4)


run(body)
