"""What a quantisation scheme has to say about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import PlanPart

if TYPE_CHECKING:
    from torch import Tensor


class Scheme(PlanPart, ABC):
    layers: ClassVar[str] = "any `nn.Linear` layer"
    """The layers that `quantize` accepts, in words."""
    matmul_dtype: ClassVar[str | None] = None
    """The dtype that its matmuls compute in, if that is not the model's."""
    inductor_options: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def quantize(self, weight: Tensor) -> Tensor | None:
        """A linear layer's weight as a torchao tensor, or None to leave the layer as it is."""

    @staticmethod
    @abstractmethod
    def owns(weight: Any) -> bool:
        """Whether `weight` is laid out as `quantize` would lay it out."""

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        """For a call that falls back to eager. None leaves it to torchao."""
        return None

    @staticmethod
    def reference(weight: Any) -> Tensor:
        """The values of a quantised weight in float32. The gate's reference run computes with them."""
        import torch

        values: Tensor = weight.dequantize(torch.float32)
        return values
