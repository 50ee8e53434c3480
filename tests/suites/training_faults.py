"""A suite that runs the real training suites with a fault planted beneath them.

Faults enter at torch's dispatcher, which every library's collectives go through, C++ included.
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from harness import suite
from harness.paths import builtin_suites
from harness.rank.suite_file import import_suite

FP32 = {"precision": "fp32"}
BF16 = {"precision": "bf16"}
FSDP = {**FP32, "recompute": False}
TP = {**FP32, "tp": 2, "sequence_parallel": True, "fused_qkv": False}
AUTOTP = {**FP32, "tp": 2, "stage": 1}
FP8 = {"recipe": "tensorwise", "fp8_all_gather": True}

IN_SUMS = ["dropped-reduction", "one-percent", "flipped-bit", "nan"]
IN_REDUCTIONS = [*IN_SUMS, "sum-for-mean"]
IN_GATHERS = ["swapped-shards", "stale-gather"]
WITH_REPLICAS = ["sum-for-mean", "stale-gather", "overlap"]
EVERYWHERE = [*IN_REDUCTIONS, *IN_GATHERS]

# target: suite, function, ranks, parameters, faults
TARGETS = {
    "zero1": ("zero", "zero", 2, {**FP32, "stage": 1}, EVERYWHERE),
    "zero3": ("zero", "zero", 2, {**FP32, "stage": 3}, EVERYWHERE),
    "zero2-bf16": (
        "zero",
        "zero",
        2,
        {"precision": "bf16", "stage": 2},
        ["dropped-reduction", "stale-gather"],
    ),
    "zero-resume": ("zero", "zero_resume", 2, {**FP32, "stage": 2}, ["lost-optimizer-state"]),
    "autotp": ("autotp", "autotp", 2, AUTOTP, IN_SUMS),
    "autotp-dp": ("autotp", "autotp", 4, AUTOTP, [*WITH_REPLICAS, "swapped-shards"]),
    "tp": ("tensor_parallel", "tensor_parallel", 2, TP, [*IN_SUMS, "swapped-shards"]),
    "tp-dp": ("tensor_parallel", "tensor_parallel", 4, TP, WITH_REPLICAS),
    "ddp": ("fsdp", "fsdp", 4, {**FSDP, "strategy": "ddp"}, [*IN_REDUCTIONS, "last-bit"]),
    "fsdp1": ("fsdp", "fsdp", 2, {**FSDP, "strategy": "fsdp1"}, EVERYWHERE),
    "fsdp2": ("fsdp", "fsdp", 2, {**FSDP, "strategy": "fsdp2"}, EVERYWHERE),
    # 1% on one of two ranks is far inside each gradient's own rounding.
    "ddp-bf16": ("fsdp", "fsdp", 2, {**FSDP, **BF16, "strategy": "ddp"}, ["one-percent"]),
    "fsdp1-bf16": ("fsdp", "fsdp", 2, {**FSDP, **BF16, "strategy": "fsdp1"}, ["one-percent"]),
    "fsdp2-bf16": ("fsdp", "fsdp", 2, {**FSDP, **BF16, "strategy": "fsdp2"}, ["one-percent"]),
    "fp8": (
        "fsdp",
        "fsdp_fp8",
        2,
        FP8,
        ["fp8-off", "fp8-gather-off", "one-percent", "sum-for-mean", "stale-gather"],
    ),
    "pipeline": (
        "pipeline",
        "pipeline",
        4,
        {"pp": 2, "schedule": "1f1b"},
        IN_REDUCTIONS,
    ),
    "checkpoint-steps": (
        "checkpoint",
        "checkpoint",
        2,
        {"saved": "fsdp2", "loaded": "ddp"},
        EVERYWHERE,
    ),
    "checkpoint-dp": ("checkpoint", "checkpoint", 4, {"saved": "tp", "loaded": "ddp"}, ["overlap"]),
    "checkpoint": (
        "checkpoint",
        "checkpoint",
        2,
        {"saved": "tp", "loaded": "fsdp2"},
        ["loaded-swapped", "loaded-last-bit", "loaded-no-momentum"],
    ),
}
FAULTS = sorted({fault for *_, faults in TARGETS.values() for fault in faults})
NEEDS = {
    "zero": ["deepspeed"],
    "autotp": ["deepspeed", "transformers.models.llama.modeling_llama"],
    "fsdp_fp8": ["torchao.float8"],
}


@suite(
    ranks=[2, 4],
    target=list(TARGETS),
    # "none" is the control: the machinery alone must not fail a case.
    fault=["none", *FAULTS],
    needs=lambda target: NEEDS.get(TARGETS[target][0]) or NEEDS.get(TARGETS[target][1], []),
)
@suite.options(
    where=lambda ranks, target, fault: (
        ranks == TARGETS[target][2] and fault in ("none", *TARGETS[target][4])
    )
)
def planted(rank, target, fault):
    file, function, _, parameters, _ = TARGETS[target]
    body, _ = import_suite(str(builtin_suites() / f"{file}.py"))[function]
    splits_tensors = "tp" in parameters or parameters.get("saved") == "tp"
    collectives = FaultyCollectives(rank, fault, splits_tensors)
    with PATCHES.get(fault, contextlib.nullcontext)(), collectives:
        body(rank, **parameters)


class FaultyCollectives(TorchDispatchMode):
    """Spoils the collectives of training steps, and leaves those of the checks alone."""

    def __init__(self, rank, fault, splits_tensors):
        super().__init__()
        self.rank, self.fault, self.splits_tensors = rank, fault, splits_tensors
        self.flipped = False
        self.gathers, self.earlier = Counter(), {}
        self.step, self.phase = 0, None
        if fault == "overlap":
            mesh = rank.mesh(outer=2, inner=2)
            self.axes = [mesh["outer"].get_group(), mesh["inner"].get_group()]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        phase = self.rank._journal.phase
        self.step += phase == "forward" and self.phase != "forward"
        self.phase = phase
        name = func.overloadpacket.__name__.replace("_", "")
        is_training = phase.startswith(("forward", "backward", "optimizer"))
        if is_training and func.namespace == "_c10d_functional":
            if name in ("allreduce", "reducescattertensor"):
                return self.reduce_activations(func, *args)
            if name == "allgatherintotensor" and self.fault == "swapped-shards":
                return torch.ops._c10d_functional.wait_tensor(func(*args)).roll(len(args[0]), 0)
        if is_training and func.namespace == "c10d":
            if name in ("allreduce", "send"):
                return self.contribute(func, list(args), args[0][0], args[0][0], 1)
            if name == "reducescatterbase":
                return self.contribute(func, list(args), args[1], args[0], 2)
            if name == "allgatherbase":
                return self.gather(func, args, [args[0]])
            if name == "allgather":
                return self.gather(func, args, args[0][0])
        return func(*args, **(kwargs or {}))

    def contribute(self, func, args, sent, received, group_at):
        if not sent.is_floating_point() or sent.numel() < 64:
            return func(*args)
        if self.rank.index == 1:
            self.spoil(sent.detach().view(-1))
        is_gradient = "backward" in self.phase and "send" not in str(func)
        group = dist.ProcessGroup.unbox(args[group_at])
        if self.fault == "overlap" and is_gradient and self.is_data_parallel(group):
            args[group_at] = self.other_axis(group).boxed()
        own = sent.detach().clone().view(-1, received.numel())
        if is_gradient and sent is not received:
            args[0] = torch.empty_like(received)  # gloo copies into it again at every wait.
        result = func(*args)
        if is_gradient:
            result[1].wait()
            if sent is not received:
                received.copy_(args[0])
            flat = received.detach().view(-1)
            if self.fault == "dropped-reduction":
                flat.copy_(own[group.rank() % len(own)])
            elif self.fault == "sum-for-mean" and self.is_data_parallel(group):
                flat.mul_(group.size())
            elif self.fault == "last-bit" and self.rank.index == 1:
                flat.view(torch.int32)[flat.abs().argmax()] ^= 1
        return result

    def reduce_activations(self, func, sent, *options):
        sent = sent.clone(memory_format=torch.contiguous_format)
        if self.rank.index == 1:
            self.spoil(sent.view(-1))
        reduced = torch.ops._c10d_functional.wait_tensor(func(sent, *options))
        if self.fault == "dropped-reduction" and self.phase == "backward":
            own = sent.view(-1, *reduced.shape)
            return own[self.rank.index % len(own)].clone()
        return reduced

    def spoil(self, sent):
        if self.fault == "one-percent":
            sent.mul_(1.01)
        elif self.fault == "nan":
            sent[sent.abs().argmax()] = torch.nan
        elif self.fault == "flipped-bit" and not self.flipped:
            self.flipped = True
            sent.view(torch.int32)[sent.abs().argmax()] ^= 1 << 20

    def is_data_parallel(self, group):
        """Tensor parallelism sums activations over neighbours, and takes no mean."""
        neighbours = dist.get_process_group_ranks(group) in ([0, 1], [2, 3])
        return not (self.splits_tensors and neighbours)

    def other_axis(self, group):
        members = dist.get_process_group_ranks(group)
        return next(axis for axis in self.axes if dist.get_process_group_ranks(axis) != members)

    def gather(self, func, args, outputs):
        result = func(*args)
        result[1].wait()
        gathered = torch.cat([output.detach().view(-1) for output in outputs])
        if self.fault == "swapped-shards":
            gathered.copy_(gathered.roll(gathered.numel() // 2))
        elif self.fault == "stale-gather":
            self.gathers[self.step, gathered.numel()] += 1
            key = gathered.numel(), self.gathers[self.step, gathered.numel()]
            gathered.copy_(self.earlier.setdefault(key, gathered.clone()))
        for output, part in zip(outputs, gathered.chunk(len(outputs)), strict=True):
            output.data.view(-1).copy_(part)
        return result


def fp8_off():
    return mock.patch("torchao.float8.convert_to_float8_training", lambda module, **_: module)


def fp8_gather_off():
    wrapper = "torchao.float8.float8_linear.WeightWithDynamicFloat8CastTensor"
    return mock.patch(wrapper, lambda weight, *_: weight)


def lost_optimizer_state():
    return mock.patch.object(torch.optim.Optimizer, "load_state_dict", lambda *_, **__: None)


def after_loading(spoil):
    import torch.distributed.checkpoint as dcp

    real = dcp.load

    def load(state, **options):
        real(state, **options)
        spoil(state["model"]["head.weight"].to_local(), state["optimizer"]["state"]["head.weight"])

    return mock.patch.object(dcp, "load", load)


def swap(shard, _):
    shards = [torch.empty_like(shard) for _ in range(2)]
    dist.all_gather(shards, shard)
    shard.copy_(shards[1 - dist.get_rank()])


def flip_last_bit(shard, _):
    shard.view(torch.int32)[0, 0] ^= dist.get_rank()


PATCHES = {
    "fp8-off": fp8_off,
    "fp8-gather-off": fp8_gather_off,
    "lost-optimizer-state": lost_optimizer_state,
    "loaded-swapped": lambda: after_loading(swap),
    "loaded-no-momentum": lambda: after_loading(lambda _, state: state["exp_avg"].zero_()),
    "loaded-last-bit": lambda: after_loading(flip_last_bit),
}
