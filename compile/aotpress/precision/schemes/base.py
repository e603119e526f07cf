"""What a quantisation scheme has to say about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import PlanPart

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from ..weight import QuantizedWeight

MIN_AMAX = 1e-12
"""Each row is divided by its largest magnitude, so without a floor a row of zeros would become NaN."""


class Scheme(PlanPart, ABC):
    layers: ClassVar[str] = "any `nn.Linear` layer"
    """The layers that it `takes`, in words."""
    matmul_dtype: ClassVar[str | None] = None
    """The dtype that its matmuls compute in, if that is not the model's."""
    inductor_options: ClassVar[Mapping[str, Any]] = {}

    def takes(self, weight: Tensor) -> bool:
        return True

    @abstractmethod
    def quantize(self, rows: Tensor) -> dict[str, Tensor]:
        """Some rows of a weight as `qdata`, `scale` and any further tensors, each with as many rows."""

    def dequantize(self, tensors: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        values: Tensor = tensors["qdata"].to(dtype).mul_(_exactly_in(tensors["scale"], dtype))
        return values

    def rounded(self, x: Tensor) -> Tensor:
        """A layer's input as the graphs round it."""
        return x

    def fingerprint(self, width: int) -> dict[str, str]:
        """What stands for such a weight in a module's fingerprint, besides its tensors."""
        return {"": type(self).__name__}

    @staticmethod
    def is_torchaos(weight: Any) -> bool:
        """Whether torchao has quantised `weight` as this scheme would."""
        return False

    @classmethod
    def owns(cls, weight: Any) -> bool:
        return type(getattr(weight, "scheme", None)) is cls or cls.is_torchaos(weight)

    def quantized(self, weight: Tensor) -> QuantizedWeight:
        from ..chunks import quantize_in_chunks
        from ..weight import QuantizedWeight

        return QuantizedWeight(self, quantize_in_chunks(weight, self), weight.shape, weight.dtype)


def row_scales(rows: Tensor, largest: float) -> Tensor:
    """In float32, with values that bfloat16 holds exactly."""
    return (rows.abs().amax(-1, keepdim=True).float().clamp(min=MIN_AMAX) / largest).bfloat16().float()


def _exactly_in(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel with one dtype is faster, but small scales underflow in float16."""
    return scales if str(dtype) == "torch.float16" else scales.to(dtype)
