"""Where the hooks go into torch and DeepSpeed, and what each call there means to a step."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.rank.hooks.guard import Guard
from harness.rank.hooks.job import Job
from harness.rank.imports import after_import
from harness.rank.signature import METHODS, POINT_TO_POINT

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Torch:
    def __init__(self, guard: Guard, job: Job) -> None:
        self._guard, self._job = guard, job
        self._scalers: set[type] = set()
        self._scaling = False  # a scaler is inside its step
        self._measured = False
        self._in_autograd = False
        self._closure = False
        self._total_norm: Any = None
        self.preparing = False  # DeepSpeed is making an engine
        self.hidden = False  # DeepSpeed is stepping a wrapped optimizer

    def attach(self) -> None:
        guard, job, around = self._guard, self._job, self._guard.around
        # Not forward hooks: torch.compile warns of global ones, and a model's own get pickled.
        around(torch.nn.Module, "__call__", job.call_begins, job.call_ends)
        torch.nn.modules.module.register_module_module_registration_hook(
            guard.hook(job.models.adopt)
        )
        around(torch.autograd, "backward", self.backward_begins, self.backward_ends)
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            around(owner, "clip_grad_norm_", self.clipping, job.clipped)
        around(torch.nn.utils, "clip_grads_with_norm_", self.clipping_to)
        around(Optimizer, "__init__", lambda args, _: job.optimizer_made(args[0]))
        register_optimizer_step_pre_hook(guard.hook(self.step_begins))
        register_optimizer_step_post_hook(guard.hook(self.step_ends))
        around(torch.amp.GradScaler, "__init__", self.scaler_made)
        if dist.is_available():
            self._attach_waits()

    def backward_begins(self, args: Args, kwargs: Kwargs) -> tuple[Any, ...] | None:
        root = args[0] if args else kwargs.get("tensors")
        given = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        root, given = (x[0] if isinstance(x, (tuple, list)) and x else x for x in (root, given))
        if not self._job.backward_begins(root if given is None else None):
            return None
        if self._in_autograd:
            return ()
        self._in_autograd, node = True, getattr(root, "grad_fn", None)
        if node is None or not self._job.clock.detailed():
            return (None,)
        # DDP waits for its gradients in C++, in a callback at the end. Ours is queued before it.
        tail = self._guard.hook(self._job.clock.wait_begins)
        queue = torch.autograd.Variable._execution_engine.queue_callback
        return (node.register_prehook(self._guard.hook(lambda _: queue(tail))),)

    def backward_ends(self, outermost: tuple[Any, ...], _result: object) -> None:
        for handle in outermost:
            self._in_autograd = False
            self._job.clock.wait_ends()
            if handle is not None:
                handle.remove()
        self._job.backward_ends()

    def clipping(self, args: Args, kwargs: Kwargs) -> bool | None:
        return (args[2] if len(args) > 2 else kwargs.get("norm_type", 2)) == 2 or None

    def clipping_to(self, args: Args, kwargs: Kwargs) -> None:
        norm = args[2] if len(args) > 2 else kwargs.get("total_norm")
        if norm is not self._total_norm:  # One norm may clip the parameters of several meshes.
            self._total_norm = norm
            self._job.clipped(None, norm)

    def step_begins(self, optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        groups = optimizer.param_groups
        # DeepSpeed, and torch's checkpoints, step an optimizer only to make its state.
        if self.preparing or (not self._job.passed and all(map(_idle, groups))):
            return
        if self._job.update_begins(optimizer, groups, False):
            self._measured = False
        if not (self._measured or self.hidden):
            self._measured = True
            # Lightning's whole step runs in the closure.
            self._closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
            if not self._closure:
                self._job.gradients_ready(groups, getattr(optimizer, "grad_scale", None))

    def step_ends(self, optimizer: Any, *_: object) -> None:
        if self._closure:
            self._closure = False
            self._job.gradients_ready(optimizer.param_groups)
        if not self._scaling:
            self._job.update_ends(optimizer)

    def scaler_made(self, args: Args, _kwargs: Kwargs) -> None:
        for kind in type(args[0]).__mro__:
            if kind not in self._scalers:
                self._scalers.add(kind)
                self._guard.around(kind, "scale", self.second, self._job.loss_scaled)
                self._guard.around(kind, "step", self.scaled_step_begins, self.scaled_step_ends)

    def second(self, args: Args, _kwargs: Kwargs) -> Any:
        return args[1] if len(args) > 1 else None

    def scaled_step_begins(self, args: Args, kwargs: Kwargs) -> Any:
        if self._scaling or not args[0].is_enabled():
            return None
        optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
        if not self._job.update_begins(optimizer, optimizer.param_groups, True):
            return None
        self._scaling, self._measured = True, False
        return optimizer

    def scaled_step_ends(self, optimizer: Any, _result: object) -> None:
        self._scaling = False
        if not self._measured:  # It skipped the step.
            self._job.norm_known(math.inf, [])
        self._job.update_ends(optimizer)

    def unmeasured(self, hidden: bool) -> None:
        self._measured, self.hidden = False, hidden

    def passing(self, args: Args, kwargs: Kwargs) -> bool | None:
        self._job.pipelined = True
        return self._job.clock.wait_begins()

    def _attach_waits(self) -> None:
        clock = self._job.clock
        waits: Callable[[Any, str], None] = partial(
            self._guard.around, before=clock.wait_begins, after=clock.wait_ends
        )
        for method, (operation, _) in METHODS.items():
            before = self.passing if operation in POINT_TO_POINT else clock.wait_begins
            self._guard.around(dist.ProcessGroup, method, before, clock.wait_ends)
        waits(dist.Work, "wait")
        waits(dist, "_broadcast_coalesced")  # of DDP's buffers

        def of_dtensor() -> None:
            for name in ("wait", "trigger_wait"):
                waits(sys.modules[functional].AsyncCollectiveTensor, name)

        functional = "torch.distributed._functional_collectives"
        after_import(functional, self._guard.safe(of_dtensor, "DTensor"))


def _idle(group: dict[str, Any]) -> bool:
    rate = group.get("lr", 1)
    return not getattr(rate, "is_cuda", False) and not rate


class DeepSpeed:
    def __init__(self, guard: Guard, job: Job, in_torch: Torch) -> None:
        self._guard, self._job, self._torch = guard, job, in_torch

    def attach(self) -> None:
        engine, around = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine, self._guard.around
        around(engine, "__init__", self.making, self.made)
        around(engine, "backward", self.backward_begins, self._job.backward_ends)
        around(engine, "scale", self._torch.second, self._job.loss_scaled)
        # `step` is called for every micro-batch, and by no pipeline.
        step = "_take_model_step"
        getattr(engine, step)
        around(engine, step, self.step_begins, self.step_ends)

    def making(self, args: Args, _kwargs: Kwargs) -> Any:
        self._torch.preparing = True
        return args[0]

    def made(self, engine: Any, _result: object) -> None:
        self._torch.preparing = False
        if "module" in getattr(engine, "_modules", ()):
            self._job.models.adopt(engine, "module", engine.module)
            self._job.optimizer_wrapped(engine, getattr(engine, "basic_optimizer", None))

    def backward_begins(self, args: Args, kwargs: Kwargs) -> bool | None:
        engine, loss = args[0], args[1] if len(args) > 1 else kwargs.get("loss")
        divided = kwargs.get("scale_wrt_gas", True)
        return self._job.backward_begins(
            loss, 1 / engine.gradient_accumulation_steps() if divided else 1
        )

    def step_begins(self, args: Args, _kwargs: Kwargs) -> Any:
        engine = args[0]
        scaled = engine.fp16_enabled() or bool(
            getattr(engine, "torch_autocast_z0_gradscaler", None)
        )
        if not self._job.update_begins(engine, engine.optimizer.param_groups, scaled):
            return None
        self._torch.unmeasured(hasattr(engine.optimizer, "_global_grad_norm"))
        return engine

    def step_ends(self, engine: Any, _result: object) -> None:
        if self._torch.hidden:
            norm = (
                math.inf
                if getattr(engine.optimizer, "overflow", False)
                else engine.optimizer._global_grad_norm
            )
            if norm is not None:
                self._job.norm_known(norm, engine.optimizer.param_groups)
        self._torch.unmeasured(False)
        self._job.update_ends(engine)
