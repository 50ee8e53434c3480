"""DeepSpeed#8073: ZeRO-3 raises after a step if its small parameters are of several types."""

from common import batch, engine_for, nn, run, start_deepspeed, torch


class Adapted(nn.Module):
    """As PEFT makes them: a bf16 layer with an fp32 adapter."""

    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base, nn.Linear(16, 16)

    def forward(self, inputs):
        return self.base(inputs) + self.adapter(inputs.to(self.adapter.weight.dtype))


def body(rank):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
    }
    with start_deepspeed().zero.Init(config_dict_or_path=config):
        base = nn.Linear(16, 16).requires_grad_(False)
    model = Adapted(base)
    engine = engine_for(model, torch.optim.SGD(model.adapter.parameters(), lr=0.1), **config)
    inputs, targets = batch(rank, 0, torch.bfloat16)
    engine.backward(nn.functional.mse_loss(engine(inputs).float(), targets.float()))
    engine.step()


run(body, raises="invalid tensor type")
