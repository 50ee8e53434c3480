"""accelerate: gather_for_metrics loses results when a batch sampler drops its last batch."""

from common import Bug, run, torch


def body(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    batches = torch.utils.data.BatchSampler(range(9), 2, drop_last=True)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(9), batch_sampler=batches))
    results = [n for batch in loader for n in accelerator.gather_for_metrics(batch).tolist()]
    if results != list(range(8)):
        raise Bug(f"eight samples gave the results {results}")


run(body)
