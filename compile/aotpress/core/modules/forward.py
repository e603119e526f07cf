"""A module's own `forward`, and replacing it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

PATCHED = ("forward", "__getstate__")
"""The attributes that loading sets on a module."""


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


class ForwardWrapper:
    """Base class of a replacement `forward` that computes what the class's own does."""

    __slots__ = ("module",)
    module: nn.Module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Keeps `inspect.signature(module.forward)` as it was: pipelines read it."""
        return original_forward(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled module gets its class's own `forward` back."""
        return getattr, (self.module, "forward")


@contextmanager
def tracing_in_this_thread() -> Iterator[None]:
    """A patched module inside a traced one has to show its operations."""
    _thread.is_tracing = True
    try:
        yield
    finally:
        _thread.is_tracing = False


def is_traced() -> bool:
    return torch.compiler.is_compiling() or _thread.is_tracing


def original_forward(module: nn.Module) -> Callable[..., Any]:
    """The class's own `forward`, whatever the instance has been patched with."""
    forward: Callable[..., Any] = type(module).forward.__get__(module)
    return forward


def has_original_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is None or is_own_forward(forward, module)


def is_own_forward(function: object, module: nn.Module) -> bool:
    if isinstance(function, MethodType):
        return function.__self__ is module and function.__func__ is type(module).forward
    return isinstance(function, ForwardWrapper) and function.module is module


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """Give each module another `forward` for a while. None stands for its class's own."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        _set_forwards(forwards)
        yield
    finally:
        _set_forwards(before)


def _set_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> None:
    for module, forward in forwards.items():
        vars(module).pop("forward", None)
        if forward is not None:
            module.forward = forward
