"""DeepSpeed#7837: bf16 at stage 0 divides by a loss scale that it never applied."""

from common import check_sgd_step, run, torch


def body(rank):
    check_sgd_step(rank, torch.bfloat16, bf16={"enabled": True}, zero_optimization={"stage": 0})


run(body)
