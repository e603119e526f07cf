"""Attention in the plan's backend, for the calls where the build has measured it to be faster."""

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
        self._count += 1
        if not (backend := self.context.backend) or self._count - 1 not in self.context.quantized_attention:
            return None
        if not backend.supports(call := Attention(*args, **kwargs)):
            raise BuildError("its attention is of another kind at other sizes", "Remove `attention`.")
        return backend.attend(call, self.context.environment)
