"""Finds a job's models under their wrappers: names, parameters, and which ranks share them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from zlib import crc32

import torch.distributed as dist
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

_MOST_MODELS = 16
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}


@dataclass(frozen=True)
class Copies:
    """The ranks that hold what this rank holds of a parameter."""

    group: str = ""  # empty: no library says
    exact: bool = False


@dataclass(frozen=True)
class Held:
    module: str
    name: str
    parameter: Any
    copies: Copies | None  # None for a shard that only this rank has


class Models:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by a module's id, as named_modules() gives them
        self.data_group = ""
        self.flat_shards = 1  # of FSDP1, whose shards look like whole tensors
        self._parents = WeakIdKeyDictionary()
        self._modules: dict[int, tuple[weakref.ref[Module], Copies | None]] = {}
        self._replicated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._count = 0

    def adopt(self, parent: Module, _name: str, child: Module | None) -> None:
        """A job may call a part of a model, and never the model."""
        if child is not None and self._parent(child) is None:
            self._parents[child] = weakref.ref(parent)

    def add(self, module: Module) -> bool:
        """Take in the model that it belongs to. False if that is no model to train."""
        lineage = [module]
        while (parent := self._parent(lineage[-1])) is not None and len(lineage) < 64:
            if not any(child is lineage[-1] for child in parent._modules.values()):
                break
            lineage.append(parent)
        top = lineage[-1]
        if self._count == _MOST_MODELS or next(top.parameters(), None) is None:
            return False
        fresh = any(id(item) not in self.names for item in top.modules() if item._parameters)
        self._count += fresh
        self._walk(top, f"model{self._count}" if fresh and self._count > 1 else "", Copies(), set())
        return True

    def parameters(self) -> list[Held]:
        """As they are now, since FSDP swaps them."""
        held: dict[int, Held] = {}
        for key, (reference, copies) in list(self._modules.items()):
            module, owner = reference(), self.names.get(key, "")
            for name, parameter in module._parameters.items() if module is not None else ():
                if parameter is not None and id(parameter) not in held:
                    path = _joined(owner, name)
                    held[id(parameter)] = Held(owner, path, parameter, _of(parameter, copies))
        return list(held.values())

    def uneven(self) -> bool:
        """Under DDP's join, ranks take different numbers of steps."""
        return any(wrapper._join_config.enable for wrapper in self._replicated)

    def _parent(self, module: Module) -> Module | None:
        reference = self._parents.get(module)
        return reference and reference()

    def _walk(self, module: Any, name: str, copies: Copies | None, seen: set[int]) -> None:
        if (key := id(module)) in seen:
            return
        seen.add(key)
        kinds = {kind.__name__ for kind in type(module).__mro__}
        copies = self._arrangement(module, kinds, copies)
        self.names.setdefault(key, name)
        self._modules[key] = weakref.ref(module, lambda _: self._forget(key)), copies
        for label, child in module._modules.items():
            if child is not None:
                wrapped = label in _WRAPPED or (label == "module" and kinds & _WRAPPERS)
                self._walk(child, name if wrapped else _joined(name, label), copies, seen)

    def _forget(self, key: int) -> None:
        self.names.pop(key, None)
        self._modules.pop(key, None)

    def _arrangement(self, module: Any, kinds: set[str], outer: Copies | None) -> Copies | None:
        if "DistributedDataParallel" in kinds:
            self._replicated.add(module)
            self.data_group = _group_key(module.process_group)
            return None if module.parameters_to_ignore else Copies(self.data_group, exact=True)
        if "DeepSpeedEngine" in kinds:
            self.data_group = _group_key(module.data_parallel_group)
            return Copies(self.data_group, exact=True)
        if "FullyShardedDataParallel" in kinds:
            self.data_group = _group_key(module.process_group)
            whole = module.sharding_strategy.name == "NO_SHARD"
            self.flat_shards = 1 if whole else module.world_size
            return None
        if "FSDPModule" in kinds:
            meshes = (p.device_mesh for p in module.parameters() if hasattr(p, "device_mesh"))
            if (mesh := next(meshes, None)) is not None:
                self.data_group = _group_key(mesh.get_group(0))
            return None
        return outer


def _of(parameter: Any, copies: Copies | None) -> Copies | None:
    if hasattr(parameter, "placements"):
        return _mesh_copies(parameter.device_mesh, tuple(parameter.placements))
    # DeepSpeed marks ZeRO-3's parameters, and those of experts.
    apart = hasattr(parameter, "ds_tensor") or not getattr(parameter, "allreduce", True)
    return None if apart else copies


@lru_cache(maxsize=64)
def _mesh_copies(mesh: Any, placements: tuple[Any, ...]) -> Copies | None:
    place = zip(mesh.get_coordinate() or (), placements, strict=False)
    ranks = mesh.mesh[tuple(slice(None) if p.is_replicate() else i for i, p in place)]
    return Copies(_key(ranks.flatten().tolist())) if ranks.numel() > 1 else None


def _group_key(group: Any) -> str:
    return _key(dist.get_process_group_ranks(group or dist.group.WORLD))


def _key(ranks: list[int]) -> str:
    return f"{crc32(repr(sorted(ranks)).encode()):08x}"


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
