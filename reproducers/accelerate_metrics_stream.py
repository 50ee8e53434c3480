"""accelerate: gather_for_metrics keeps the padding of a sharded IterableDataset."""

from common import Bug, run, torch


def body(rank):
    from accelerate import Accelerator, DataLoaderConfiguration

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

        def __len__(self):
            return 5

    options = DataLoaderConfiguration(dispatch_batches=False)
    accelerator = Accelerator(cpu=True, dataloader_config=options)
    loader = accelerator.prepare(torch.utils.data.DataLoader(Stream(), 2))
    results = [n for batch in loader for n in accelerator.gather_for_metrics(batch).tolist()]
    if results != list(range(5)):
        raise Bug(f"five samples gave the results {results}")


run(body)
