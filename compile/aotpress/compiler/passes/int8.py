"""Linear layers with int8 weights."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...precision.schemes.int8 import Int8
from .base import Pass, PassContext

_MAX_ROWS = 4
"""Each row reads the weight again, and a dequantised copy costs five times the bytes of one reading."""


class _Int8Pass(Pass):
    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return "int8" in context.schemes


class FewRowsInt8(_Int8Pass):
    """For a modulation layer. One Triton kernel reads the weight in 8 bits, and writes no copy of it."""

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        has_few_rows = all(isinstance(size, int) for size in x.shape) and x.shape[:-1].numel() <= _MAX_ROWS
        if not (Int8.owns(weight) and has_few_rows and self.is_half_on_gpu(x) and x.dtype == weight.dtype):
            return None
        from ...kernels.few_rows import int8_linear_few_rows  # needs Triton, which only a GPU's torch brings

        result: Tensor = int8_linear_few_rows(x.reshape(-1, x.shape[-1]), weight.qdata, weight.scale, bias)
        return result.view(*x.shape[:-1], -1)


class DequantizeInt8(_Int8Pass):
    """Inductor writes the weight in the model's dtype with one kernel, and the matmul is an ordinary one."""

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        return F.linear(x, dequantized(weight), bias) if Int8.owns(weight) else None


def dequantized(weight: Any) -> Tensor:
    dense: Tensor = (weight.qdata * weight.scale.float()).to(weight.dtype)
    return dense
