"""FP8 (e4m3) weights with one scale for each output channel, and activations with one for each token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from .base import MIN_AMAX, Scheme, row_scales

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST = 448


class Fp8(Scheme):
    label = "FP8"
    min_capability = 89
    layers = "`nn.Linear` layers in bfloat16 whose two sizes are multiples of 16"
    matmul_dtype = "float8_e4m3fn"
    # Despite its name, this option also lets an untuned FP8 matmul write straight into a concatenation.
    inductor_options: ClassVar[Mapping[str, Any]] = {"max_autotune_allow_flexible_layouts": True}

    def takes(self, weight: Tensor) -> bool:
        import torch

        return weight.dtype is torch.bfloat16 and not any(size % 16 for size in weight.shape)

    def quantize(self, rows: Tensor) -> dict[str, Tensor]:
        import torch

        scale = row_scales(rows, _LARGEST)
        return {"qdata": (rows.float() / scale).to(torch.float8_e4m3fn), "scale": scale}

    def rounded(self, x: Tensor) -> Tensor:
        return self.dequantize(self.quantize(x), x.dtype)

    def fingerprint(self, width: int) -> dict[str, str]:
        """That of torchao's tensor, so that one graph serves both."""
        activations = {
            "": "QuantizeTensorToFloat8Kwargs",
            ".float8_dtype": "torch.float8_e4m3fn",
            ".granularity": "PerRow",
            ".granularity.dim": "-1",
            ".hp_value_lb": repr(MIN_AMAX),
            ".hp_value_ub": "None",
            ".kernel_preference": "KernelPreference.AUTO",
            ".mm_config": "None",
        }
        return {
            "": "Float8Tensor",
            **{f".act_quant_kwargs{path}": each for path, each in activations.items()},
            **{".block_size": "2 items", ".block_size.0": "1", ".block_size.1": str(width)},
            ".kernel_preference": "KernelPreference.AUTO",
            **{
                ".mm_config": "3 items",
                ".mm_config.0": "False",
                ".mm_config.1": "True",
                ".mm_config.2": "False",
            },
        }

    @staticmethod
    def is_torchaos(weight: Any) -> bool:
        import torch

        activations = getattr(weight, "act_quant_kwargs", None)
        return (
            type(weight).__name__ == "Float8Tensor"
            and activations is not None
            and (type(activations.granularity).__name__, activations.hp_value_ub) == ("PerRow", None)
            and weight.qdata.dtype == activations.float8_dtype == torch.float8_e4m3fn
            and weight.scale.shape == (weight.qdata.shape[0], 1)
        )
