"""DeepSpeed: a bf16 pipeline without ZeRO can't load its own checkpoint."""

from common import engine_for, network, run, start_deepspeed, torch


def body(rank):
    module = start_deepspeed().PipelineModule(list(network()), 2)
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    engine = engine_for(module, optimizer, bf16={"enabled": True})
    engine.save_checkpoint("checkpoint")
    engine.load_checkpoint("checkpoint")


run(body, raises="KeyError: 0")
