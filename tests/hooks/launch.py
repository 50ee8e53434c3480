"""Runs many variants of job.py under the hooks, for one import of torch and DeepSpeed.

    python launch.py FOLDER

It reads a variant, [RANKS:]WORDS, from each line of its input, and repeats the line when done.
Each rank is a forked process, and leaves its files in FOLDER/WORDS/RANK.
"""

import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}

import gc

import job
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

from harness.model.learning import Hooks
from harness.rank.hooks import install, tensors


def run_rank(folder, words, rank, ranks):
    signal.alarm(120)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    (directory := folder / str(rank)).mkdir(parents=True)
    log = os.open(directory / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    steps = 5 if "five" in words else None
    metrics = {"printed": r"loss (\S+)"} if "printed" in words else {}
    if "unseeded" in words:  # as in a process that is not a fork
        torch.default_generator.seed()
    if "broken" in words:
        tensors.checksum = tensors.norms = lambda _: 1 / 0
    if "unhooked" not in words:
        install(directory, Hooks(steps, metrics, "diverge" in words))
    if torch.backends.cuda.is_built():
        forbid_waiting()
    status = 0
    try:
        job.main(words, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    except SystemExit as request:
        status = request.code
    except BaseException:
        traceback.print_exc()
        status = 1
    (directory / "status").write_text(str(status))
    os._exit(status)


def forbid_waiting():
    """Make each way of waiting for a GPU an error in the hooks, which they then report."""

    def forbid(owner, name):
        original = getattr(owner, name)

        def checked(*args, **kwargs):
            ours = "/rank/hooks/" in sys._getframe(1).f_code.co_filename
            on_gpu = owner is not torch.Tensor or args[0].is_cuda
            assert not (ours and on_gpu and not kwargs.get("non_blocking")), f"waited in {name}"
            return original(*args, **kwargs)

        setattr(owner, name, checked)

    torch.cuda.set_sync_debug_mode("warn")
    warnings.filterwarnings("error", ".*synchronizing", module="harness.rank.hooks")
    for name in ("item", "tolist", "cpu", "to", "__float__", "__int__", "__bool__"):
        forbid(torch.Tensor, name)
    for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
        forbid(owner, "synchronize")


def main():
    while variant := sys.stdin.readline().strip():
        # With CUDA torch, that import starts CUDA, which no fork survives.
        if "zero" in variant and not torch.backends.cuda.is_built():
            import deepspeed.runtime.engine  # noqa: F401
        gc.freeze()
        ranks, _, words = variant.rpartition(":")
        folder, children = Path(sys.argv[1], variant.replace(":", "-")), []
        for rank in range(int(ranks or 2)):
            if not (pid := os.fork()):
                run_rank(folder, words, rank, int(ranks or 2))
            children.append(pid)
        for pid in children:
            os.waitpid(pid, 0)
        print(variant, flush=True)


main()
