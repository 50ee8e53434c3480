"""transformers#40691: resumed inside a later epoch, Trainer goes on in the first epoch's order."""

from common import Bug, dist, nn, run, torch


class Recording(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def forward(self, index):
        self.seen += index.tolist()
        return {"loss": (self.weight * index).mean()}


def body(rank):
    from transformers import Trainer, TrainingArguments

    def seen(checkpoint):
        arguments = TrainingArguments(
            "output",
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=1,
            num_train_epochs=2,
            save_steps=10,
            save_only_model=True,
            report_to=[],
        )
        assert arguments.world_size == 2
        model, samples = Recording(), [{"index": index} for index in range(16)]
        Trainer(model, arguments, train_dataset=samples).train(checkpoint)
        dist.barrier()
        return model.seen

    whole, resumed = seen(None), seen("output/checkpoint-10")
    if resumed != whole[10:]:
        raise Bug(f"after step 10 come samples {whole[10:]}, but {resumed} after a resume")


run(body)
