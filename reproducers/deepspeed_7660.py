"""DeepSpeed#7660: ZeRO-2 raises on a gradient larger than its bucket, sent in another type."""

from common import check_sgd_step, run, torch


def body(rank):
    zero = {"stage": 2, "reduce_bucket_size": 100}
    check_sgd_step(
        rank,
        torch.bfloat16,
        bf16={"enabled": True},
        communication_data_type="fp32",
        zero_optimization=zero,
    )


run(body, raises="exceeds dimension size")
