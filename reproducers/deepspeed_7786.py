"""DeepSpeed#7786: in bf16 at stage 0, a checkpoint lacks the optimizer's state."""

from common import Bug, engine_for, network, run, torch, train


def body(rank):
    def start():
        model = network()
        return engine_for(model, torch.optim.Adam(model.parameters()), bf16={"enabled": True})

    engine = start()
    train(engine, rank, range(2), torch.bfloat16)
    engine.save_checkpoint("saved")
    resumed = start()
    resumed.load_checkpoint("saved")
    saved, loaded = (
        [int(state["step"]) for state in e.optimizer.state.values()] for e in (engine, resumed)
    )
    if loaded != saved:
        raise Bug(f"Adam's step counts were {saved}, and are {loaded} after a resume")


run(body)
