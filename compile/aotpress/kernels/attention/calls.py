"""The calls of attention that a `forward` makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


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

    def masks_only_padding(self) -> bool:
        """Whether it has no mask, or one that hides some keys from all the queries of a sample."""
        mask, batch, keys = self.attn_mask, self.query.shape[0], self.key.shape[2]
        return mask is None or (
            mask.dtype is torch.bool and mask.shape in ((1, 1, 1, keys), (batch, 1, 1, keys))
        )

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Attention:
        return self._replace(query=change(self.query), key=change(self.key), value=change(self.value))

    def of_tokens(self, tokens: Tensor) -> Attention:
        """For self-attention, with the tokens at these indices."""
        mask = None if self.attn_mask is None else self.attn_mask[..., tokens]
        return self.mapped(lambda each: each[:, :, tokens])._replace(attn_mask=mask)

    def is_square(self) -> bool:
        """Whether there are as many queries as keys, as in self-attention."""
        return self.query.shape[2] == self.key.shape[2]

    def valid_keys(self) -> Tensor | None:
        """The padding mask as (batch, keys)."""
        return None if self.attn_mask is None else self.attn_mask[:, 0, 0].expand(len(self.key), -1)

    def softmax_scale(self) -> float:
        return float(self.query.shape[-1] ** -0.5 if self.scale is None else self.scale)


class AttentionCalls(TorchFunctionMode):
    """Counts them, and lets `replace` change each before it runs, or give its result."""

    def __init__(self, replace: Callable[[int, Attention], Attention | Tensor]) -> None:
        super().__init__()
        self._replace = replace
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self._count += 1
        found = self._replace(self._count - 1, Attention(*args, **(kwargs or {})))
        return found.run() if isinstance(found, Attention) else found
