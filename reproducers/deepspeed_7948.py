"""DeepSpeed#7948: the ZeRO-1 and 2 flat buffer stays in the autograd graph, so step() raises."""

from common import check_sgd_step, run


def body(rank):
    check_sgd_step(rank, zero_optimization={"stage": 2})


run(body, raises="is a view and is being modified inplace")
