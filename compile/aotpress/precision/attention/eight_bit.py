"""Attention with q and k in int8, and with v and the probabilities in FP8."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .base import AttentionBackend

if TYPE_CHECKING:
    from torch import Tensor

    from ...environment import Environment
    from ...kernels.attention.calls import Attention


class EightBit(AttentionBackend):
    label = "8-bit attention"
    min_capability = 89
    reference_label = "8-bit reference"

    def supports(self, call: Attention) -> bool:
        q, k, v = call[:3]
        if call.dropout_p or call.is_causal or not q.ndim == k.ndim == v.ndim == 4:
            return False
        batch, heads, _, head_dim = q.shape
        return (
            q.dtype == k.dtype == v.dtype
            and q.itemsize == 2
            and (call.scale is None or (type(call.scale) is float and call.scale > 0))
            and head_dim in (64, 128)
            and k.shape == v.shape == (batch, heads, k.shape[2], head_dim)
            and call.masks_only_padding()
        )

    def attend(self, call: Attention, environment: Environment) -> Tensor:
        from ...kernels.attention import forward

        return forward.attention(call, environment.capability)

    def rounded(self, call: Attention) -> Attention:
        from ...kernels.attention import reference

        return reference.rounded(call)

    def reference(self, call: Attention) -> Tensor:
        from ...kernels.attention import reference

        return reference.attention(call)
