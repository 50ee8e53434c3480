"""What a user's own launch line is given, so that it finds its stack, its nodes and our hooks."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

from harness.model.orders import Order
from harness.paths import PACKAGE
from harness.rank.attach import DIRECTORY_VARIABLE, GIVEN_VARIABLE, launched_as

# What each program is, to an interpreter.
_PROGRAMS = {
    "python": [],
    "python3": [],
    "torchrun": ["-m", "torch.distributed.run"],
    "accelerate": ["-m", "accelerate.commands.accelerate_cli"],
    "deepspeed": ["-m", "deepspeed.launcher.runner"],
}


def attaching(directory: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """With these, every Python under the command reports to `directory` if it is a rank."""
    path = [str(PACKAGE / "rank" / "site"), environment.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        DIRECTORY_VARIABLE: str(directory),
        GIVEN_VARIABLE: launched_as(environment),
    }


def place_variables(order: Order) -> dict[str, str]:
    """Where this node stands among the command's nodes."""
    variables = {
        "NNODES": len(order.layout),
        "NODE_RANK": order.node_index,
        "NPROC_PER_NODE": len(order.gpus),
        "MASTER_ADDR": order.master_address,
        "MASTER_PORT": order.master_port,
    }
    # torchrun takes these for the flags that it isn't given.
    defaults = {f"PET_{name}": value for name, value in variables.items()}
    if not order.case.sized:
        del defaults["PET_NPROC_PER_NODE"]
    return {name: str(value) for name, value in (variables | defaults).items()}


def filled_in(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """As with `--node_rank '$NODE_RANK'`. A word with a space may be a shell's own to expand."""
    return [
        word if " " in word or "$$" in word else Template(word).safe_substitute(variables)
        for word in words
    ]


def stack_path(python: str, directory: Path, environment: Mapping[str, str]) -> str:
    """A PATH on which no launcher of another Python stands in for one that the stack lacks."""
    (folder := directory / "bin").mkdir()
    for name, arguments in _PROGRAMS.items():
        own = Path(python).with_name(name)
        if not own.exists() or not (arguments or own.samefile(python)):
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([python, *arguments])} "$@"\n')
            (folder / name).chmod(0o755)
    return os.pathsep.join([str(folder), environment.get("PATH", os.defpath)])
