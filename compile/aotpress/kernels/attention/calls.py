"""The calls of attention that a `forward` makes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

HEAD_DIMS = (64, 128)


class Attention(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor  # (batch, heads, queries, head_dim)
    key: Tensor  # (batch, heads, keys, head_dim)
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def run(self) -> Tensor:
        return F.scaled_dot_product_attention(**self._asdict())

    def fits_8_bits(self) -> bool:
        """Whether the 8-bit kernel computes this kind of call. In a trace, the answer becomes a condition."""
        q, k, v, mask = self[:4]
        if self.dropout_p or self.is_causal or not q.ndim == k.ndim == v.ndim == 4:
            return False
        batch, heads, _, head_dim = q.shape
        return (
            q.dtype == k.dtype == v.dtype
            and q.dtype in (torch.bfloat16, torch.float16)
            and (self.scale is None or (type(self.scale) is float and self.scale > 0))
            and head_dim in HEAD_DIMS
            and k.shape == v.shape == (batch, heads, k.shape[2], head_dim)
            and (mask is None or _is_padding_mask(mask, batch, k.shape[2]))
        )

    def valid_keys(self) -> Tensor | None:
        """The padding mask as (batch, keys)."""
        return None if self.attn_mask is None else self.attn_mask[:, 0, 0].expand(len(self.key), -1)

    def softmax_scale(self) -> float:
        return float(self.query.shape[-1] ** -0.5 if self.scale is None else self.scale)


class AttentionCalls(TorchFunctionMode):
    """Counts them, and lets `replace` change each before it runs."""

    def __init__(self, replace: Callable[[int, Attention], Attention]) -> None:
        super().__init__()
        self._replace = replace
        self._count = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self._count += 1
        return self._replace(self._count - 1, Attention(*args, **(kwargs or {}))).run()


def _is_padding_mask(mask: Tensor, batch: int, keys: int) -> bool:
    return mask.dtype is torch.bool and mask.shape in ((1, 1, 1, keys), (batch, 1, 1, keys))
