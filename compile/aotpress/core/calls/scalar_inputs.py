"""Python numbers that a tensor is multiplied by. Those that a program may change become graph inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MULTIPLICATIONS = frozenset(("mul", "multiply", "mul_", "__mul__", "__rmul__", "__imul__"))
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def scalar_position(func: Callable[..., Any], args: Sequence[Any]) -> int | None:
    """Which of `args` is such a number, if a float32 tensor without dims could take its place."""
    if getattr(func, "__name__", "") not in MULTIPLICATIONS or len(args) != 2:
        return None
    for position, other in ((1, args[0]), (0, args[1])):
        if type(args[position]) in (int, float) and isinstance(other, Tensor):
            return position if other.ndim and other.dtype in _DTYPES else None
    return None


def replaced(args: Sequence[Any], position: int, factor: Tensor) -> tuple[Any, ...]:
    return args[1 - position], factor
