"""accelerate#3459: on several ranks, the order of shuffled data does not depend on the seed."""

from common import Bug, run, torch


def body(rank):
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2

    def order(seed):
        set_seed(seed)
        loader = torch.utils.data.DataLoader(range(64), batch_size=4, shuffle=True)
        return torch.cat(list(accelerator.prepare(loader))).tolist()

    if order(1) == order(2):
        raise Bug("seeds 1 and 2 give the same order of data")


run(body)
