"""Elementwise operations that need not run, or not for each token."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .base import GpuPass, Pass, realized, same_sizes


class RemoveDropout(Pass):
    """It costs no time, but it hides from the other passes how its input was made."""

    def on_dropout(self, x: Tensor, *_: Any, training: bool = True, **__: Any) -> Tensor | None:
        return None if training else x


class TanhOnce(GpuPass):
    """The tanh of one row is computed once. Inductor would compute it for each token that it multiplies."""

    def on_tanh(self, x: Tensor) -> Tensor | None:
        is_one_row = same_sizes(x.shape[:-1], [1] * (x.ndim - 1))
        return realized(x.tanh()) if is_one_row and self.is_half_on_gpu(x) else None
