"""DeepSpeed#7986: top-k gating drops tokens with a negative logit, though their expert has room."""

from common import Bug, run, start_deepspeed, torch


def body(rank):
    start_deepspeed()
    from deepspeed.moe.sharded_moe import topkgating

    # Each of 8 experts is chosen by 3 of 8 tokens, and has room for 3.
    logits = torch.stack([-torch.arange(1.0, 9.0).roll(token) for token in range(8)])
    dispatched = topkgating(logits, k=3, capacity_factor=1.0, min_capacity=1)[2]
    if dispatched.sum() != 24:
        raise Bug(f"{int(dispatched.sum())} of 24 choices reach their expert")


run(body)
