"""A suite that plants a fault in a library, and passes only if a built-in case then says so."""

import functools
import importlib
import re
from typing import NamedTuple
from unittest import mock

from harness import WrongResult, suite
from harness.paths import builtin_suites
from harness.rank.suite_file import import_suite


class Fault(NamedTuple):
    case: str  # a suite and its function
    parameters: dict
    place: str  # a module, and what is replaced in it
    faulty: object  # takes the real function, and then its arguments
    message: str


def ignored(real, *args, **options):
    return None


def scaled(factor):
    return lambda real, *args, **options: real(*args, **options) * factor


def scaled_loss(factor):
    return lambda real, self, loss, **options: real(self, loss * factor, **options)


def scaled_gradient(real, *args, **options):
    result = real(*args, **options)
    return result + 0.01 * (result - result.detach())


def into_a_copy(real, tensor, *args, **options):
    return real(tensor.contiguous(), *args, **options)


def past_the_end(real, tensor, *args, **options):
    tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel()).zero_()
    return real(tensor, *args, **options)


def unstaged(real, state, process_group, **options):
    """Saves in the background, from the caller's own tensors."""
    from concurrent.futures import ThreadPoolExecutor

    from torch.distributed.checkpoint import save

    return ThreadPoolExecutor(1).submit(save, state, process_group=process_group, **options)


def one_stage_off(real, self, *args, **options):
    real(self, *args, **options)
    for parameter in self._stages[0].submod.parameters():
        parameter.grad *= 1.01


def first_expert_for_all(real, self, inputs):
    with mock.patch.dict(self._modules, deepspeed_experts=[self.deepspeed_experts[0]] * 4):
        return real(self, inputs)


LLAMA = {"model": "llama", "accumulation": 3, "clip": False}
STEPS = {"accumulation": 3, "clip": True, "precision": "fp32", "resume": False}
RESUME = {"stop": "second-epoch", "last_step": "whole", "model": "custom"}
MIX = {"stage": 0, "precision": "fp32", "model": "tied"}
MIX |= dict.fromkeys(["clip", "recompute", "resume"], False)
OPERATORS = {"family": "sums", "shards": "uneven", "backward": False}

