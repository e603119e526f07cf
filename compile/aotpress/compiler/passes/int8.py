"""Linear layers with int8 weights."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...precision.schemes.int8 import Int8
from .base import Pass, PassContext


class DequantizeInt8(Pass):
    """Left to torchao, Inductor picks a kernel for single tokens, which is 300 times slower on a video."""

    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return "int8" in context.schemes

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        return F.linear(x, dequantized(weight), bias) if Int8.owns(weight) else None


def dequantized(weight: Any) -> Tensor:
    dense: Tensor = (weight.qdata * weight.scale.float()).to(weight.dtype)
    return dense
