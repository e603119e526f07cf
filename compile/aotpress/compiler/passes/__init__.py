"""The registry of graph passes. Importing it does not import torch.

A pass replaces operations while a module is traced, with ones that compute the same and run faster. The gate
holds it to that, because the eager run there has no passes.
"""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ...config import suggestion
from ...errors import ConfigError

if TYPE_CHECKING:
    from .base import Pass, PassContext

PASSES = {
    "complex_rotary": "rotary:ComplexRotary",
    "rotary_flip": "rotary:RotaryFlip",
    "fused_norm_rotary": "norm_rotary:FusedNormRotary",
    "quantized_attention": "attention:QuantizedAttention",
    "channels_last": "channels_last:ChannelsLast",
    "remove_dropout": "elementwise:RemoveDropout",
    "tanh_once": "elementwise:TanhOnce",
    "fused_lora": "lora:FusedLora",
    "gelu_epilogue": "matmul:GeluEpilogue",
    "few_rows_int8": "int8:FewRowsInt8",
    "dequantize_int8": "int8:DequantizeInt8",
    "fused_fp8_quantization": "fp8:FusedFp8Quantization",
    "split_concat_matmul": "matmul:SplitConcatMatmul",
    "fp8_matmul": "fp8:Fp8Matmul",
    "matmul_into_concat": "matmul:MatmulIntoConcat",
    "concat_channels_last": "cpu:ConcatChannelsLast",
    "group_norm_by_channel": "cpu:GroupNormByChannel",
    "fused_upsample": "cpu:FusedUpsample",
    "winograd_convolution": "cpu:WinogradConvolution",
    "linear_as_convolution": "cpu:LinearAsConvolution",
}
"""From a pass's name to `module:Class` in this package. An operation is offered to them in this order."""

ALL = "*"

Passes = Mapping[str, "type[Pass]"]


def require_known(switches: Mapping[str, bool]) -> None:
    for name in switches.keys() - {ALL, *PASSES}:
        raise ConfigError(f"There is no pass named `{name}`. {suggestion(name, PASSES)}")


def switched_on(switches: Mapping[str, bool]) -> Passes:
    """`switches` is a config's `passes` table."""
    names = (name for name in PASSES if switches.get(name, switches.get(ALL, True)))
    return {name: resolve_name(f"{__name__}.{PASSES[name]}") for name in names}


def applicable(passes: Passes, context: PassContext) -> Passes:
    return {name: each for name, each in passes.items() if each.applies(context)}
