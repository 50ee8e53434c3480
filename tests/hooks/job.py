"""A training job, written as users write theirs, with faults to plant and features to switch on.

python job.py PARALLELISM[,WORD...]         as a rank under torchrun or rankcheck
"""

import collections
import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel

WIDTH = 32
CULPRIT, FROM_STEP = 1, 3


class Root(torch.autograd.Function):
    """Nothing in forward, and a NaN in backward."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * float("nan")


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.ReLU(inplace=True)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.drop = nn.Dropout(dropout)
        self.then = None

    def forward(self, x):
        x = x + self.drop(self.down(self.act(self.up(self.norm(x)))))
        return self.then(x) if self.then else x


class Model(nn.Module):
    def __init__(self, dropout=0.0, checkpointed=False):
        super().__init__()
        self.first = nn.Linear(8, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, 4)
        self.checkpointed = checkpointed

    def forward(self, batch):
        x = self.first(batch["x"])
        for reentrant, block in zip((True, False), self.blocks, strict=True):
            if self.checkpointed:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
            else:
                x = block(x)
        logits = self.head(x)
        return {"logits": logits, "loss": nn.functional.mse_loss(logits.float(), batch["y"])}


def dawdle(x=None):
    time.sleep(0.02)
    return x


class Dawdling(Root):
    @staticmethod
    def backward(context, gradient):
        return dawdle(gradient)


def parallel(model, words, device):
    if "tp" in words:
        from torch.distributed.tensor import parallel as tp

        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        for block in model.blocks:
            block.act.inplace = False
            plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
            tp.parallelize_module(block, mesh, plan)
    if "fsdp" in words:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    if "compile" in words:
        model = torch.compile(model, backend="aot_eager", fullgraph="fullgraph" in words)
    return DistributedDataParallel(model) if "ddp" in words else model


def deepspeed_engine(model, optimizer, words, passes):
    import deepspeed

    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": passes,
        "zero_optimization": {
            "stage": int(next(word for word in words if "zero" in word)[-1]),
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
        },
        "zero_allow_untested_optimizer": True,
        "fp16": {"enabled": "fp16" in words, "initial_scale_power": 19, "hysteresis": 1},
    }
    return deepspeed.initialize(config=config, model=model, optimizer=optimizer)[0]


def train(words):
    rank, zero = dist.get_rank(), any("zero" in word for word in words)
    device = torch.device("cuda", rank) if dist.get_backend() == "nccl" else torch.device("cpu")
    if "unseeded" not in words:
        torch.manual_seed(0)
    bare = Model(0.1 * ("dropout" in words), "checkpoint" in words).to(device)
    bare.first.bias.requires_grad_(not {"frozen", "thawed"} & words)
    model = parallel(bare, words, device)
    trained = [p for n, p in bare.named_parameters() if "forgotten" not in words or "head" not in n]
    kind = torch.optim.SGD if "sgd" in words else torch.optim.AdamW
    parts = [trained[:4], trained[4:]] if "two" in words else [trained]
    optimizers = [kind(part, lr=0.01, foreach=False) for part in parts]
    passes = 2 if "accumulate" in words else 1
    if zero:
        model = deepspeed_engine(model, optimizers[0], words, passes)
    half = "fp16" in words
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**19, enabled=half and not zero)
    data = torch.Generator().manual_seed(0 if {"same", "tp"} & words else rank)

    def batch():
        x = torch.randn(8, 8, generator=data).to(device)
        return {"x": x.half() if half and zero else x, "y": x[:, :4].sin()}

    if "saved" in words:
        get_state_dict(model, optimizers)
    # The stand-ins' work takes turns for the cores, so their timings are noisy.
    timed_steps = 14 if device.type == "cpu" else 60
    for step in range(1, 1 + (timed_steps if {"timed", "late"} & words else 8)):
        planted = words if rank == CULPRIT and step >= FROM_STEP else set()
        if "lr" in planted:
            optimizers[0].param_groups[0]["lr"] = 0.02
        if "nudge" in planted and step == FROM_STEP:
            bare.blocks[1].up.weight.data[3, 5] += 0.01
        if "thawed" in words:
            bare.first.bias.data += 0.01
        if "nan_module" in planted:
            bare.blocks[0].then = lambda x: (-x.abs() - 1).sqrt()
        if "nan_backward" in planted:
            bare.blocks[0].then = Root.apply
        if "off" in words and step == FROM_STEP:
            bare.blocks[1].up.register_forward_hook(lambda module, args, output: output * 1.01)
        if "rounding" in words and step == 1:
            bare.first.register_forward_hook(lambda module, args, output: output / 3 * 3)
        if {"timed", "late"} & words:
            time.sleep(0.1)
        if "late" in planted:
            if "backward" in words:
                bare.blocks[0].then = Dawdling.apply
            else:
                dawdle()
        for _ in range(passes):
            inputs = batch()
            if "nan_batch" in planted and step == FROM_STEP:
                inputs["x"][2, 3] = float("nan")
            dtype = torch.bfloat16 if "bf16" in words else torch.float16
            mixed = torch.autocast(device.type, dtype)
            with mixed if (half and not zero) or "bf16" in words else contextlib.nullcontext():
                loss = model(inputs)["loss"]
            if zero:
                model.backward(loss)
                model.step()
            else:
                scaler.scale(loss / passes).backward()
        if "by_hand" in words:
            for p in trained:
                dist.all_reduce(p.grad)
        norm = None
        if "clip" in words:
            scaler.unscale_(optimizers[0])
            if "in_two" in words:
                norm = nn.utils.get_total_norm([p.grad for p in trained])
                for part in (trained[:4], trained[4:]):
                    nn.utils.clip_grads_with_norm_(part, 0.1, norm)
            else:
                norm = nn.utils.clip_grad_norm_(trained, 0.1)
            norm = norm.full_tensor() if "fsdp" in words else norm
        for optimizer in [] if zero else optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        if "quiet" not in words:
            print(f"step {step} loss {loss.item()} norm {norm and norm.item()}", flush=True)
        if "evaluate" in words and step % 3 == 0:
            model.eval()
            with torch.no_grad():
                model(batch())
            model.train()


def main(words, **rendezvous):
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **rendezvous)
    train(set(words.split(",")))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
