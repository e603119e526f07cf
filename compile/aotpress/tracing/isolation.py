"""Keeps a trace and the rest of the program from seeing each other's modes."""

from __future__ import annotations

import decimal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from typing import Any

import torch

from ..core.calls.call import DEVICES
from ..core.collector import without_collections
from ..core.modules.forward import tracing_in_this_thread
from ..format.operations import TraceOptions
from ..precision.emulation import without_modes
from .autocast import Autocast
from .errors import Refusal


@contextmanager
def isolated(options: TraceOptions) -> Iterator[None]:
    """From the modes of the caller, such as those of ZeroGPU's main process, and from other compilers."""
    compiler: Any = torch.compiler
    with ExitStack() as stack:
        stack.enter_context(without_modes())
        stack.enter_context(without_collections())
        stack.enter_context(tracing_in_this_thread())
        stack.enter_context(compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if options.autograd:
            is_recording = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(is_recording))
        if options.compiling:
            for flag in ("_is_compiling_flag", "_is_exporting_flag"):
                stack.callback(setattr, compiler, flag, before := getattr(compiler, flag))
                setattr(compiler, flag, before or _TrueInThisThread())
        yield


@contextmanager
def leaving_modes_as_they_are(context: Context) -> Iterator[None]:
    """The code may switch these for a while, since they are this thread's own. `context` is a copy."""
    context.run(decimal.getcontext)  # its first use sets a variable, and sympy uses it for symbolic sizes
    variables, gradients = dict(context), torch.is_grad_enabled()
    casts = {each: Autocast.on(each) for each in DEVICES}
    try:
        yield
        if gradients != torch.is_grad_enabled() or casts != {each: Autocast.on(each) for each in DEVICES}:
            raise Refusal("it leaves gradients or autocast switched otherwise than it found them")
        for variable, value in context.items():
            if variables.get(variable, variable) is not value:
                raise Refusal(f"it changes the context variable `{variable.name}`")
    finally:
        torch.set_grad_enabled(gradients)
        for device, cast in casts.items():
            cast.set_on(device)


class _TrueInThisThread:
    """torch has one flag for all threads, and the others are not compiling."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread
