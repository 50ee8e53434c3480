"""Distributed checkpoints: across layouts, in the background, and of awkward models and values."""

from __future__ import annotations

import copy
import itertools
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness import Rank, suite
from harness.training import (
    Trainer,
    Training,
    require_torch,
    shard_blocks,
    share_files,
    split_blocks,
)
from harness.training.features import require_fsdp2
from harness.training.sequential import KINDS, new_batch, new_layers, token_loss
from harness.training.states import check_same_state, copy_of_state
from harness.training.variations import Variations

LAYOUTS = ["ddp", "fsdp2", "hsdp", "tp"]


def is_possible(ranks: int, saved: str, loaded: str) -> bool:
    layouts = {saved, loaded}
    if "hsdp" in layouts and ranks < 4:
        return False
    return saved != loaded and (ranks % 2 == 0 or not layouts & {"hsdp", "tp"})


@suite(ranks=[2, 4, "node", "all"], saved=["fsdp2", "tp"], loaded=LAYOUTS)
@suite.options(where=is_possible, quick={"loaded": ["fsdp2", "tp"]}, bench={"ranks": []})
def checkpoint(rank: Rank, saved: str, loaded: str) -> None:
    """Weights come back bit for bit, and training goes on with the optimizer's state."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    job = Training(rank)
    first = lay_out(job, saved)
    job.check(first, steps=2)

    rank.phase("save")
    directory = rank.scratch / "checkpoint"
    dcp.save(state_of(first), checkpoint_id=directory)
    share_files(rank, directory)

    rank.phase("load")
    second = lay_out(job, loaded)
    state = state_of(second)
    dcp.load(state, checkpoint_id=directory)
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    job.check_restored(second)
    job.run(second, steps=2)


def state_of(trainer: Trainer) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(trainer.model, trainer.optimizer)
    return {"model": model, "optimizer": optimizer}


def lay_out(job: Training, layout: str) -> Trainer:
    rank, network = job.rank, job.model()
    job.split_data(None)
    if layout == "ddp":
        network = nn.parallel.DistributedDataParallel(network)
    elif layout == "fsdp2":
        shard_blocks(job, network, rank.mesh(shard=-1))
    elif layout == "hsdp":
        shard_blocks(job, network, rank.mesh(replicate=2, shard=-1))
    elif layout == "tp":
        mesh = rank.mesh(dp=-1, tp=2)
        job.split_data(mesh["dp"].get_group())
        split_blocks(network, mesh["tp"], sequence_parallel=True)
        shard_blocks(job, network, mesh["dp"])
    else:
        raise ValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    return Trainer(network, job.optimizer(network))


class Run:
    """A small model in training, and its state as torch's tutorial saves it."""

    def __init__(self, rank: Rank, layout: str, kind: str, seed: int) -> None:
        self.rank = rank
        layers: Any = new_layers(kind, seed).to(rank.device)
        self.model, self.steps = layers, torch.tensor(0, device=rank.device)
        layers.register_buffer("steps", self.steps)
        if layout == "ddp":
            self.model = nn.parallel.DistributedDataParallel(
                self.model, find_unused_parameters=kind == "unused"
            )
        else:
            require_fsdp2(rank)
            from torch.distributed.fsdp import fully_shard

            mesh = rank.mesh(shard=-1)
            for module in (*layers[1:-1], layers):
                fully_shard(module, mesh=mesh)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim > 1]},
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
        ]
        if kind == "frozen":  # As when a script gives those layers a rate of their own.
            groups.append({"params": [], "lr": 0.001})
        self.optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3, weight_decay=0.1)

    def train(self, steps: int) -> Run:
        for _ in range(steps):
            self.steps += 1
            tokens, targets = new_batch(self.rank, int(self.steps), self.rank.index)
            token_loss(self.model(tokens), targets).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.optimizer.param_groups[0]["lr"] *= 0.9
        return self

    def state(self, **options: Any) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

        parts = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return dict(zip(("model", "optimizer"), parts, strict=True))

    def restore(self, state: dict[str, Any], **options: Any) -> None:
        from torch.distributed.checkpoint import state_dict as states

        chosen = states.StateDictOptions(**options)
        states.set_model_state_dict(self.model, state["model"], options=chosen)
        states.set_optimizer_state_dict(
            self.model, self.optimizer, optim_state_dict=state["optimizer"], options=chosen
        )

    def held(self) -> dict[str, Any]:
        """A copy of all that it holds, read without the functions under test."""
        optimizer = self.optimizer.state_dict()
        return copy_of_state({"model": self.model.state_dict(), "optimizer": optimizer})


@suite(ranks=[2, 3, "all"], layout=["ddp", "fsdp2"], staging=["default", "writer"])
@suite.options(sample=True, quick={"ranks": [2]}, bench={"ranks": []})
def checkpoint_async(rank: Rank, layout: str, staging: str) -> None:
    """`async_save` writes the state that it was given, though training goes on meanwhile."""
    require_torch(rank, "async_save", "2.4")
    import torch.distributed.checkpoint as dcp

    trained_on = threading.Event()

    class Slow(dcp.DefaultSavePlanner):
        """Holds the write back, so that training wins the race every time."""

        def create_local_plan(self) -> Any:
            trained_on.wait()
            return super().create_local_plan()

    # The background thread talks on the CPU, and in a group that training doesn't use.
    background = dist.new_group(backend="gloo")
    run, saved = Run(rank, layout, "plain", rank.seed).train(1), {}
    writer = dcp.FileSystemWriter(rank.scratch) if staging == "writer" else None
    for name in ("first", "second"):
        state = run.state()
        state["position"] = {"epoch": 0, "seen": [int(run.steps)]}
        saved[name] = copy_of_state(state)
        trained_on.clear()
        with rank.phase("async_save"):
            saving: Any = dcp.async_save(
                state,
                checkpoint_id=rank.scratch / name,
                planner=Slow(),
                process_group=background,
                storage_writer=writer,
            )
        try:
            run.train(1)
            state["position"]["seen"][0] = -1
        finally:
            trained_on.set()
        with rank.phase("write"):
            saving.result()
        share_files(rank, rank.scratch / name)

    with Variations(rank) as variations:
        for name, expected in saved.items():
            with variations.attempt("async_save", f"the {name} checkpoint"):
                state = Run(rank, layout, "plain", rank.seed + 1).state()
                state["position"] = {"epoch": -1, "seen": [-1]}
                dcp.load(state, checkpoint_id=rank.scratch / name)
                check_same_state(rank, copy_of_state(state), expected)


