"""DeepSpeed#8393: in fp16 at stage 0, gradients are divided by a scale that the loss never got."""

from common import check_sgd_step, run, start_deepspeed, torch


def body(rank):
    start_deepspeed().get_accelerator().is_fp16_supported = lambda: True
    check_sgd_step(rank, torch.float16, fp16={"enabled": True, "initial_scale_power": 8})


run(body)
