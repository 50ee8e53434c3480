"""Loading a universal checkpoint leaves frozen parameters as they were."""

from argparse import Namespace

from common import dist, engine_for, expect, flat, network, run, torch, train


def body(rank):
    from deepspeed.checkpoint import ds_to_universal

    def start(model, **config):
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model[2].parameters())
        return engine_for(model, optimizer, zero_optimization={"stage": 2}, **config)

    saved, other = network(), network()
    for parameter in other.parameters():
        parameter.data.neg_()
    engine = start(saved)
    train(engine, rank, [0])
    engine.save_checkpoint(".", "saved")
    if rank == 0:
        folders = {"input_folder": "./saved", "output_folder": "./universal"}
        workers = {"num_extract_workers": 1, "num_merge_workers": 1}
        switches = {
            "keep_temp_folder": False,
            "strict": True,
            "inject_missing_state": True,
        }
        ds_to_universal.main(Namespace(**folders, **workers, **switches))
    dist.barrier()
    start(other, checkpoint={"load_universal": True}).load_checkpoint(".", "universal")
    expect("the loaded model", flat(other.parameters()), flat(saved.parameters()))


run(body)
