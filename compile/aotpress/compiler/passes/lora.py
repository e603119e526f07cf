"""A LoRA's update of a linear layer's result."""

from __future__ import annotations

from torch import Tensor

from .base import GpuPass, PassContext
from .matmul import unflattened


class FusedLora(GpuPass):
    """One Triton kernel makes the update, adds it and applies a GELU, so the update is never written."""

    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return context.has_lora and super().applies(context)

    def on_add_lora(self, result: Tensor, low_rank: Tensor, scales: Tensor, up: Tensor) -> Tensor | None:
        return self._fused(result, low_rank, scales, up, gelu=False)

    def on_gelu(self, x: Tensor, approximate: str = "none") -> Tensor | None:
        origin = self.history.origin(x, "add_lora")
        fused = self._fused(*origin.args, gelu=True) if origin and approximate == "tanh" else None
        self.history.record(fused, "lora_gelu", ())
        return fused

    def _fused(
        self, result: Tensor, low_rank: Tensor, scales: Tensor, up: Tensor, *, gelu: bool
    ) -> Tensor | None:
        if not (self.is_half_on_gpu(result) and result.dtype == low_rank.dtype == up.dtype):
            return None
        from .kernels import add_lora  # needs Triton, which only a GPU's torch brings

        matrices = (each.reshape(-1, each.shape[-1]) for each in (result, low_rank))
        return unflattened(add_lora(*matrices, scales, up, gelu), result, self.history)
