"""Reads numbers from a job's tensors without ever waiting for a GPU."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

Number = Tensor | float
#: A point in the timeline of a GPU, or of the host.
Mark = Any

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_DEEPEST = 3
_PLAIN = (Tensor, torch.nn.Parameter)


def plain(value: Any) -> Tensor | None:
    """This rank's elements, if they are there to be read in the ordinary way."""
    if type(value) not in _PLAIN:
        value = getattr(value, "_local_tensor", value)
        if isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value):
            value = value.data
    if type(value) not in _PLAIN or value.layout is not torch.strided or value.is_nested:
        return None
    if not value.numel() or value.is_meta or not allocated(value):
        return None
    return value.detach() if value.requires_grad else value


def allocated(tensor: Tensor) -> bool:
    """FSDP frees a parameter's memory under its views, and reading one is then a segfault."""
    return tensor.untyped_storage().nbytes() > 0


def within(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The tensors of a batch or an output, in its tuples, dicts and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif depth < _DEEPEST:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif hasattr(value, "__dataclass_fields__"):
            value = [getattr(value, name, None) for name in value.__dataclass_fields__]
        for item in value[:16] if isinstance(value, (tuple, list)) else ():
            yield from within(item, depth + 1)


def shards(tensor: Any) -> int:
    """Among how many ranks a DTensor is divided."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(i) for i, p in placements if not p.is_replicate())


def flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride() == (1,) else tensor.contiguous().view(-1)


def checksum(tensor: Tensor) -> Tensor:
    """Of every bit. Integers add up alike in any order, and so on any device."""
    kind = _INTEGERS.get(tensor.element_size(), torch.int32)
    return flat(tensor).view(kind).sum(dtype=kind)


def digest(values: object) -> int:
    """Of numbers that have been read."""
    return crc32(repr(values).encode())


def norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    return _each(tensors, torch._foreach_norm)


def largest(tensors: Sequence[Tensor]) -> list[Tensor]:
    """NaN if any element is. It passes over the negative infinities of attention masks."""
    if hasattr(torch, "_foreach_max"):  # torch 2.4
        return _each(tensors, torch._foreach_max)
    return [tensor.max() for tensor in tensors]


def _each(tensors: Sequence[Tensor], function: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """Tensors of one device and dtype take one kernel between them."""
    results: dict[int, Tensor] = {}
    for places in _alike(tensors):
        results.update(zip(places, function([tensors[i] for i in places]), strict=True))
    return [results[index] for index in range(len(tensors))]


def _alike(values: Sequence[Number], same_shape: bool = False) -> list[list[int]]:
    groups = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            groups[value.device, value.dtype, same_shape and value.shape].append(index)
    return list(groups.values())


def ordinary() -> bool:
    """False while operators are being traced, captured or counted, which ours would spoil."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_tracing_state()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def mark(device: torch.device) -> Mark:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def between(start: Mark, end: Mark) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


class Readback:
    """Hands numbers over in the order in which they were asked for, once their GPU has them."""

    def __init__(self) -> None:
        self._queue: deque[tuple[list[Any], list[Any], list[Any], Callable[..., None]]] = deque()

    def later(
        self,
        values: Sequence[Number],
        then: Callable[[list[float]], None],
        marks: Sequence[Mark] = (),
    ) -> None:
        """Call `then` with the values as floats, or lists of them, once the marks are passed."""
        copies, events = [], [item for item in marks if not isinstance(item, float)]
        for places in _alike(values, same_shape=True):
            packed = torch.stack([values[index] for index in places])  # type: ignore[misc]
            copies.append((places, packed.to("cpu", non_blocking=packed.is_cuda)))
            if packed.is_cuda:
                events.append(mark(packed.device))
        floats = [None if isinstance(value, Tensor) else value for value in values]
        self._queue.append((events, floats, copies, then))

    def poll(self) -> bool:
        """Whether all has been handed over."""
        while self._queue and all(event.query() for event in reversed(self._queue[0][0])):
            _, floats, copies, then = self._queue.popleft()
            for places, copy in copies:
                for index, value in zip(places, copy.tolist(), strict=True):
                    floats[index] = value
            then(floats)
        return not self._queue
