"""How a trace ends early, and where in the model's code."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
import traceback
from pathlib import Path
from types import FrameType

from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import GuardError, summary

_NOT_THE_MODEL = (
    *("torch", "torchao", "triton", "sympy", "numpy", "typing_extensions", *sys.stdlib_module_names),
    *(
        f"aotpress.{each}"
        for each in ("compiler", "core", "kernels", "lora", "serving", "sources", "tracing")
    ),
)


PLAIN_TORCH = "Write that in plain torch operations, or name `targets` that leave it out."
NEEDS_AUTOGRAD = "it runs autograd"


class Refusal(BaseException):
    """No graph can stand for what the code does here. Not an Exception, which the model might catch."""

    def __init__(self, cause: str, cure: str = "Do that outside this module.") -> None:
        super().__init__(cause)
        self.cure = cure


class Write(Refusal):
    """The code is about to change something that existed before the call."""

    def __init__(self, path: str, outdated: int | None = None) -> None:
        """`outdated` is the index of the first read that each eager call will make find something else."""
        super().__init__(f"it changes `{path}`")
        self.outdated = outdated


class ConcurrentChange(Refusal):
    """Another thread has changed what the code is reading. That says nothing about the next trace."""

    def __init__(self, path: str) -> None:
        super().__init__(f"`{path}` changed while its code was traced")


def explained(error: BaseException) -> GuardError:
    """Why a trace has ended, with the model's line and the cure."""
    cure: str | None = PLAIN_TORCH
    if isinstance(error, GuardOnDataDependentSymNode):
        cause, cure = (
            "it branches on a tensor's values",
            "Use `torch.where`, or move that line out of this module.",
        )
    elif isinstance(error, GuardError | Refusal):
        cause, cure = error.cause if isinstance(error, GuardError) else str(error), error.cure
    else:
        cause = (
            f"{NEEDS_AUTOGRAD if 'require grad' in str(error) else 'it cannot be traced'} ({summary(error)})"
        )
    return GuardError(located(cause, error), cure)


def has_line(message: str) -> bool:
    return bool(re.search(r", at \S+:\d+", message))


def located(message: str, error: BaseException) -> str:
    """With the innermost line of the model's own code in the traceback, if there is one."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_the_models(frame):
            return f"{message}, at {quoted_line(frame.f_code.co_filename, number)}"
    return message


def running_line() -> str:
    """The innermost line of the model's own code that this thread is in, to end a message with."""
    found = (each for each in traceback.walk_stack(sys._getframe()) if is_the_models(each[0]))
    return next((f", at {quoted_line(frame.f_code.co_filename, number)}" for frame, number in found), "")


def is_the_models(frame: FrameType) -> bool:
    parts = str(frame.f_globals.get("__name__")).split(".")
    return parts[0] not in _NOT_THE_MODEL and ".".join(parts[:2]) not in _NOT_THE_MODEL


def forward_line(module: nn.Module) -> str:
    """Where its `forward` begins."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}" if code else type(module).__name__


def quoted_line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{Path(file).name}:{number}" + f": `{text}`" * bool(text)
