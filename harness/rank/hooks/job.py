"""Makes steps out of a job's forward passes, backward passes and optimizers."""

from __future__ import annotations

import resource
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import unserializable_hook

from harness.model.learning import PEAK_MEMORY, STEP, Hooks, NonFinite, Role, Stage
from harness.rank.hooks import tensors
from harness.rank.hooks.births import Births
from harness.rank.hooks.fingerprints import Fingerprinter
from harness.rank.hooks.guard import Guard
from harness.rank.hooks.ledger import Ledger, Norm, Step
from harness.rank.hooks.models import Copies, Held, Models
from harness.rank.hooks.parameters import Parameters, local
from harness.rank.hooks.start import Start
from harness.rank.hooks.tensors import Number
from harness.rank.hooks.thinning import Thinned
from harness.rank.hooks.timing import Clock

Groups = Sequence[dict[str, Any]]  # an optimizer's param_groups
_Call = tuple[str, int, Module]  # a module's name, its depth, and itself

_BUDGET_STEP = 3
_MOST_PASSES = 10_000
_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")
_MOST_RATES = 8


class Job:
    """A step ends when each optimizer of the step before has stepped, or one steps again."""

    def __init__(self, guard: Guard, hooks: Hooks, changed: Callable[[bool], None]) -> None:
        self._guard, self._limit, self._changed = guard, hooks.steps, changed
        self.readback = guard.part(tensors.Readback())
        self.models = guard.part(Models())
        self.clock = guard.part(Clock(self.readback))
        self._births = guard.part(Births(guard))
        self._ledger = guard.part(Ledger(self.readback, self._births))
        self._start = guard.part(Start(self.readback))
        self._parameters = guard.part(Parameters(self.readback))
        self._prints = guard.part(Fingerprinter(self.readback)) if hooks.diverge else None

        self.steps = 0
        self.pipelined = False
        self._step, self._turn = Step(), Step()  # a turn ends with one optimizer's update
        self._expected: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._updating: int | None = None
        self._clipped: list[Norm] = []
        self._clip_counted = False
        self._unscaled: tuple[weakref.ref[Tensor], Tensor] | None = None
        self._depth = self._backward_depth = self._thread = 0
        self._gradient_hooks: dict[int, tuple[weakref.ref[Tensor], Any]] = {}
        self._loose: list[Held] = []  # parameters of a job that has no module
        self._owners: dict[int, str] = {}  # the module of each parameter, by its id
        self._with_others = False
        self._began = self._ended = self._fastest = 0.0
        self._device = torch.device("cpu")

        self._memory = Thinned()
        self._settings = Thinned(256, head=64)
        self._model = ""
        self._batch_of = 0
        self._uneven = self._taking_turns = False

    @property
    def passed(self) -> bool:
        """Whether there has been a backward pass since the last step."""
        return bool(self._turn.passes or self._step.passes)

    def call_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        module, depth = args[0], self._depth
        if self._backward_depth:  # A checkpoint is being computed again.
            return None
        if depth:
            if depth > self._births.deepest[Role.OUTPUT] and not (self._prints and self._prints.on):
                return None
            name = self.models.names.get(id(module))
            if name is None or threading.get_ident() != self._thread:
                return None
        elif (name := self._model_called(module, (args[1:], kwargs))) is None:
            return None
        # Wrappers have the name of what they wrap, and are no deeper.
        self._depth = depth + 1 if name or not depth else depth
        return name, depth, module

    def call_ends(self, token: _Call, output: Any) -> None:
        name, self._depth, module = token
        tensor = output
        if type(output) is not Tensor or not output.is_floating_point():
            tensor = next((t for t in tensors.within(output) if t.is_floating_point()), None)
        if tensor is not None and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            self._births.output(name, self._depth if name else 0, tensor)
            if self._prints and self._prints.on and tensors.ordinary():
                self._prints.take(Role.OUTPUT, name, tensor)
        if self.steps < _BUDGET_STEP:
            self._hook_gradients(name, module._parameters.values())
        if not self._depth:
            self.clock.enter(Stage.DATA)

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if isinstance(scaled, Tensor) and isinstance(loss, Tensor) and scaled is not loss:
            self._unscaled = weakref.ref(scaled), loss.detach()

    def backward_begins(self, loss: Any, weight: float = 1.0) -> bool | None:
        """`loss` is None where a pass starts from gradients, as in a pipeline's earlier stages."""
        if self._backward_depth:
            self._backward_depth += 1
            return True
        if not tensors.ordinary():
            return None
        self._stop_if_done()
        self._begin()
        if self._unscaled and self._unscaled[0]() is loss:
            loss = self._unscaled[1]
        self._unscaled = None
        part = tensors.plain(loss)
        loss = part.reshape(()).clone() if part is not None and part.numel() == 1 else None
        if loss is not None and len(self._turn.losses) < _MOST_PASSES:
            self._turn.losses.append((loss, weight))
            self._device = loss.device
            if self._prints and self._prints.on:
                self._prints.take(Role.LOSS, "", loss)
        self._start.backward_begins()
        self._births.backward_begins(loss)
        self._turn.passes += 1
        self._clipped, self._backward_depth = [], 1
        self.clock.enter(Stage.BACKWARD)
        return True

    def backward_ends(self, *_: object) -> None:
        self._backward_depth -= 1
        if not self._backward_depth:
            self._births.backward_ends()
            self.clock.enter(Stage.DATA)

    def gradient_made(self, name: str, gradient: Any) -> None:
        if self._prints and self._prints.on:
            self._prints.take(Role.GRADIENT, name, gradient)
        if (
            self._births.deepest[Role.GRADIENT] >= 0
            and (part := tensors.plain(gradient)) is not None
        ):
            self._births.gradient(name, part)

    def clipped(self, _token: object, norm: Any) -> None:
        """The norm before clipping is the one that jobs log, and it costs nothing."""
        if (part := tensors.plain(norm)) is not None and len(self._clipped) < _MOST_PASSES:
            if self._clip_counted:
                self._clipped, self._clip_counted = [], False
            self._clipped.append((part.reshape(()), None, tensors.shards(norm)))

    def optimizer_made(self, optimizer: Any) -> None:
        if not self.steps:
            self._expected[id(optimizer)] = optimizer

    def optimizer_wrapped(self, wrapper: Any, optimizer: Any) -> None:
        self._expected.pop(id(optimizer), None)
        self.optimizer_made(wrapper)

    def update_begins(self, optimizer: Any, groups: Groups, scaled: bool) -> bool | None:
        """None for an update inside another, as a scaler's, ZeRO's or DeepSpeed's has."""
        if self._updating not in (None, id(optimizer)) or not tensors.ordinary():
            self._expected.pop(id(optimizer), None)
            return None
        if id(optimizer) in self._step.optimizers:
            self._end_step()
        self._stop_if_done(fresh=bool(self._turn.passes) or id(optimizer) in self._expected)
        if not self.models.names and not self._loose:
            found = (p for group in groups for p in group["params"])
            self._loose = [Held("", f"#{i}", p, Copies()) for i, p in enumerate(found)]
            self._model = ""
        self._begin()
        self._updating = id(optimizer)
        self._turn.scaled |= scaled
        self._turn.settings = [[_plain(group.get(key)) for key in _SETTINGS] for group in groups]
        self.clock.enter(Stage.OPTIMIZER)
        return True

    def gradients_ready(self, groups: Groups, scale: Tensor | None = None) -> None:
        """`scale` is what a fused optimizer has yet to divide them by."""
        printing = self._prints and self._prints.on
        due = self._parameters.due(self.steps + 1)
        held = self._held() if due or printing else []
        if due:
            self._parameters.about_to_update(held, groups)
        owned = [p for group in groups for p in group["params"] if p.grad is not None]
        if printing:
            ours = set(map(id, owned))
            for item in reversed(held):
                if id(item.parameter) in ours:
                    self._prints.take(Role.REDUCED, item.module, item.parameter.grad)  # type: ignore[union-attr]
        if self._clipped:
            self._turn.norms = [] if self._clip_counted else self._clipped
            return
        found = [(p, part) for p in owned if (part := tensors.plain(p.grad)) is not None]
        values = tensors.norms([part for _, part in found])
        if scale is not None and values:
            values = list(torch._foreach_div(values, scale.reshape(())))
        owners = self._owners
        self._turn.norms = [
            (value, owners.get(id(p)), tensors.shards(p) * self.models.flat_shards)
            for (p, _), value in zip(found, values, strict=True)
        ]

    def norm_known(self, norm: Number, groups: Groups) -> None:
        """From an optimizer that hides its gradients, and measures them itself."""
        self._turn.norms = [
            (norm.detach().reshape(()) if isinstance(norm, Tensor) else norm, None, 1)
        ]
        if self._parameters.due(self.steps + 1):
            hidden: list[dict[str, Any]] = [group | {"params": []} for group in groups]
            self._parameters.about_to_update(self._held(), hidden)

    def update_ends(self, optimizer: Any) -> None:
        if self._updating != id(optimizer):
            return
        turn, self._turn, self._updating = self._turn, Step(), None
        self._clip_counted = True
        self.clock.enter(Stage.DATA)
        # One that steps only now and then, after the others, makes no step of its own.
        if self.steps and not (
            turn.passes or self._step.optimizers or id(optimizer) in self._expected
        ):
            return
        turn.optimizers.add(id(optimizer))
        self._stepped[id(optimizer)] = optimizer
        self._step.add(turn)
        if self._step.optimizers >= set(self._expected):
            self._end_step()

    def finish(self, patience: float) -> None:
        """At the exit. A job may have died of its NaN before the step's end."""
        if self._step.optimizers:
            self._end_step()
        elif self._turn.losses and not self._depth:
            self._ledger.close(self._turn, self.steps + 1, whole=False)
            self._turn = Step()
        deadline = time.monotonic() + patience
        while self.readback.poll() is False and time.monotonic() < deadline:
            time.sleep(0.005)

    def seen(self) -> dict[str, Any]:
        """Fields of a Learning."""
        curves = {STEP: self.clock.seconds, **self._ledger.curves, PEAK_MEMORY: self._memory}
        fields = {
            "steps": self._ledger.steps,
            "skipped": self._ledger.skipped,
            "curves": {name: series.curve() for name, series in curves.items()},
            "sharded": self._ledger.sharded,
            "model": self._model,
            "pipelined": self.pipelined,
            "data_group": self.models.data_group,
            "non_finite": self._first_non_finite(),
            "unmoved": self._parameters.unmoved(),
            "thawed": self._parameters.thawed(self._taking_turns),
            "weights": self._parameters.weights,
            "batches": self._start.batches,
            "seed": self._start.seed,
            "draws": self._start.draws,
            "timings": list(self.clock.timings),
            "lines": self.clock.lines(),
            "fingerprints": self._prints and self._prints.result(self.pipelined),
        }
        if self._with_others and not self._uneven:
            fields |= {"settings": self._settings.curve(), "replicas": self._parameters.replicas()}
        return {name: value for name, value in fields.items() if value is not None}

    def _first_non_finite(self) -> NonFinite | None:
        found = filter(None, (self._ledger.non_finite, self._parameters.non_finite))
        born = min(found, key=lambda born: born.step, default=None)
        if born and not (self.steps or self._expected) and born.role != Role.REDUCED:
            return replace(born, step=born.backwards + 1)  # It updates its parameters by hand.
        return born

    def _held(self) -> list[Held]:
        held = self._loose or self.models.parameters() or []
        self._owners = {id(item.parameter): item.module for item in held}
        return held

    def _model_called(self, module: Module, inputs: Any) -> str | None:
        if not (torch.is_grad_enabled() and tensors.ordinary()):
            return None
        if id(module) not in self.models.names:
            if not self.models.add(module) or id(module) not in self.models.names:
                return None
            if not self.steps:
                self._model = ""
        if module.training:
            self._stop_if_done()
        self._thread = threading.get_ident()
        self._begin()
        self.clock.enter(Stage.FORWARD)
        batch = [part for t in tensors.within(inputs, -1) if (part := tensors.plain(t)) is not None]
        self._births.batch(batch)
        if self._batch_of <= self.steps:
            self._batch_of = self.steps + 1
            self._start.batch(self._batch_of, batch)
            for part in batch if self._prints and self._prints.on else ():
                self._prints.take(Role.INPUT, "", part)  # type: ignore[union-attr]
        return self.models.names[id(module)]

    def _begin(self) -> None:
        """Before the first step, and again for each further model that it turns out to have."""
        if self._model:
            return
        held = self._held()
        self._model = f"{tensors.digest([item.name for item in held]):08x}"
        self._parameters.read(held, 0, 0)
        if self._began:
            return
        self._began = time.perf_counter()
        self._start.job_begins()
        for item in held:
            self._device = item.parameter.device if item.parameter.is_cuda else self._device
            if self._prints:
                self._prints.take(Role.INITIAL, item.module, local(item.parameter))
            self._hook_gradients(item.module, [item.parameter])
        self.clock.start()

    def _hook_gradients(self, name: str, parameters: Iterable[Any]) -> None:
        """FSDP's whole parameters are there only during a call."""
        for p in parameters:
            if type(p) is torch.nn.Parameter and p.requires_grad:
                known = self._gradient_hooks.get(id(p))
                if known is None or known[0]() is not p:
                    hook = unserializable_hook(self._guard.hook(partial(self.gradient_made, name)))
                    self._gradient_hooks[id(p)] = weakref.ref(p), p.register_hook(hook)

    def _stop_if_done(self, fresh: bool = True) -> None:
        """Only as the next step begins, so that the job has logged and saved the last."""
        if fresh and self._limit and self.steps >= self._limit:
            raise SystemExit(0)

    def _end_step(self) -> None:
        step, self._step = self._step, Step()
        self._expected, self._stepped = self._stepped, weakref.WeakValueDictionary()
        number = self.steps = self.steps + 1
        self._taking_turns |= len(step.optimizers) > 1
        self._with_others |= (
            dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        )
        self._ledger.close(step, number, whole=True)
        if step.settings and self._with_others:
            rates = [group[0] for group in step.settings[:_MOST_RATES] if group[0] is not None]
            self._settings.add(number, [tensors.digest(step.settings), rates])
        due, printing = self._parameters.due(number), self._prints and self._prints.on
        held = self._held() if due or printing or number == self._limit else []
        if due or number == self._limit:
            self._uneven |= bool(self.models.uneven())
            self._parameters.read(held, number, number - self._ledger.skipped - step.scaled)
        if self._prints:
            for item in held if printing else ():
                self._prints.take(Role.PARAMETER, item.module, local(item.parameter))
            self._prints.end_step(number)
        self._memory.add(number, _peak_memory(self._device))
        self._pace(number)
        self.clock.use(self._device)
        self.clock.end_step(number, self._with_others)
        known = self._first_non_finite()
        self.readback.poll()
        self._changed(self._first_non_finite() is not known)
        # A pipeline's stages begin a step at different times, and only end it together.
        self._stop_if_done(fresh=self.pipelined)

    def _pace(self, number: int) -> None:
        now = time.perf_counter()
        seconds, self._ended = now - (self._ended or self._began), now
        self._fastest = min(self._fastest or seconds, seconds)
        if number == _BUDGET_STEP:
            self._births.budget(number, self._fastest)
            if self._births.deepest[Role.GRADIENT] < 0 and not self._prints:
                for _, handle in self._gradient_hooks.values():
                    handle.remove()


def _plain(setting: Any) -> Any:
    """A learning rate may be a tensor, which on a GPU can't be read without waiting."""
    if isinstance(setting, (tuple, list)):
        return [_plain(item) for item in setting]
    readable = setting.is_cpu and setting.numel() == 1 if isinstance(setting, Tensor) else False
    return float(setting) if readable or isinstance(setting, (int, float)) else None


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
