"""Eager on quantised weights, with the linear layers of their scheme. torchao's own FP8 is far slower."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...precision.schemes import is_quantized, owner_of


def eager(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A call that no graph serves."""
    with QuantizedLinear() if any(map(is_quantized, module.parameters())) else nullcontext():
        return type(module).forward(module, *args, **kwargs)


class QuantizedLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _linear(*args) if func is F.linear and len(args) == 3 and is_quantized(args[1]) else None
        return func(*args, **(kwargs or {})) if result is None else result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    is_recorded = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    if is_recorded or x.dtype != weight.dtype or (scheme := owner_of(weight)) is None:
        return None
    return scheme.linear(x, weight, bias)
