"""DeepSpeed#7967: ZeRO-2 with an offloaded optimizer drops accumulated microbatches."""

from common import check_sgd_step, run


def body(rank):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    check_sgd_step(rank, gradient_accumulation_steps=4, zero_optimization=zero)


run(body)
