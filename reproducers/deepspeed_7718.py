"""DeepSpeed#7718: ZeRO-2 loses gradients when microbatches are accumulated."""

from common import check_sgd_step, run


def body(rank):
    check_sgd_step(rank, gradient_accumulation_steps=4, zero_optimization={"stage": 2})


run(body)
