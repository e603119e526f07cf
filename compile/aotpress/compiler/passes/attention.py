"""Attention in 8 bits, for the calls where the build has measured it to be faster."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...errors import BuildError
from ...kernels.attention.calls import Attention
from .base import Pass, PassContext


class QuantizedAttention(Pass):
    version = 2
    _count = 0

    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return bool(context.quantized_attention)

    def on_scaled_dot_product_attention(self, *args: Any, **kwargs: Any) -> Tensor | None:
        from ...kernels.attention.forward import attention  # needs Triton, which only a GPU's torch brings

        self._count += 1
        if self._count - 1 not in self.context.quantized_attention:
            return None
        if not (call := Attention(*args, **kwargs)).fits_8_bits():
            raise BuildError("its attention is of another kind at other sizes. Remove `attention`.")
        return attention(call, self.context.environment.capability)
