"""At stage 1, zero_to_fp32 leaves frozen parameters out."""

from common import Bug, engine_for, network, run, torch


def body(rank):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[2].parameters())
    engine_for(model, optimizer, zero_optimization={"stage": 1}).save_checkpoint("saved")
    exported = get_fp32_state_dict_from_zero_checkpoint("saved")
    if missing := sorted(model.state_dict().keys() - exported.keys()):
        raise Bug(f"the exported model lacks {missing}")


run(body)
