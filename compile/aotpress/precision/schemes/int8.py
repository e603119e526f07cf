"""int8 weights with one scale for each output channel. Activations keep their dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .base import Scheme, row_scales

if TYPE_CHECKING:
    from torch import Tensor

_UNSET = ("act_pre_scale", "act_quant_kwargs", "act_quant_scale", "act_quant_zero_point")


class Int8(Scheme):
    label = "int8"

    def quantize(self, rows: Tensor) -> dict[str, Tensor]:
        """The zero points are zeros. Graphs take them as inputs, since torchao's tensor has them."""
        scale = row_scales(rows, 127)
        qdata = (rows.float() / scale).round_().char()
        return {"qdata": qdata, "scale": scale, "zero_point": qdata.new_zeros(scale.shape)}

    def fingerprint(self, width: int) -> dict[str, str]:
        """That of torchao's tensor, so that one graph serves both."""
        return {
            "": "Int8Tensor",
            **{f".{name}": "None" for name in _UNSET},
            **{".block_size": "2 items", ".block_size.0": "1", ".block_size.1": str(width)},
            ".reduce_range": "False",
        }

    @staticmethod
    def is_torchaos(weight: Any) -> bool:
        return (
            type(weight).__name__ == "Int8Tensor"
            and weight.act_quant_kwargs is None
            and getattr(weight, "act_pre_scale", None) is None
            and weight.scale.shape == (weight.qdata.shape[0], 1)
        )
