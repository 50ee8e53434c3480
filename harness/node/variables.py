"""Every variable that the harness adds to a stack's environment."""

from __future__ import annotations

import importlib.util
import os
import socket
from collections.abc import Mapping

import psutil

from harness.model.orders import Order
from harness.model.vocabulary import Backend

# Flight Recorder's entries: enough to see a stall, and few enough to copy cheaply.
_FLIGHT_ENTRIES = "512"


def inherited() -> dict[str, str]:
    """The actor's environment, less what Ray put there for its own workers."""
    environment = dict(os.environ)
    # Once a worker has started, Ray sets this to the actor's CPUs, which are all its ranks'.
    if "OMP_NUM_THREADS" not in psutil.Process().environ():
        environment.pop("OMP_NUM_THREADS", None)
    if environment.get("PYTHONBREAKPOINT", "").startswith("ray."):
        del environment["PYTHONBREAKPOINT"]
    ray = importlib.util.find_spec("ray")
    if "PYTHONPATH" in environment and ray and ray.origin:
        entries = environment.pop("PYTHONPATH").split(os.pathsep)
        inside = os.path.dirname(ray.origin) + os.sep
        if kept := [entry for entry in entries if entry and not entry.startswith(inside)]:
            environment["PYTHONPATH"] = os.pathsep.join(kept)
    return environment


def stack_defaults(present: Mapping[str, str], backend: Backend, address: str) -> dict[str, str]:
    """What a stack's processes get, unless the site or the stack has set it."""
    defaults = {
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        # Otherwise an import that asks whether there is a GPU makes the server unsafe to fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    defaults |= flight_defaults(present, backend == Backend.NCCL)
    if backend == Backend.NCCL:
        defaults["NCCL_DEBUG"] = "INFO"
    else:
        defaults["DS_ACCELERATOR"] = "cpu"
    if interface := interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    return {name: value for name, value in defaults.items() if name not in present}


def flight_defaults(present: Mapping[str, str], nccl: bool) -> dict[str, str]:
    names = ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"]
    return {} if present.keys() & names else dict.fromkeys(names[: 1 + nccl], _FLIGHT_ENTRIES)


def interface_of(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(candidate.address == address for candidate in addresses):
            return name
    return None


def node_variables(order: Order) -> dict[str, str]:
    """Every rank on a node sees all of the case's GPUs there, as under torchrun."""
    gpus = order.gpus
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus))}


def rank_variables(order: Order, local_rank: int) -> dict[str, str]:
    """What torchrun would set."""
    rank = order.first_rank + local_rank
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": order.case.ranks,
        "LOCAL_WORLD_SIZE": len(order.gpus),
        "GROUP_RANK": order.node_index,
        "GROUP_WORLD_SIZE": len(order.layout),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": order.case.ranks,
        "MASTER_ADDR": order.master_address,
        "MASTER_PORT": order.master_port,
        "TORCHELASTIC_RUN_ID": order.key,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}


def shares_gpus(layout: list[list[str]]) -> bool:
    return any(gpus[0] and len(set(gpus)) < len(gpus) for gpus in layout)


def sharing_variables(order: Order, local_rank: int) -> dict[str, str]:
    """NCCL allows two ranks on one GPU only if it believes that they are on different hosts."""
    if order.backend != Backend.NCCL or not shares_gpus(order.layout):
        return {}
    gpus = order.gpus
    variables = {
        "NCCL_HOSTID": f"{socket.gethostname()}-{order.key}-{local_rank}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
        # DeepSpeed and most scripts take LOCAL_RANK for the device's index.
        "LOCAL_RANK": str(list(dict.fromkeys(gpus)).index(gpus[local_rank])),
    }
    if len(order.layout) == 1:
        variables["NCCL_SOCKET_IFNAME"] = "lo"
    return variables
