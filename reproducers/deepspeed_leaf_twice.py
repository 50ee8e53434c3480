"""DeepSpeed: at stage 3, the backward pass raises if a leaf module ran twice."""

from common import engine_for, network, nn, run, start_deepspeed, torch, train


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(16, 16), network()

    def forward(self, inputs):
        return self.block(self.block(self.first(inputs)))


def body(rank):
    model = Twice()
    start_deepspeed().utils.set_z3_leaf_modules(model, [nn.Sequential])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(engine_for(model, optimizer, zero_optimization={"stage": 3}), rank, range(2))


run(body, raises="AssertionError")