#: The forms that a state can take, as arguments of StateDictOptions.
FORMS: dict[str, dict[str, bool]] = {
    "sharded": {},
    "flat": {"flatten_optimizer_state_dict": True},
    "full": {"full_state_dict": True},
    "rank-0": {"full_state_dict": True, "cpu_offload": True},
}


@suite(ranks=[2, 3], layout=["ddp", "fsdp2"], model=KINDS, form=list(FORMS))
@suite.options(
    where=lambda ranks, layout, model: ranks == 2 or (layout, model) == ("fsdp2", "plain"),
    quick={"ranks": [2], "layout": ["fsdp2"]},
    bench={"ranks": []},
)
def checkpoint_state(rank: Rank, layout: str, model: str, form: str) -> None:
    """Every form of a state brings back weights, buffers, moments and learning rates."""
    require_torch(rank, "StateDictOptions' forms", "2.4")
    import torch.distributed.checkpoint as dcp

    # An unused parameter has no moments to save, which torch must be told to allow.
    options, partial = FORMS[form], model == "unused"
    first, second = (
        Run(rank, layout, model, rank.seed).train(2),
        Run(rank, layout, model, rank.seed + 1),
    )
    expected = first.held()
    rank.phase("save")
    state = first.state(**options)
    if "full_state_dict" in options:
        state = copy.deepcopy(state)  # As if by torch.save and torch.load.
        options = {"full_state_dict": True, "broadcast_from_rank0": form == "rank-0"}
    else:
        dcp.save(state, checkpoint_id=rank.scratch / "checkpoint")
        share_files(rank, rank.scratch / "checkpoint")
        rank.phase("load")
        state = second.state(**options)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
        dcp.load(state, checkpoint_id=rank.scratch / "checkpoint", planner=planner)
    rank.phase("load")
    second.restore(state, **options, strict=not partial)

    with Variations(rank) as variations:
        with variations.attempt("the run that saved"):
            check_same_state(rank, first.held(), expected)
        with variations.attempt("the run that loaded"):
            held = {name: v for name, v in second.held().items() if name in expected or not partial}
            check_same_state(rank, held, expected)
        with variations.attempt("the next step"):
            ends = [copy_of_state(run.train(1).model.state_dict()) for run in (second, first)]
            check_same_state(rank, ends[0], ends[1], tolerance=1e-5)


@suite(ranks=2)
@suite.options(quick={"ranks": []}, bench={"ranks": []})
def checkpoint_untrained(rank: Rank) -> None:
    """Taking a checkpoint before the first step doesn't change the training."""
    saved, untouched = (Run(rank, "ddp", "plain", rank.seed) for _ in range(2))
    saved.state()
    check_same_state(rank, saved.train(1).held(), untouched.train(1).held(), tolerance=1e-5)


@suite(ranks=[2, 3, 4], save=["save", "async_save"])
@suite.options(quick={"ranks": [2], "save": ["save"]}, bench={"ranks": []})
def checkpoint_values(rank: Rank, save: str) -> None:
    """Any tensor comes back, in any other placement, and so do plain values."""
    require_torch(rank, "DTensor's public interface", "2.5")
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = rank.mesh(dp=2, tp=2) if rank.world_size == 4 else rank.mesh(dp=-1)
    layouts = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=mesh.ndim))

    def values(start: int, placed: int) -> dict[str, dict[str, Any]]:
        full = torch.arange(start, start + 35.0, device=rank.device).view(5, 7)
        types = [torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.complex64]
        return {
            "types": {str(dtype): full.to(dtype) for dtype in types} | {"bool": full % 3 == 0},
            "views": {
                "transposed": full.clone().T,
                "strided": full.clone()[:, ::2],
                "offset": full.clone()[2:],
                "scalar": full.clone()[1, 1],
                "empty": full[:0],
            },
            "shards": {
                # One row leaves most ranks with nothing.
                f"{rows} rows from {pair[0]} to {pair[1]}": distribute_tensor(
                    full[:rows].clone(), mesh, pair[placed]
                )
                for rows in (5, 1)
                for pair in itertools.product(layouts, repeat=2)
            },
            "plain values": {
                "step": start,
                "text": str(start),
                "nested": [{"a": start}, [full + 1]],
            },
        }

    group = dist.new_group(backend="gloo") if save == "async_save" else None
    saved, loaded, expected = values(1, 0), values(101, 1), values(1, 1)
    with Variations(rank) as variations:
        for kind, state in saved.items():
            with variations.attempt(kind):
                directory = rank.scratch / kind
                result = getattr(dcp, save)(state, checkpoint_id=directory, process_group=group)
                if save == "async_save":
                    result.result()
                share_files(rank, directory)
                dcp.load(loaded[kind], checkpoint_id=directory)
                check_same_state(rank, copy_of_state(loaded[kind]), copy_of_state(expected[kind]))