FAULTS = {
    "result-in-a-copy": Fault(
        "collectives.strided_buffers",
        {"call": "all_reduce", "layout": "transposed", "buffer": "both"},
        *("torch.distributed:all_reduce", into_a_copy),
        "all_reduce of float32 sum with its buffer transposed: element 0",
    ),
    "write-past-the-end": Fault(
        *("collectives.offset_buffers", {}),
        *("torch.distributed:broadcast", past_the_end),
        "broadcast .* offset: .* 1 elements beside the buffer were overwritten",
    ),
    "lost-scatter": Fault(
        *("collectives.gather_scatter", {"dtype": "int32"}),
        *("torch.distributed:scatter", ignored),
        "^scatter of int32: element 0",
    ),
    "lost-objects": Fault(
        *("collectives.objects", {}),
        *("torch.distributed:broadcast_object_list", ignored),
        r"^broadcast_object_list: it is \[None, None\]",
    ),
    "operator-off": Fault(
        *("dtensor.operators", OPERATORS),
        *("torch.distributed.tensor:DTensor.mean", scaled(1.01)),
        "^mean of a dimension: with Replicate of 3x5x7, the result on rank 0 has error",
    ),
    "unstaged-save": Fault(
        *("checkpoint.checkpoint_async", {"layout": "fsdp2", "staging": "default"}),
        *("torch.distributed.checkpoint:async_save", unstaged),
        "async_save: with the first checkpoint, model",
    ),
    "lost-moments": Fault(
        *("checkpoint.checkpoint_state", {"layout": "ddp", "model": "plain", "form": "sharded"}),
        *("torch.distributed.checkpoint.state_dict:set_optimizer_state_dict", ignored),
        "the run that loaded: optimizer",
    ),
    "lost-values": Fault(
        *("checkpoint.checkpoint_values", {"save": "save"}),
        *("torch.distributed.checkpoint:load", ignored),
        "^types: .*\nviews: .*\nshards: .*\nplain values: ",
    ),
    "one-stage-off": Fault(
        *("pipeline.pipeline_schedule", {"pp": 2, "schedule": "looped-bfs", "model": "plain"}),
        *("torch.distributed.pipelining:ScheduleLoopedBFS.step", one_stage_off),
        "update: step 1: .* 1.01 times the right size",
    ),
    "epoch-ignored": Fault(
        *("data.distributed_sampler", {"workers": 0}),
        *("torch.utils.data:DistributedSampler.set_epoch", ignored),
        "^order: two epochs have the same order",
    ),
    "same-share": Fault(
        *("data.accelerate_samples", {"sharing": "default"}),
        "accelerate.data_loader:BatchSamplerShard.__init__",
        lambda real, *args, **options: real(*args, **options | {"process_index": 0}),
        "^samples: with 18 samples .* 9 of 18 samples are never seen",
    ),
    "seed-ignored": Fault(
        *("data.accelerate_order", {"sharing": "default"}),
        *("accelerate.utils:set_seed", lambda real, seed: real(0)),
        "^order: seeds .* give the same order",
    ),
    "one-batch-too-few-skipped": Fault(
        *("data.accelerate_resume", {"sharing": "seedable", "epoch": 2}),
        "accelerate:Accelerator.skip_first_batches",
        lambda real, self, loader, count: real(self, loader, count - 1),
        "^the rest of the epoch: batch 0 after the resume",
    ),
    "padding-kept": Fault(
        *("data.accelerate_metrics", {"sharing": "default"}),
        "accelerate:Accelerator.gather_for_metrics",
        lambda real, self, data: self.gather(data) if hasattr(data, "shape") else real(self, data),
        "^gathered tensors: with 19 samples .* is 24, not 19",
    ),
    "loss-off": Fault(
        *("trainer.trainer", LLAMA),
        *("accelerate:Accelerator.backward", scaled_loss(1.01)),
        "^update: step 1: .* 1.01 times the right size",
    ),
    "unclipped": Fault(
        *("trainer.accelerate", STEPS),
        *("accelerate:Accelerator.clip_grad_norm_", ignored),
        "^step 1: the update of",
    ),
    "random-state-lost": Fault(
        *("trainer.trainer_resume", RESUME),
        *("transformers:Trainer._load_rng_state", ignored),
        "^weights: at the end of the resumed run",
    ),
    "ties-unreduced": Fault(
        *("pipeline.deepspeed_pipeline_mix", MIX),
        "deepspeed.pipe:PipelineModule.get_tied_weights_and_groups",
        lambda real, self: [],
        "update: step 1: the update of 0.weight",
    ),
    "experts-gradient-off": Fault(
        *("moe.moe", {"ep": 2, "stage": 1}),
        *("deepspeed.moe.experts:Experts.forward", scaled_gradient),
        r"^update: step 1: the update of .* times the right size",
    ),
    "wrong-expert": Fault(
        *("moe.moe_routing", {"k": 1, "capacity": "ample"}),
        *("deepspeed.moe.experts:Experts.forward", first_expert_for_all),
        "^routing: with 64 tokens, .* experts that the gate didn't choose",
    ),
    "attention-gradient-off": Fault(
        *("ulysses.ulysses_attention", {"heads": "grouped"}),
        *("deepspeed.sequence.layer:DistributedAttention.forward", scaled_gradient),
        "^attention: .* gradient of",
    ),
    "sequence-loss-off": Fault(
        *("ulysses.ulysses", {"sp": 2, "stage": 1}),
        *("deepspeed:DeepSpeedEngine.backward", scaled_loss(1.01)),
        "^step 1: .* 1.01 times the right size",
    ),
}


def declared(fault):
    file, function = FAULTS[fault].case.split(".")
    return import_suite(str(builtin_suites() / f"{file}.py"))[function]


def plant(fault):
    module, path = fault.place.split(":")
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **options: fault.faulty(real, *a, **options))


@suite(ranks=2, fault=list(FAULTS), needs=lambda fault: declared(fault)[1].needs)
@suite.options(start="reuse")
def planted(rank, fault):
    body, _ = declared(fault)
    fault = FAULTS[fault]
    try:
        with plant(fault):
            body(rank, **fault.parameters)
    except WrongResult as caught:
        assert re.search(fault.message, str(caught)), f"caught for another reason: {caught}"
    else:
        raise AssertionError("the fault was missed")
