"""An ordinary DeepSpeed loop: fp16, stage 0, SGD. It learns on 0.16.9, and not on 0.20.3."""

import collections

import deepspeed
import torch
from transformers import GPT2Config, GPT2LMHeadModel

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 0},
    "fp16": {"enabled": True, "initial_scale_power": 10},
}

# On a CPU: build no extension, and allow fp16.
deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
deepspeed.get_accelerator().is_fp16_supported = lambda: True

deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=256, bos_token_id=0, eos_token_id=0)
)
engine, *_ = deepspeed.initialize(
    config=CONFIG, model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.5)
)
data = torch.tensor(list((b"all ranks wait for the slowest one. " * 99)[:2048])).view(8, 2, 4, 32)
for step, batches in enumerate(data, 1):
    tokens = batches[engine.global_rank]
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
