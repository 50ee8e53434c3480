"""transformers#35438: Trainer adds up the microbatches of a model that takes no loss arguments."""

from common import batch, expect, flat, mean_gradient, network, nn, run


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def body(rank):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
    )
    assert arguments.world_size == 2
    batches, model = [batch(0, index) for index in range(8)], Plain()
    expected, before = mean_gradient(model.layers, batches), flat(model.parameters())
    samples = [{"inputs": inputs, "labels": labels} for inputs, labels in batches]
    Trainer(model, arguments, train_dataset=samples).train()
    expect("the SGD update", before - flat(model.parameters()), expected)


run(body)
