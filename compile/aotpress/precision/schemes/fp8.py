"""FP8 (e4m3) weights with one scale for each output channel, and activations with one for each token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from .base import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_MIN_AMAX = 1e-12
"""Each row is divided by its largest magnitude, so without a floor a row of zeros would become NaN."""


class Fp8(Scheme):
    label = "FP8"
    min_capability = 89
    layers = "`nn.Linear` layers in bfloat16 whose two sizes are multiples of 16"
    matmul_dtype = "float8_e4m3fn"
    # Despite its name, this option also lets an untuned FP8 matmul write straight into a concatenation.
    inductor_options: ClassVar[Mapping[str, Any]] = {"max_autotune_allow_flexible_layouts": True}

    def quantize(self, weight: Tensor) -> Tensor | None:
        """It avoids `quantize_`, which changes Inductor's global settings and has no floor for weights."""
        import torch
        from torchao.float8.inference import Float8MMConfig
        from torchao.quantization import Float8Tensor
        from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

        if weight.dtype is not torch.bfloat16 or any(size % 16 for size in weight.shape):
            return None
        quantized: Tensor = Float8Tensor.from_hp(
            weight,
            hp_value_lb=_MIN_AMAX,
            mm_config=Float8MMConfig(use_fast_accum=True),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(hp_value_lb=_MIN_AMAX),
        )
        return quantized

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        """In the model's dtype. Quantising the activations takes so many launches that the GPU waits."""
        import torch

        return torch.nn.functional.linear(x, weight.qdata.to(x.dtype).mul_(weight.scale.to(x.dtype)), bias)

    @staticmethod
    def owns(weight: Any) -> bool:
        import torch

        activations = getattr(weight, "act_quant_kwargs", None)
        return (
            type(weight).__name__ == "Float8Tensor"
            and activations is not None
            and (type(activations.granularity).__name__, activations.hp_value_ub) == ("PerRow", None)
            and weight.qdata.dtype == activations.float8_dtype == torch.float8_e4m3fn
            and weight.scale.shape == (weight.qdata.shape[0], 1)
        )
