"""8-bit attention that visits only a share of the tiles of keys. A tuned plan sets that share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .base import SparseBackend
from .eight_bit import EightBit

if TYPE_CHECKING:
    from torch import Tensor

    from ...environment import Environment
    from ...kernels.attention.calls import Attention
    from ...kernels.attention.sparsity import Sparsity

_TIE = 0.02
"""Scores that differ by less than this part of their range count as equal. The kernel rounds to bfloat16."""


class BlockSparse(EightBit, SparseBackend):
    def attend_sparsely(self, call: Attention, environment: Environment, sparsity: Sparsity) -> Tensor:
        from ...kernels.attention import forward

        return forward.attention(call, environment.capability, sparsity)

    def sparse_reference(self, call: Attention, environment: Environment, sparsity: Sparsity) -> Tensor:
        """Between equal tiles it follows the kernel."""
        from ...kernels.attention import forward, sparse_reference

        block_m = forward.launch_options(environment.capability)["BLOCK_M"]
        scores = sparse_reference.importance(call, sparsity, block_m)
        spread = (scores - scores.mean(-1, keepdim=True)).abs().amax(-1, keepdim=True)
        scores += _TIE * (spread + 1) * forward.visited(call, environment.capability, sparsity)
        return sparse_reference.attention(call, sparsity, block_m, sparse_reference.best(scores, sparsity))
