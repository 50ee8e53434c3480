"""In the step at which the loss scale doubles, ZeRO divides the gradients by the new scale."""

from common import (
    WORLD,
    batch,
    engine_for,
    expect,
    flat,
    mean_gradient,
    network,
    run,
    start_deepspeed,
    torch,
    train,
)


def body(rank):
    start_deepspeed().get_accelerator().is_fp16_supported = lambda: True
    model, plain = network(), network()
    scaling = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = engine_for(model, optimizer, fp16=scaling, zero_optimization={"stage": 2})
    for step in range(3):
        plain.load_state_dict(model.state_dict())
        expected = mean_gradient(plain, [batch(r, step) for r in range(WORLD)])
        before = flat(model.parameters())
        train(engine, rank, [step], torch.float16)
        expect(
            f"SGD's update {step + 1}",
            before - flat(model.parameters()),
            expected,
            0.08,
        )


run(body)
