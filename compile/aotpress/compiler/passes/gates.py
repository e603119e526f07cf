"""The gates that scale a residual branch."""

from __future__ import annotations

from torch import Tensor

from .base import GpuPass, realized, same_sizes


class TanhOnce(GpuPass):
    """The tanh of one row is computed once. Inductor would compute it for each token that it multiplies."""

    def on_tanh(self, x: Tensor) -> Tensor | None:
        is_one_row = same_sizes(x.shape[:-1], [1] * (x.ndim - 1))
        return realized(x.tanh()) if is_one_row and self.is_half_on_gpu(x) else None
