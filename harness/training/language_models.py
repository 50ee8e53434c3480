"""Tiny models for Hugging Face's Trainer, their samples, and the loss that each should get."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

Sample = dict[str, torch.Tensor]

VOCABULARY, PAD, IGNORED = 37, 0, -100
MODELS = ["llama", "gpt2", "bert", "custom"]
#: A sample's first tokens spell its index, and are a prompt on which there is no loss.
_PROMPT = 4
_DIGITS = torch.tensor([(VOCABULARY - 1) ** place for place in range(_PROMPT)])


class Custom(nn.Module):
    """A user's own model, with a loss that is a plain mean, a frozen layer and an unused one."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 14)
        self.frozen = nn.Linear(14, 14).requires_grad_(False)
        self.unused = nn.Linear(3, 5)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(14, VOCABULARY)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: Any = None
    ) -> dict[str, torch.Tensor]:
        logits = self.head(self.dropout(self.frozen(self.embedding(input_ids)).tanh()))
        if labels is None:
            return {"logits": logits}
        return {"loss": item_losses(logits, labels).mean(), "logits": logits}


def new_model(name: str, seed: int, dropout: float = 0.0) -> Any:
    """llama and gpt2 predict tokens, gpt2 with tied weights. bert classifies."""
    torch.manual_seed(seed)
    if name == "custom":
        return Custom(dropout)
    import transformers as hf

    # Larger weights than usual, so that attention has gradients well above rounding.
    shared = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "initializer_range": 0.2}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "llama":
        options = {"intermediate_size": 22, "attention_dropout": dropout, "use_cache": False}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**shared, **sizes, **options))
    if name == "gpt2":
        options = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        options |= {"n_positions": 32, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**shared, **sizes, **options))
    if name == "bert":
        options = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
        options |= {"intermediate_size": 22, "max_position_embeddings": 32, "num_labels": 3}
        return hf.BertForSequenceClassification(hf.BertConfig(**shared, **sizes, **options))
    raise ValueError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")


def new_samples(model: str, count: int, seed: int, prompts: bool = True) -> list[Sample]:
    """Texts of unequal length. Without `prompts`, every token is a label, as in pretraining."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index in range(count):
        length = int(torch.randint(1, 14, (), generator=generator))
        answer = torch.randint(1, VOCABULARY, (length,), generator=generator)
        tokens = torch.cat([index // _DIGITS % (VOCABULARY - 1) + 1, answer])
        labels = F.pad(answer, (_PROMPT, 0), value=IGNORED) if prompts else tokens
        samples.append(
            {"input_ids": tokens, "labels": answer[0] % 3 if model == "bert" else labels}
        )
    return samples


def indexes_in(input_ids: torch.Tensor) -> list[int]:
    return ((input_ids[:, :_PROMPT].cpu() - 1) * _DIGITS).sum(1).tolist()


def collate(samples: Sequence[Sample]) -> Sample:
    """Pads to the longest of the batch."""
    tokens = pad_sequence([sample["input_ids"] for sample in samples], True, PAD)
    labels = [sample["labels"] for sample in samples]
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != PAD).long(),
        "labels": pad_sequence(labels, True, IGNORED) if labels[0].ndim else torch.stack(labels),
    }


def item_losses(logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    """The loss of each class that is predicted, or of each next token that has a label."""
    if labels.ndim > 1:
        logits, labels = logits[:, :-1], labels[:, 1:]
    kept = labels != IGNORED
    return F.cross_entropy(logits[kept], labels[kept], reduction="none", label_smoothing=smoothing)


def logits_of(model: nn.Module, batch: Sample) -> torch.Tensor:
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])["logits"]


def losses_of(
    model: nn.Module, samples: Sequence[Sample], smoothing: float = 0.0
) -> list[torch.Tensor]:
    """Each sample's item losses, with no help from the model's own loss."""
    batch = collate(samples)
    pairs = zip(logits_of(model, batch).split(1), batch["labels"].split(1), strict=True)
    return [item_losses(logits, labels, smoothing) for logits, labels in pairs]
