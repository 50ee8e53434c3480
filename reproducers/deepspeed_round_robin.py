"""With round_robin_gradients, safe_get_full_fp32_param and safe_get_full_grad read other slices."""

from common import engine_for, expect, flat, network, run, torch


def body(rank):
    from deepspeed.utils import safe_get_full_fp32_param

    model = network()
    expected = flat(model.parameters())
    zero = {"stage": 2, "round_robin_gradients": True}
    engine_for(model, torch.optim.AdamW(model.parameters()), zero_optimization=zero)
    read = flat(map(safe_get_full_fp32_param, model.parameters()))
    expect("what safe_get_full_fp32_param reads", read, expected)


run(body)
