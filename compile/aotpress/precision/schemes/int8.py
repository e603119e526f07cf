"""int8 weights with one scale for each output channel. Activations keep their dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .base import Scheme

if TYPE_CHECKING:
    from torch import Tensor


class Int8(Scheme):
    label = "int8"

    def quantize(self, weight: Tensor) -> Tensor:
        from torchao.quantization import Int8Tensor, PerRow

        quantized: Tensor = Int8Tensor.from_hp(weight, PerRow())
        return quantized

    @staticmethod
    def owns(weight: Any) -> bool:
        return (
            type(weight).__name__ == "Int8Tensor"
            and weight.act_quant_kwargs is None
            and getattr(weight, "act_pre_scale", None) is None
            and weight.scale.shape == (weight.qdata.shape[0], 1)
        )
