"""How a trace ends early, and where in the model's code."""

from __future__ import annotations

import inspect
import linecache
import sys
import traceback
from pathlib import Path

from torch import nn

_NOT_THE_MODEL = (
    *("torch", "torchao", "triton", "sympy", *sys.stdlib_module_names),
    *(f"aotpress.{each}" for each in ("compiler", "core", "serving", "sources", "tracing")),
)


class Refusal(BaseException):
    """No graph can stand for what the code does here. Not an Exception, which the model might catch."""


def located(message: str, error: BaseException) -> str:
    """With the innermost line of the model's own code in the traceback, if there is one."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        parts = str(frame.f_globals.get("__name__")).split(".")
        if parts[0] not in _NOT_THE_MODEL and ".".join(parts[:2]) not in _NOT_THE_MODEL:
            return f"{message}, at {_line(frame.f_code.co_filename, number)}"
    return message


def forward_line(module: nn.Module) -> str:
    """Where its `forward` begins."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}" if code else type(module).__name__


def _line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{Path(file).name}:{number}" + f": `{text}`" * bool(text)
