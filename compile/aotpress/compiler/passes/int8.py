"""Linear layers with int8 weights."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...precision.schemes.int8 import Int8
from .base import Pass, PassContext, realized

_MAX_ROWS = 4
"""Each row reads the weight again, and a dequantised copy costs five times the bytes of one reading."""


class _Int8Pass(Pass):
    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return "int8" in context.schemes


class FewRowsInt8(_Int8Pass):
    """For a modulation layer. As a sum of products it is one kernel, which reads the weight in 8 bits."""

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        is_fixed = all(isinstance(size, int) for size in x.shape)
        if not (
            Int8.owns(weight) and is_fixed and x.shape[:-1].numel() <= _MAX_ROWS and x.dtype == weight.dtype
        ):
            return None
        result = (realized(x).float()[..., None, :] * weight.qdata).sum(-1) * weight.scale[:, 0]
        return (result if bias is None else result + bias).to(x.dtype)  # type: ignore[no-any-return]


class DequantizeInt8(_Int8Pass):
    """Inductor writes the weight in the model's dtype with one kernel, and the matmul is an ordinary one."""

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        return F.linear(x, dequantized(weight), bias) if Int8.owns(weight) else None


def dequantized(weight: Any) -> Tensor:
    dense: Tensor = (weight.qdata * weight.scale.float()).to(weight.dtype)
    return dense
