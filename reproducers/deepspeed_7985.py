"""DeepSpeed#7985: bf16 ZeRO-1 with fp32 accumulation leaves the last microbatch unreduced."""

from common import check_sgd_step, run, torch


def body(rank):
    check_sgd_step(
        rank,
        torch.bfloat16,
        gradient_accumulation_steps=2,
        bf16={"enabled": True, "immediate_grad_update": False},
        data_types={"grad_accum_dtype": "fp32"},
        zero_optimization={"stage": 1},
    )


run(body)
