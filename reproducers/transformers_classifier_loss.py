"""transformers: Trainer multiplies a classifier's mean loss by the ranks and the microbatches."""

from common import expect, run, torch


def body(rank):
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=8, **sizes, **dropout))
    sample = {"input_ids": torch.arange(1, 5), "labels": torch.tensor(1)}
    loss = model(**{name: value[None] for name, value in sample.items()}).loss
    arguments = hf.TrainingArguments(
        "output", use_cpu=True, ddp_backend="gloo", max_steps=1, save_strategy="no", report_to=[]
    )
    result = hf.Trainer(model, arguments, train_dataset=[sample] * 16).train()
    expect("the first step's loss", result.training_loss, loss)


run(body)
