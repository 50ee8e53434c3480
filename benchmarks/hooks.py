"""What the hooks in a user's job cost, and whether they stay bounded.

    python benchmarks/hooks.py [--pairs 40] [--steps 1000000]

The cost is the CPU time of a transformer's step on one thread, in two processes, with and without
the hooks, that take turns step by step. It is also given as the time inside the hooks alone, which
a busy machine disturbs less.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from _common import show
from torch import nn

from harness.model.learning import Hooks
from harness.rank.hooks import install
from harness.rank.hooks.guard import Guard
from harness.rank.hooks.saved import LEARNING_FILE, read_learning

FORK = multiprocessing.get_context("fork")


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    blocks = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(256, 128), blocks, nn.Linear(128, 256))


def time_hooks(spent):
    """Add up the CPU time of the outermost calls into the hooks."""
    safe, depth = Guard.safe, [0]

    def timed(guard, function, part):
        call = safe(guard, function, part)

        def timing(*args, **kwargs):
            depth[0] += 1
            start = time.thread_time() if depth[0] == 1 else 0
            result = call(*args, **kwargs)
            depth[0] -= 1
            if start:
                spent[0] += time.thread_time() - start
            return result

        return call if function.__name__ == "sample" else timing  # A thread, which never returns.

    Guard.safe = timed


def stepper(pipe, hooks, inside, batch):
    directory, spent = Path(tempfile.mkdtemp()), [0.0]
    if hooks:
        if inside:
            time_hooks(spent)
        install(directory, hooks)
    # The hooks do most for a rank that has others. These are imaginary, and never waited for.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    torch.manual_seed(0)
    model = transformer()
    optimizer = torch.optim.AdamW(model.parameters())
    while pipe.recv():
        start, before = time.process_time(), spent[0]
        tokens = torch.randint(256, (batch, 64))
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((time.process_time() - start, spent[0] - before))
    pipe.send(hooks and read_learning(directory).errors)


def cost(pairs, batch):
    kinds = {"none": (None, False)}
    for name, hooks in (("default", Hooks()), ("--diverge", Hooks(diverge=True))):
        kinds |= {name: (hooks, False), f"inside {name}": (hooks, True)}
    pipes, times = {}, {name: [] for name in kinds}
    for name, kind in kinds.items():
        pipes[name], theirs = FORK.Pipe()
        FORK.Process(target=stepper, args=(theirs, *kind, batch)).start()
    for _ in range(8 + pairs):
        for name, pipe in pipes.items():
            pipe.send(True)
            times[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
        assert not pipe.recv(), "a hook failed"
    plain = [step for step, _ in times["none"][8:]]
    for name, goal in (("default", 0.02), ("--diverge", 0.25)):
        ratios = [step / base - 1 for (step, _), base in zip(times[name][8:], plain, strict=True)]
        share = statistics.median(ratios)
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        inside = statistics.fmean(spent for _, spent in times[f"inside {name}"][8:])
        figure = f"{share:+.1%} ± {error:.1%}; {inside * 1000:.2f} ms inside the hooks"
        what = f"{name}, on a step of {statistics.median(plain) * 1000:.0f} ms"
        show(what, figure, f"under {goal:.0%}", share < goal)


def bounded(steps, hooks):
    directory = Path(tempfile.mkdtemp())
    install(directory, hooks)
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch, marks = torch.ones(1, 2), []
    for step in range(1, steps + 1):
        model(batch).backward()
        optimizer.step()
        if step in (steps // 4, steps):
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            marks.append((memory, (directory / LEARNING_FILE).stat().st_size / 1024))
    assert not read_learning(directory).errors
    (memory, size), (final_memory, final_size) = marks
    figure = f"memory {final_memory - memory:+.1f} MiB; file {size:.0f} to {final_size:.0f} KiB"
    what = f"{'--diverge' if hooks.diverge else 'default'}, from step {steps // 4:,} to {steps:,}"
    show(what, figure, "bounded", final_memory - memory < 20 and final_size < 2 * size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--batch", type=int, default=16, help="choose it for a step of 100 ms")
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.pairs:
        cost(options.pairs, options.batch)
    for hooks in (Hooks(), Hooks(diverge=True)) if options.steps else ():
        process = FORK.Process(target=bounded, args=(options.steps, hooks))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
