"""Attention in the plan's backend, for the calls where the build has measured it to be faster."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...errors import BuildError
from ...kernels.attention.calls import Attention
from ...precision.attention.base import SparseBackend
from .base import Pass, PassContext


class QuantizedAttention(Pass):
    version = 2
    _count = 0

    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return bool(context.quantized_attention)

    def on_scaled_dot_product_attention(self, *args: Any, **kwargs: Any) -> Tensor | None:
        context, index = self.context, self._count
        self._count += 1
        if not (backend := context.backend) or index not in context.quantized_attention:
            return None
        call, sparsity = Attention(*args, **kwargs), index in context.sparse_attention and context.sparsity
        if not backend.supports(call) or (sparsity and not call.is_square()):
            raise BuildError("its attention is of another kind at other sizes", "Remove `attention`.")
        if sparsity and isinstance(backend, SparseBackend):
            return backend.attend_sparsely(call, context.environment, sparsity)
        return backend.attend(call, context.environment)
