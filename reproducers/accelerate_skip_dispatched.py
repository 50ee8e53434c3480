"""accelerate: skip_first_batches skips too few batches of a dispatched loader."""

from common import Bug, run, torch


def body(rank):
    from accelerate import Accelerator, DataLoaderConfiguration

    options = DataLoaderConfiguration(dispatch_batches=True)
    accelerator = Accelerator(cpu=True, dataloader_config=options)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(8)))
    whole = [int(batch) for batch in loader]
    rest = [int(batch) for batch in accelerator.skip_first_batches(loader, 2)]
    if rest != whole[2:]:
        raise Bug(f"after two batches of {whole} come {rest}")


run(body)
