"""Asks the driver about the GPUs, through NVML, which makes no CUDA context.

A sick GPU is the likeliest to leave a call hanging. So every call is made on a thread that can be
left behind, and one that is missing, fails or hangs only leaves a gap in the answer.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from harness.model.hardware import Gpu, GpuEvents, Throttling

_SURVEY_SECONDS = 10.0  # Without persistence mode, waking the driver takes seconds.
_ANSWER_SECONDS = 1.0
_SAMPLE_SECONDS = 0.25
_MOST_XIDS = 1000

# NVML's numbers.
_GPU_IS_LOST = 15
_XID_EVENTS = 0x8
_UNCORRECTED, _SINCE_DRIVER_LOADED = 1, 0
_SM_CLOCK = 1
_MOST_NVLINKS = 36
_REPLAYS, _RECOVERIES = 0, 1
_NO_FABRIC, _FABRIC_COMPLETED = 0, 3
_IDLE, _DRIVERS_THERMAL = 0x1, 0x20
_SLOWDOWNS = {
    0x8: "hardware slowdown",
    _DRIVERS_THERMAL: "heat",
    0x40: "heat",
    0x80: "power brake",
}

# A slowdown is also flagged for a moment when clocks change, and when it costs next to nothing.
_THROTTLED_SAMPLES, _THROTTLED_SHARE, _THROTTLED_CLOCK = 2, 0.1, 0.9

# By GPU, the thread of a call that overran. No more are started until it has returned.
_overdue: dict[str, threading.Thread] = {}


def survey() -> tuple[str | None, list[Gpu]]:
    """The driver's version, and each GPU as it is now."""
    system: dict[str, Any] = {}
    gpus: dict[str, Gpu] = {}

    def count() -> None:
        system["count"] = _nvml().nvmlDeviceGetCount()
        system["driver"] = _nvml().nvmlSystemGetDriverVersion()

    def describe(index: str) -> None:
        device = _Device(index)
        for gpu in _descriptions(device):
            gpus[index] = replace(gpu, lost=device.lost)

    _within(_SURVEY_SECONDS, {"": count})
    indices = [str(index) for index in range(system.get("count", 0))]
    _within(_SURVEY_SECONDS, {index: partial(describe, index) for index in indices})
    return system.get("driver"), [gpus[index] for index in indices if index in gpus]


