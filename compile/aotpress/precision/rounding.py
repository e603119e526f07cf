"""Eager in the precision of a graph. By itself it rounds only the weights, which is faster there."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .linear import QuantizedLinear
from .weight import QuantizedWeight


def rounded_activations(module: nn.Module) -> AbstractContextManager[Any]:
    is_needed = any(
        type(each) is QuantizedLinear and each.weight.scheme.matmul_dtype for each in module.modules()
    )
    return _Rounding() if is_needed else nullcontext()


class _Rounding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and isinstance(weight := args[1], QuantizedWeight):
            args = weight.scheme.rounded(args[0]), *args[1:]
        return func(*args, **(kwargs or {}))
