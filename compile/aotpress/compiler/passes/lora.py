"""A LoRA's update of a linear layer's result."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from .base import GpuPass, PassContext, same_sizes
from .matmul import flattened, unflattened


class FusedLora(GpuPass):
    """One Triton kernel makes the update, adds it and applies a GELU, so the update is never written."""

    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return context.has_lora and super().applies(context)

    def on_add_lora(
        self, result: Tensor, x: Tensor, down: Tensor, up: Tensor, scales: Tensor
    ) -> Tensor | None:
        if not (self.is_half_on_gpu(result) and result.dtype == x.dtype == down.dtype == up.dtype):
            return None
        low_rank = self.dispatch("linear", x, down)
        low_rank = F.linear(x, down) if low_rank is None else low_rank
        operands = (*map(self._matrix, (result, low_rank)), scales, up)
        self.history.record(updated := self._fused(result, operands, gelu=False), "fused_lora", operands)
        return updated

    def on_gelu(self, x: Tensor, approximate: str = "none") -> Tensor | None:
        origin = self.history.origin(x, "fused_lora")
        fused = self._fused(x, origin.args, gelu=True) if origin and approximate == "tanh" else None
        self.history.record(fused, "lora_gelu", ())
        return fused

    def _matrix(self, x: Tensor) -> Tensor:
        origin = self.history.origin(x, "view")
        is_matrix = origin and origin.args[0].ndim == 2 and same_sizes(origin.args[0].shape[1:], x.shape[-1:])
        return origin.args[0] if origin and is_matrix else flattened(x)

    def _fused(self, like: Tensor, operands: Sequence[Tensor], gelu: bool) -> Tensor:
        from ...kernels.lora import add_lora  # needs Triton, which only a GPU's torch brings

        return unflattened(add_lora(*operands, gelu), like, self.history)
