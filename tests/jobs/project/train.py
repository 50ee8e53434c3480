"""A DDP job. Each argument plants something; `spawn` makes it start its own ranks."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.file_baton import FileBaton

PLANTED = set(sys.argv[1:])


def chatter():
    while True:
        print("monitor: all is well at", time.time(), flush=True)
        time.sleep(0.5)


def hold(rank):
    """Until a test makes the file."""
    Path(f"holding-{rank}").touch()
    while not os.path.exists("go"):
        if "polling" in PLANTED:
            print("waiting for the data", flush=True)
        time.sleep(0.3)  # held here


def train(rank):
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    if rank == 1 and "early" in PLANTED:
        hold(rank)
    place = {"rank": rank, "world_size": 2} if "spawn" in PLANTED else {}
    dist.init_process_group("nccl" if cuda else "gloo", **place)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    torch.manual_seed(rank)
    if "chatty" in PLANTED:
        threading.Thread(target=chatter, daemon=True).start()
    for step in range(1, 31):
        inputs = torch.randn(16, 8)
        if rank == 1 and step == 3:
            if "hold" in PLANTED:
                hold(rank)
            if "lock" in PLANTED:
                Path("lock").touch()
                FileBaton("lock").wait()
            if "raise" in PLANTED and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
                raise KeyError("no such sample")
            if "nan" in PLANTED:
                inputs[0, 0] = float("nan")
        error = model(inputs.to(device)) - inputs.sum(1, keepdim=True).to(device)
        loss = (error * error).mean()
        optimizer.zero_grad()
        if not ("skip" in PLANTED and rank == 1 and step == 3):
            loss.backward()
        optimizer.step()
        if "barrier" in PLANTED:
            dist.barrier()
        if rank == 0:
            print(f"step {step} rate {step / 10} {os.environ.get('NOTE', '')}", flush=True)
        time.sleep(0.25 if "slowly" in PLANTED else 0)
    dist.destroy_process_group()


if __name__ == "__main__" and "spawn" in PLANTED:
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
elif __name__ == "__main__":
    train(int(os.environ["RANK"]))
