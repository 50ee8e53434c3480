"""transformers#37777: Trainer skips batches when accumulation does not divide the epoch."""

from common import Bug, batch, network, nn, run


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = network(), 0

    def forward(self, inputs, labels):
        self.calls += 1
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def body(rank):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        num_train_epochs=2,
        save_strategy="no",
        report_to=[],
    )
    assert arguments.world_size == 2
    samples = [
        dict(zip(("inputs", "labels"), batch(0, index), strict=False)) for index in range(14)
    ]
    model = Counting()
    Trainer(model, arguments, train_dataset=samples).train()
    if model.calls != 14:
        raise Bug(f"two epochs of 7 batches on each rank trained on {model.calls} batches")


run(body)
