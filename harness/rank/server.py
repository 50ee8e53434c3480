"""The fork server: imports once, then forks a kept process for each request.

A request is the path of a directory that holds TASK_FILE, with a lifeline and perhaps one more
descriptor. The task is to execute a program, to run a rank, or to become a further server with
more imports, so that torch is imported once per stack and each library once on top of it.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness.rank.keeper import fork_kept

TASK_FILE = "task.json"

# Imported ahead where they exist, because cases would otherwise import them lazily, every time.
_LAZY_IMPORTS = {
    "torch": [
        "harness.rank.body",
        "harness.training",
        "torch.testing",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch.distributed.tensor.parallel",
        "torch.distributed._tensor",
        "tabulate",  # at torch's exit
    ],
    "deepspeed": [
        "torch._inductor.compile_fx",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "deepspeed.runtime.zero.muon.original_muon",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.module_inject.auto_ep_presets.registry",
    ],
    "torchao": ["torch._inductor.codegen.triton"],
}
_STARTS_CUDA = ("_cuda_init", "_cuda_getDeviceCount")
_CUDA_NOT_INITIALIZED = 3


class _Request(NamedTuple):
    directory: Path
    task: dict[str, Any]
    descriptor: int | None


def main() -> None:
    # Ray's workers block SIGINT, and a shell's background jobs ignore it. A rank gets neither.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    request = _be_server([], int(sys.argv[1]))
    while "imports" in request.task:
        assert request.descriptor is not None
        request = _be_server(request.task["imports"], request.descriptor)
    if "argv" in request.task:
        _execute(request.task["argv"], request.descriptor)
    from harness.rank.entry import run_rank

    # Returning from here is the rank's real interpreter exit.
    run_rank(request.directory, request.descriptor)


def _be_server(names: Sequence[str], descriptor: int) -> _Request:
    """Import, say that we are ready, and serve. It returns only in a child, with its request.

    CUDA doesn't survive a fork. So if an import is about to start it, the server stays at that
    very line, and each child carries on from there with its own GPUs, as a new interpreter would.
    """
    request, rehearsing = None, False

    def serve_from_here() -> None:
        nonlocal request, rehearsing
        if not _forkable():
            return
        # One child goes ahead. If it fails, we carry on too, and end up broken or unforkable.
        if (rehearsal := os.fork()) == 0:
            rehearsing = True
            _prepare_rehearsal()
        elif os.waitpid(rehearsal, 0)[1] == 0:
            request = _serve(requests)

    with socket.socket(fileno=descriptor) as requests:
        gc.disable()  # Imports make little garbage, and looking for it takes a fifth of their time.
        with _before_cuda_starts(serve_from_here):
            missing = _import(names)
        gc.enable()
        if request is not None:
            return request
        ready = {"missing": missing, "forkable": rehearsing or _forkable()}
        requests.send(json.dumps(ready).encode())
        if rehearsing:
            os._exit(0)
        return _serve(requests)


def _serve(requests: socket.socket) -> _Request:
    """Fork for each request and return in the child. The server exits when the socket closes."""
    gc.collect()
    # Exit would otherwise spend most of a short case walking torch's objects.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 4096, 2)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            return _take(Path(os.fsdecode(message)), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _take(directory: Path, lifeline: int, descriptor: int | None = None) -> _Request:
    # Ray kills an actor's process group; the keeper must outlive that to clean up.
    os.setsid()
    task = json.loads((directory / TASK_FILE).read_bytes())
    fork_kept(directory, lifeline, () if descriptor is None else (descriptor,), "drain" in task)
    os.environ.update(task.get("env", {}))
    if "cwd" in task:
        os.chdir(task["cwd"])
    return _Request(directory, task, descriptor)


@contextlib.contextmanager
def _before_cuda_starts(call: Callable[[], None]) -> Iterator[None]:
    """Call once, ahead of the first thing in the block that starts CUDA through torch."""
    native = sys.modules.get("torch._C")
    originals = {name: getattr(native, name) for name in _STARTS_CUDA if hasattr(native, name)}

    def restore() -> None:
        vars(native).update(originals)
        originals.clear()

    def intercept(original: Callable[[], object]) -> object:
        if originals and threading.current_thread() is threading.main_thread():
            restore()
            call()
        return original()

    for name, original in originals.items():
        setattr(native, name, partial(intercept, original))
    try:
        yield
    finally:
        if originals:
            restore()


def _prepare_rehearsal() -> None:
    # An import that has counted the node's GPUs already may not bear a case's fewer ones.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _execute(argv: list[str], descriptor: int | None) -> None:
    if descriptor is not None:
        os.set_inheritable(descriptor, True)
        argv = [*argv, str(descriptor)]
    # Python ignores these, and a shell's pipelines depend on the first.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"can't run {argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def _import(names: Sequence[str]) -> str | None:
    """Return the first module that isn't there. One that is there but broken raises."""
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            return error.name
        # Before the next name, which may be where the server has to stop.
        for lazy in _LAZY_IMPORTS.get(name.partition(".")[0], ()):
            with contextlib.suppress(Exception):
                importlib.import_module(lazy)
    return None


def _forkable() -> bool:
    """False once an import has started a thread or CUDA, neither of which survives a fork."""
    if threading.active_count() > 1:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return True
    # torch.cuda.is_initialized() stays False after a bare cuInit, so ask the driver.
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_NOT_INITIALIZED
