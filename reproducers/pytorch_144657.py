"""pytorch#144657: async_save does not copy CPU tensors, so later updates reach the checkpoint."""

import threading

import torch.distributed.checkpoint as dcp
from common import dist, expect, run, torch


class SlowDisk(dcp.FileSystemWriter):
    """Writes only after training has gone on, so that the race always ends one way."""

    ready = threading.Event()

    def write_data(self, plan, planner):
        self.ready.wait()
        return super().write_data(plan, planner)


def body(rank):
    weight = torch.ones(4)
    saving = dcp.async_save({"weight": weight}, storage_writer=SlowDisk("checkpoint"))
    weight += 1
    SlowDisk.ready.set()
    saving.result()
    dist.barrier()
    loaded = {"weight": torch.zeros(4)}
    dcp.load(loaded, checkpoint_id="checkpoint")
    expect("the saved weight", loaded["weight"], torch.ones(4))


run(body)