def visible_gpus() -> list[str]:
    """Those that this process may use."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return named.split(",")
    counts: list[int] = []
    _within(_SURVEY_SECONDS, {"": lambda: counts.append(_nvml().nvmlDeviceGetCount())})
    return [str(index) for index in range(sum(counts))]


class GpuWatch:
    """Watches GPUs, named as in CUDA_VISIBLE_DEVICES, from now until `finish` or `close`."""

    def __init__(self, gpus: Iterable[str]) -> None:
        self._over = threading.Event()
        self._watchers = {gpu: _Watcher(gpu, self._over) for gpu in gpus if gpu}
        _within(_ANSWER_SECONDS, {gpu: w.begin for gpu, w in self._watchers.items()})

    def events(self) -> dict[str, GpuEvents]:
        """So far. Call it before ranks are killed, as that raises Xids too."""
        _within(_ANSWER_SECONDS, {gpu: w.read for gpu, w in self._watchers.items()})
        return {gpu: w.events for gpu, w in self._watchers.items() if w.events is not None}

    def finish(self) -> dict[str, GpuEvents]:
        """Silent GPUs are left out."""
        with contextlib.closing(self):
            return self.events()

    def close(self) -> None:
        if not self._over.is_set():
            self._over.set()
            _within(_ANSWER_SECONDS, {gpu: w.end for gpu, w in self._watchers.items()})


class _Counts(NamedTuple):
    uncorrected: int | None
    nvlinks: dict[int, bool]  # whether each is up
    nvlink_errors: dict[tuple[int, int], int]  # by link and counter


class _Device:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lost = False
        self._handle = self._call("GetHandleByIndex", int(name) if name.isdigit() else _index(name))

    def ask(self, question: str, *arguments: Any) -> Any:
        return None if self._handle is None else self._call(question, self._handle, *arguments)

    def uncorrected(self) -> int | None:
        return self.ask("GetTotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOADED)

    def nvlinks(self) -> dict[int, bool]:
        states = {link: self.ask("GetNvLinkState", link) for link in range(_MOST_NVLINKS)}
        return {link: bool(state) for link, state in states.items() if state is not None}

    def counts(self) -> _Counts:
        uncorrected, links = self.uncorrected(), self.nvlinks()
        errors = {
            (link, counter): count
            for link in links
            for counter in (_REPLAYS, _RECOVERIES)
            if (count := self.ask("GetNvLinkErrorCounter", link, counter)) is not None
        }
        return _Counts(uncorrected, links, errors)

    def throttling(self) -> Throttling | None:
        mask = self.ask("GetCurrentClocksEventReasons")
        if mask is None:  # its name before driver 535
            mask = self.ask("GetCurrentClocksThrottleReasons") or 0
        if mask & _IDLE:
            mask &= ~_DRIVERS_THERMAL  # Some idle GPUs always report it.
        if not (reasons := {reason for bit, reason in _SLOWDOWNS.items() if mask & bit}):
            return None
        now, top = self.ask("GetClockInfo", _SM_CLOCK), self.ask("GetMaxClockInfo", _SM_CLOCK)
        if now and top and now > _THROTTLED_CLOCK * top:
            return None
        return Throttling(tuple(sorted(reasons)), now, top)

    def fabric_ready(self) -> bool | None:
        with contextlib.suppress(AttributeError):  # An older pynvml has no such structure.
            fabric = _nvml().c_nvmlGpuFabricInfo_t()
            self.ask("GetGpuFabricInfo", ctypes.byref(fabric))
            if fabric.state != _NO_FABRIC:
                return fabric.state == _FABRIC_COMPLETED and fabric.status == 0
        return None

    def _call(self, question: str, *arguments: Any) -> Any:
        try:
            return getattr(_nvml(), f"nvmlDevice{question}")(*arguments)
        except Exception as error:
            self.lost |= getattr(error, "value", None) == _GPU_IS_LOST
            return None


class _Watcher:
    """`events` is filled in step by step, so that a call that hangs spoils only what follows."""

    def __init__(self, gpu: str, over: threading.Event) -> None:
        self.events: GpuEvents | None = None
        self._gpu = gpu
        self._over = over
        self._started = time.monotonic()
        self._xids: Any = None
        self._before: _Counts | None = None
        self._lost_before = False
        self._samples: list[Throttling | None] = []

    def begin(self) -> None:
        device = self._device = _Device(self._gpu)
        uuid, model = device.ask("GetUUID"), device.ask("GetName") or ""
        with contextlib.suppress(Exception):
            self._xids = _nvml().nvmlEventSetCreate()
            device.ask("RegisterEvents", _XID_EVENTS, self._xids)
        self._before = device.counts()
        self._lost_before = device.lost
        if uuid and not self._over.is_set():
            self.events = GpuEvents(uuid, model)
            _started(self._sample)

    def end(self) -> None:
        if self._xids is not None:
            with contextlib.suppress(Exception):
                _nvml().nvmlEventSetFree(self._xids)

    def read(self) -> None:
        if self.events is None or self._before is None:
            return
        xids = self._take_xids(self.events.xids)
        seconds, throttling = time.monotonic() - self._started, _sustained(self._samples)
        self.events = replace(self.events, seconds=seconds, xids=xids, throttling=throttling)
        before, after = self._before, self._device.counts()

        def more(counter: int) -> int:
            return sum(
                _rise(count, after.nvlink_errors.get(key))
                for key, count in before.nvlink_errors.items()
                if key[1] == counter
            )

        self.events = replace(
            self.events,
            lost=self._device.lost and not self._lost_before,
            uncorrected=_rise(before.uncorrected, after.uncorrected),
            nvlinks_lost=sum(
                up and after.nvlinks.get(link) is False for link, up in before.nvlinks.items()
            ),
            nvlink_recoveries=more(_RECOVERIES),
            nvlink_retries=more(_REPLAYS),
        )

    def _sample(self) -> None:
        self._samples.append(self._device.throttling())
        while not self._over.wait(_SAMPLE_SECONDS):
            self._samples.append(self._device.throttling())

    def _take_xids(self, earlier: Iterable[int]) -> tuple[int, ...]:
        found = list(earlier)
        if self._xids is not None:
            with contextlib.suppress(Exception):  # A timeout is how NVML says "no more".
                while len(found) < _MOST_XIDS:
                    found.append(_nvml().nvmlEventSetWait(self._xids, 0).eventData)
        return tuple(dict.fromkeys(found))


def _descriptions(device: _Device) -> Iterable[Gpu]:
    """Each fuller than the last, in case the next question is never answered."""
    gpu = Gpu(device.name, device.ask("GetUUID") or device.name, device.ask("GetName") or "")
    if not (gpu.model or device.lost):
        return
    yield gpu
    modes, rows = device.ask("GetEccMode"), device.ask("GetRemappedRows") or (0, 0, 0, 0)
    gpu = replace(
        gpu,
        ecc=bool(modes[0]) if modes else None,
        uncorrected=device.uncorrected() or 0,
        remap_pending=bool(rows[2]),
        remap_failed=bool(rows[3]),
    )
    yield gpu
    samples = [device.throttling()]
    if samples[0]:
        time.sleep(_SAMPLE_SECONDS)
        samples.append(device.throttling())
    links = device.nvlinks()
    yield replace(
        gpu,
        throttling=_sustained(samples),
        pcie_lanes=device.ask("GetCurrPcieLinkWidth"),
        most_pcie_lanes=device.ask("GetMaxPcieLinkWidth"),
        nvlinks=sum(links.values()) if links else None,
        fabric_ready=device.fabric_ready(),
    )


def _sustained(samples: Sequence[Throttling | None]) -> Throttling | None:
    found = [sample for sample in samples if sample]
    if len(found) < max(_THROTTLED_SAMPLES, _THROTTLED_SHARE * len(samples)):
        return None
    reasons = sorted({reason for sample in found for reason in sample.reasons})
    return replace(min(found, key=lambda sample: sample.megahertz or 0), reasons=tuple(reasons))


def _rise(before: int | None, after: int | None) -> int:
    """Someone may have reset the counter in between."""
    return 0 if before is None or after is None else max(after - before, 0)


def _index(uuid: str) -> int:
    """CUDA takes the start of a UUID too. A MIG instance's matches no GPU, and raises."""
    indices = range(_nvml().nvmlDeviceGetCount())
    return next(n for n in indices if (_Device(str(n)).ask("GetUUID") or "").startswith(uuid))


@functools.cache
def _nvml() -> Any:
    """It is never shut down, as a thread that was left behind may still be inside it."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _within(seconds: float, calls: dict[str, Callable[[], None]]) -> None:
    """Make the calls, one for each GPU, all at once, and wait no longer than this for them."""
    deadline = time.monotonic() + seconds
    hanging = {gpu for gpu, thread in list(_overdue.items()) if thread.is_alive()}
    threads = {gpu: _started(call) for gpu, call in calls.items() if gpu not in hanging}
    for gpu, thread in threads.items():
        thread.join(deadline - time.monotonic())
        if thread.is_alive():
            _overdue[gpu] = thread


def _started(call: Callable[[], None]) -> threading.Thread:
    # pynvml may be missing, and its errors share no base class with the standard ones.
    def quietly() -> None:
        with contextlib.suppress(Exception):
            call()

    thread = threading.Thread(target=quietly, name="nvml", daemon=True)
    thread.start()
    return thread
