"""accelerate#3556: on several ranks, a prepared loader's set_epoch does not reach its sampler."""

from common import Bug, run, torch


def body(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    sampler = torch.utils.data.DistributedSampler(range(64), num_replicas=1, rank=0)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(64), 4, sampler=sampler))

    def order(epoch):
        loader.set_epoch(epoch)
        return torch.cat(list(loader)).tolist()

    if order(0) == order(1):
        raise Bug("epochs 0 and 1 have the same order of data")


run(body)
