"""Records each call into a process group before it is made, where a crash can't lose it.

It wraps ProcessGroup's methods rather than `dist.*`, so that it sees functions that were imported
by name and stays out of the way of torch.compile, which recognises `dist.*` by identity. What DDP
and DTensor issue from C++ on NCCL comes through a group's hooks, which torch has from 2.14.
"""

from __future__ import annotations

import atexit
import contextlib
import inspect
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import get_ident
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from harness.rank import device
from harness.rank.frames import describe_error
from harness.rank.journal import Journal
from harness.rank.ring import (
    BLOCKED,
    CHANGES,
    COMPLETED,
    FAILED,
    INSIDE,
    PENDING,
    POSTED,
    STREAMS,
    Ring,
)
from harness.rank.sampler import OpenCall, Sampler
from harness.rank.signature import METHODS, POINT_TO_POINT, sign_hooked, signer

_MOST_UNWAITED = 4096
_HOOK_ID = 0x72616E6B

StreamKey = tuple[str, str, int | None]  # a group's name, what the stream holds, and a peer


@dataclass(slots=True)
class _Stream:
    index: int
    nccl: bool
    issued_as: int  # PENDING or POSTED
    seq: int = 0
    history: int = 0


class _Announcing(dict[Any, Any]):
    def __init__(self, entries: dict[Any, Any], announce: Callable[[Any, Any], None]) -> None:
        super().__init__(entries)
        self._announce = announce

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self._announce(key, value)


class Recorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._ring = Ring(journal.directory, create=True)
        self._sampler = Sampler(journal.directory, self._ring)
        self._members: dict[str, list[int]] = {}
        self._streams: dict[StreamKey, _Stream] = {}
        self._stream_count = 0
        # By the id of the work, since holding the work itself would keep its tensors alive.
        self._unwaited: dict[int, list[OpenCall]] = {}
        self._batches: dict[str, list[OpenCall]] = {}  # by group, while it coalesces
        self._in_wrappers: set[int] = set()  # threads
        self._in_hooks: dict[int, OpenCall] = {}  # by thread
        self._patches: list[tuple[Any, str, Any, Any]] = []
        self._handled: tuple[int, str] | None = None

        for method in METHODS:
            self._patch(dist.ProcessGroup, method, self._recorded_call)
        self._patch(dist.ProcessGroup, "_start_coalescing", self._recorded_batch_start)
        self._patch(dist.ProcessGroup, "_end_coalescing", self._recorded_batch_end)
        self._patch(dist.Work, "wait", self._recorded_wait)
        self._patch(dist, "_verify_params_across_processes", self._recorded_ddp_setup)
        c10d = dist.distributed_c10d
        c10d._new_process_group_helper = self._recorded_connect(c10d._new_process_group_helper)
        # Groups that are split off another, as a mesh's may be, pass only through this table.
        c10d._pg_group_ranks = _Announcing(c10d._pg_group_ranks, self._declare_registered)
        journal.at_failure.append(self.close)
        atexit.register(self.close)

    def close(self) -> None:
        self._sampler.stop()
        # A group that outlives the interpreter must not hold a Python function.
        self._set_hooks(on=False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Take the wrappers off altogether, so that a timing holds none of our work."""
        if self._sampler.paused:
            yield
            return
        self._sampler.pause()
        self._set_hooks(on=False)
        for owner, name, original, _ in self._patches:
            setattr(owner, name, original)
        try:
            yield
        finally:
            for owner, name, _, wrapper in self._patches:
                setattr(owner, name, wrapper)
            self._sampler.paused = False
            self._set_hooks(on=True)

    def joining(self) -> AbstractContextManager[None]:
        self._declare("world", range(self._journal.world_size), "world")
        return self._blocking("world", "init_process_group")

    def leaving(self) -> AbstractContextManager[None]:
        self._declare("self", [self._journal.rank], "")
        return self._blocking("self", "destroy_process_group")

    def _patch(self, owner: Any, name: str, wrap: Callable[[str, Any], Any]) -> None:
        if name in vars(owner):
            wrapper = _uncompiled(wrap(name, getattr(owner, name)))
            self._patches.append((owner, name, vars(owner)[name], wrapper))
            setattr(owner, name, wrapper)

    def _recorded_call(self, method: str, original: Any) -> Any:
        sign = signer(method)
        name = METHODS[method][0]
        kind = name if name in POINT_TO_POINT else "collective"
        has_peer = method in POINT_TO_POINT
        memory, header, in_wrappers = self._ring.memory, self._ring.header, self._in_wrappers

        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                signature, tensor = sign(args)
                key = (group.group_name, kind, args[1] if has_peer else None)
                stream = self._streams.get(key) or self._open(key)
            except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError):
                stream = None  # A form of the call that we don't know still has to work.
            if stream is None:
                return original(group, *args, **kwargs)
            history = stream.history
            entered = self._enter(stream, signature, tensor)
            in_wrappers.add(thread := get_ident())
            try:
                work = original(group, *args, **kwargs)
            except BaseException:
                # A refused call was never issued, so the next one takes its number.
                memory[entered.offset] = FAILED
                stream.seq, stream.history = stream.seq - 1, history
                raise
            finally:
                in_wrappers.discard(thread)
                header[BLOCKED] -= 1
            if (batch := self._batches.get(key[0])) is not None:
                memory[entered.offset] = POSTED
                batch.append(entered)
            else:
                self._issued([entered], work)
            return work

        return call

    def _recorded_batch_start(self, _name: str, original: Any) -> Any:
        def start(group: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(group, *args, **kwargs)
            self._batches[group.group_name] = []
            return result

        return start

    def _recorded_batch_end(self, _name: str, original: Any) -> Any:
        def end(group: Any, *args: Any, **kwargs: Any) -> Any:
            """A batch's calls are issued only now, and finish together."""
            batch = self._batches.pop(group.group_name, [])
            work = self._inside(batch, original, (group, *args), kwargs)
            if batch:
                self._issued(batch, work)
            return work

        return end

    def _recorded_wait(self, _name: str, original: Any) -> Any:
        memory, header, still_open = self._ring.memory, self._ring.header, self._sampler.open

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            unwaited = self._unwaited.pop(id(work), ())
            calls = [call for call in unwaited if still_open.get(call.offset) is call]
            result = self._inside(calls, original, (work, *args), kwargs)
            for call in calls:
                if call.stream is None:
                    memory[call.offset] = COMPLETED
                    still_open.pop(call.offset, None)
                    header[CHANGES] += 1
                    continue
                # On a GPU it is the stream that waits, and the host goes on.
                if not call.exact and (stream := device.current_stream(call.stream.device_index)):
                    call.done = device.mark(stream)
                call.state = memory[call.offset] = PENDING
                still_open[call.offset] = call
            return result

        return wait

    def _inside(
        self, calls: Sequence[OpenCall], function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Call a function that may block until these calls can go ahead."""
        if not calls:
            return function(*args, **kwargs)
        memory, header = self._ring.memory, self._ring.header
        for call in calls:
            memory[call.offset] = INSIDE
        header[BLOCKED] += 1
        try:
            return function(*args, **kwargs)
        except BaseException:
            for call in calls:
                self._sampler.open.pop(call.offset, None)
                memory[call.offset] = FAILED
            raise
        finally:
            header[BLOCKED] -= 1

    def _set_hooks(self, on: bool) -> None:
        for group in list(self._sampler.nccl_groups.values()) if self._sampler.hooked else ():
            if on:
                self._hook(group)
            else:
                group.unregister_pre_hook(_HOOK_ID)
                group.unregister_post_hook(_HOOK_ID)

    def _hook(self, group: Any) -> None:
        name, header, in_hooks = group.group_name, self._ring.header, self._in_hooks

        def before(arguments: Any) -> None:
            if (thread := get_ident()) in self._in_wrappers:
                return
            if refused := in_hooks.pop(thread, None):  # It raised, so `after` never came.
                self._ring.memory[refused.offset] = FAILED
                header[BLOCKED] -= 1
            with contextlib.suppress(IndexError, KeyError):
                kind, peer, signature, tensor = sign_hooked(arguments)
                key = name, kind, peer
                if stream := self._streams.get(key) or self._open(key):
                    in_hooks[thread] = self._enter(stream, signature, tensor)

        def after(arguments: Any) -> None:
            if entered := in_hooks.pop(get_ident(), None):
                header[BLOCKED] -= 1
                self._issued([entered], arguments.work, waitable=False)

        group.register_pre_hook(_HOOK_ID, _uncompiled(before))
        group.register_post_hook(_HOOK_ID, _uncompiled(after))

    def _recorded_ddp_setup(self, _name: str, original: Any) -> Any:
        def verify(group: Any, *args: Any, **kwargs: Any) -> Any:
            """Flight Recorder has no entry for it until the communicator exists."""
            unseen = not self._sampler.hooked and hasattr(group, "group_name")
            with self._blocking(group.group_name, "ddp") if unseen else contextlib.nullcontext():
                return original(group, *args, **kwargs)

        return verify

    def _recorded_connect(self, original: Any) -> Any:
        parameters = inspect.signature(original)

        def connect(*args: Any, **kwargs: Any) -> Any:
            given = parameters.bind(*args, **kwargs).arguments
            # The function is private, so torch or a patching library may have changed it.
            if not given.keys() >= {"global_ranks_in_group", "group_size", "group_name"}:
                return original(*args, **kwargs)
            subgroup = given["global_ranks_in_group"]
            members = subgroup or range(given["group_size"])
            if subgroup and self._journal.rank not in members:
                return original(*args, **kwargs)
            name = given["group_name"]
            self._declare(name, members, (given.get("group_desc") or "") if subgroup else "world")
            self._sampler.created[name] = time.time()
            with self._blocking(name, "new_group") if subgroup else contextlib.nullcontext():
                return original(*args, **kwargs)

        return connect

    @contextlib.contextmanager
    def _blocking(self, group: str, name: str) -> Iterator[None]:
        key = (group, name, None)
        if (stream := self._streams.get(key) or self._open(key, on_host=True)) is None:
            yield
            return
        offset = self._enter(stream, f"{name}|||".encode(), None).offset
        outcome = FAILED
        try:
            yield
            outcome = COMPLETED
        finally:
            self._ring.memory[offset] = outcome
            self._ring.header[BLOCKED] -= 1

    def _enter(self, stream: _Stream, signature: bytes, tensor: Any) -> OpenCall:
        stream.seq += 1
        # Hooks aren't told the reduce op, and a call from C++ may meet one from Python.
        stream.history = crc32(signature.replace(b"SUM", b""), stream.history)
        if (error := sys.exc_info()[1]) is not None:
            self._note_handling(stream, error)
        header, sampler = self._ring.header, self._sampler
        header[BLOCKED] += 1
        header[CHANGES] += 1
        offset = self._ring.write(stream.index, stream.seq, time.time(), stream.history, signature)
        sampler.open.pop(offset, None)
        call = OpenCall(offset, stream.issued_as)
        if stream.nccl and tensor is not None and tensor.is_cuda:
            sampler.gpu = tensor.get_device()
        if stream.nccl and sampler.gpu is not None and (tensor is None or tensor.is_cuda):
            # A GPU that has failed must raise in the job's own call, and not in ours.
            with contextlib.suppress(RuntimeError):
                call.stream = device.current_stream(sampler.gpu)
                if call.stream is None:
                    call.state = POSTED  # Asking after captured work would spoil the capture.
                elif sampler.hooked:  # Or it may be queued behind a collective that we don't see.
                    call.began = device.mark(call.stream)
        return call

    def _issued(self, calls: list[OpenCall], work: Any, waitable: bool = True) -> None:
        """Leave the sampler a way to learn when the calls have finished."""
        stream, done, exact = calls[0].stream, None, True
        if stream is not None:
            with contextlib.suppress(RuntimeError):
                done = device.mark(stream) if work is None else device.completion(work)
        if done is None and work is not None:
            exact = False
            # gloo's sends and recvs complete only in their wait.
            done = _while_kept(work) if calls[0].state == PENDING else None
        for call in calls:
            if work is None:
                call.state = COMPLETED if done is None else PENDING
            call.done, call.exact = done, exact
            self._ring.memory[call.offset] = call.state
            self._sampler.open[call.offset] = call
        if work is not None and waitable:
            if len(self._unwaited) > _MOST_UNWAITED:
                self._unwaited.clear()
            self._unwaited[id(work)] = calls

    def _note_handling(self, stream: _Stream, error: BaseException) -> None:
        """A collective in a `finally` may never return, and then the exception is never seen."""
        identity = id(error), type(error).__name__
        if isinstance(error, Exception) and identity != self._handled:
            self._handled = identity
            described = describe_error(error, self._journal.phase)
            self._journal.write("handling", stream=stream.index, seq=stream.seq, error=described)

    def _declare(self, group: str, members: Sequence[int], description: str) -> None:
        if self._members.get(group) != list(members):
            self._members[group] = list(members)
            # A name can be used again, for other members, after the groups were destroyed.
            self._streams = {key: old for key, old in self._streams.items() if key[0] != group}
            self._journal.write("group", name=group, members=list(members), description=description)

    def _declare_registered(self, group: Any, members: dict[int, int]) -> None:
        name = getattr(group, "group_name", None)  # A rank outside the group gets a placeholder.
        if name is None:
            return
        self._declare(name, list(members), getattr(group, "group_desc", ""))
        with contextlib.suppress(RuntimeError, ValueError):
            if device.uses_nccl(group):
                self._sampler.nccl_groups[name] = group
                self._sampler.hooked = hasattr(group, "register_pre_hook")
                if self._sampler.hooked and not self._sampler.paused:
                    self._hook(group)

    def _open(self, key: StreamKey, on_host: bool = False) -> _Stream | None:
        group, kind, peer = key
        peer = None if peer is None else self._members[group][peer]
        index = self._stream_count
        if index == STREAMS:
            return None
        try:
            self._ring.allocate(index)
            self._journal.write("stream", index=index, group=group, holds=kind, peer=peer)
        except OSError:
            return None
        self._stream_count += 1
        nccl = not on_host and group in self._sampler.nccl_groups
        self._streams[key] = _Stream(index, nccl, POSTED if kind in POINT_TO_POINT else PENDING)
        return self._streams[key]


def _while_kept(work: Any) -> device.Query:
    """Whether the work has completed. One that the job has dropped holds nothing up."""
    reference = weakref.ref(work)
    return lambda: (kept := reference()) is None or kept.is_completed()


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of it. Its public way to do so would import all of Dynamo."""
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)
    return function
