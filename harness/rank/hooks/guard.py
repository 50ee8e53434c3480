"""Runs our code inside the job's calls, where it must neither raise nor be compiled."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

Part = TypeVar("Part")
Function = Callable[..., Any]


class Guard:
    def __init__(self) -> None:
        self.errors: dict[str, str] = {}  # by the part that was switched off
        self.active = True
        # Until torch is imported, nothing compiles.
        self._compiling: Callable[[], bool] = bool
        self._set_compiler: Function = lambda _: None
        self._skip: Function = lambda _: None
        os.register_at_fork(after_in_child=lambda: setattr(self, "active", False))

    def know_compiler(self) -> None:
        """torch's public ways to stay uncompiled would import all of Dynamo."""
        import torch

        frames: Any = torch._C._dynamo.eval_frame
        self._compiling, self._set_compiler = torch.compiler.is_compiling, frames.set_eval_frame
        if hasattr(frames, "skip_code"):  # torch before 2.7
            self._skip = frames.skip_code
        else:  # Only this frame, and not those that it calls.
            only = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
            self._skip = lambda code: frames.set_code_exec_strategy(code, only)
        for function in (self.hook(print), self._wrapper(print, print, print)):
            self._skip(function.__code__)

    def safe(self, function: Function, part: str) -> Function:
        """After one exception, no function of the part runs again."""
        errors = self.errors

        def call(*args: Any, **kwargs: Any) -> Any:
            if part in errors:
                return None
            try:
                return function(*args, **kwargs)
            except Exception as error:
                errors[part] = f"{part}.{function.__name__}: {error!r:.200}"
                return None

        return call

    def part(self, part: Part) -> Part:
        """Make its public methods safe. They then return None once one of them has failed."""
        for name, member in vars(type(part)).items():
            if callable(member) and not name.startswith("_"):
                setattr(part, name, self.safe(getattr(part, name), type(part).__name__))
        return part

    def hook(self, function: Function) -> Function:
        """A safe function, as torch may call it. It changes nothing."""

        def call(*args: Any) -> None:
            if not self._compiling() and self.active:
                compiler = self._set_compiler(None)
                try:
                    function(*args)
                finally:
                    self._set_compiler(compiler)

        return call

    def around(
        self, owner: Any, name: str, before: Function, after: Function | None = None
    ) -> None:
        """Call `before(args, kwargs)`, and then `after(what before returned, the result)`.

        Both must be safe. If `before` returns None, `after` is left out. After an exception, the
        result is None.
        """
        if name in vars(owner):
            original = getattr(owner, name)
            wrapper = self._wrapper(original, before, after)
            setattr(owner, name, functools.wraps(original)(wrapper))

    def _wrapper(self, original: Function, before: Function, after: Function | None) -> Function:
        compiling, set_compiler = self._compiling, self._set_compiler

        def call(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not self.active:
                return original(*args, **kwargs)
            compiler = set_compiler(None)
            try:
                token = before(args, kwargs)
            finally:
                set_compiler(compiler)
            if token is None or after is None:
                return original(*args, **kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
            finally:
                compiler = set_compiler(None)
                try:
                    after(token, result)
                finally:
                    set_compiler(compiler)
            return result

        return call
