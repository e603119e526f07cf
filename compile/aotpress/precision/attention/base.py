"""What an attention backend has to say about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import PlanPart

if TYPE_CHECKING:
    from torch import Tensor

    from ...environment import Environment
    from ...kernels.attention.calls import Attention
    from ...kernels.attention.sparsity import Sparsity


class AttentionBackend(PlanPart, ABC):
    min_speedup: ClassVar[float] = 1.05
    """It loses precision, so a call keeps it only if it measures this much faster than torch's kernel."""
    tolerance: ClassVar[float] = 0.01
    """The gate's bound on the distance from `reference`. Rounding to bfloat16 makes a fifth of it."""
    reference_label: ClassVar[Literal["float32", "8-bit reference"]] = "float32"

    @abstractmethod
    def supports(self, call: Attention) -> bool:
        """Whether it computes this kind of call. In a trace, the answer becomes a condition of the graph."""

    @abstractmethod
    def attend(self, call: Attention, environment: Environment) -> Tensor:
        """What goes into the graph."""

    def rounded(self, call: Attention) -> Attention:
        """`call` with its inputs as the kernel sees them. The gate runs the eager block with these."""
        return call

    def reference(self, call: Attention) -> Tensor:
        """What `attend` has to compute, in plain PyTorch and in float32."""
        return self.rounded(call).mapped(lambda each: each.float()).run()


class SparseBackend(AttentionBackend):
    """It can also skip a part of self-attention. Its graphs take a `Sparsity` as further inputs."""

    @abstractmethod
    def attend_sparsely(self, call: Attention, environment: Environment, sparsity: Sparsity) -> Tensor:
        """In place of `attend`, which it equals at a share of one."""

    @abstractmethod
    def sparse_reference(self, call: Attention, environment: Environment, sparsity: Sparsity) -> Tensor:
        """What `attend_sparsely` has to compute, in float32."""
