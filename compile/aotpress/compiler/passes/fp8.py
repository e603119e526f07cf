"""Linear layers in FP8, and the per-token quantisation of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...precision.schemes.base import MIN_AMAX
from ...precision.schemes.fp8 import Fp8
from .base import Pass, PassContext, realized, same_sizes
from .history import CASTS, RESHAPES, Op
from .matmul import flattened, unflattened
from .norm_rotary import RMS_NORMS

_FUSED_WIDTHS = range(1025, 16385)
"""Inductor keeps a narrower token in registers by itself, and a wider one does not fit there."""
_MAX_WIDTH_WITH_BIAS = 6144
_VIEWS = (*CASTS, *RESHAPES, "contiguous", "getitem", "permute", "transpose")
_BARE_NORM = Op("layer_norm", "x", ("width",), weight=None, bias=None, eps="eps")
_PROLOGUES = (
    ("gelu", Op("gelu", "x", approximate="form")),
    ("swiglu", Op("mul", Op("silu", "x", inplace="inplace"), "gain")),
    ("layer_norm", Op("layer_norm", "x", ("width",), weight="gain", bias="shift", eps="eps")),
    ("layer_norm", Op("add", Op("mul", _BARE_NORM, "gain"), "shift")),
    *(("rms_norm", each) for norm in RMS_NORMS for each in (norm, Op("mul", norm, "gain"))),
)


class _Quantized(NamedTuple):
    source: Tensor
    """Holding it keeps its id from being used again."""
    tokens: Tensor  # (tokens, width) in FP8
    scales: Tensor  # (tokens, 1)


class _Fp8Pass(Pass):
    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return "fp8" in context.schemes


class Fp8Matmul(_Fp8Pass):
    """A scaled FP8 matmul. Layers with one input (q, k and v) share its quantisation."""

    version = 2

    @cached_property
    def _inputs(self) -> dict[tuple[int, int, float], _Quantized]:
        return {}

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        matrix = self.on_linear_slice(x, weight, slice(0, x.shape[-1]), bias)
        return None if matrix is None else unflattened(matrix, x, self.history)

    def on_linear_slice(self, x: Tensor, weight: Any, columns: slice, bias: Tensor | None) -> Tensor | None:
        if not Fp8.owns(weight):
            return None
        min_amax, fast_accum = MIN_AMAX, True
        if Fp8.is_torchaos(weight):
            min_amax, fast_accum = weight.act_quant_kwargs.hp_value_lb or 0.0, weight.mm_config.use_fast_accum
        if (key := (id(x), x._version, min_amax)) not in self._inputs:
            quantized = self.dispatch("quantize_per_token", x, min_amax) or _quantize_per_token(x, min_amax)
            self._inputs[key] = _Quantized(x, *quantized)
        # With a bias, Hopper's cuBLAS has no kernel for a few dozen wide rows. Such a layer ends an MLP, so
        # Inductor adds the bias in the kernel of the residual.
        is_wide = x.shape[-1] > _MAX_WIDTH_WITH_BIAS and self.context.environment.capability == 90
        result = torch._scaled_mm(
            self._inputs[key].tokens,
            weight.qdata[:, columns].t(),
            self._inputs[key].scales,
            weight.scale.t(),
            None if is_wide else bias,
            out_dtype=x.dtype,
            use_fast_accum=fast_accum,
        )
        return result + bias if is_wide and bias is not None else result


class FusedFp8Quantization(_Fp8Pass):
    """One Triton kernel quantises a token, with the activation or norm before it. It needs `fp8_matmul`.

    The kernel reads a wide token once. Inductor would read it again for each sum and each maximum.
    """

    version = 3
    uncounted = ("linear",)

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        """Where the kernel joins the channels, one matmul is faster than `split_concat_matmul`'s two."""
        if not (Fp8.owns(weight) and self._sides(x)):
            return None
        matrix = self.dispatch("linear_slice", x, weight, slice(0, x.shape[-1]), bias)
        return None if matrix is None else unflattened(matrix, x, self.history)

    def on_quantize_per_token(self, x: Tensor, min_amax: float) -> tuple[Tensor, Tensor] | None:
        left, right = self._sides(x) or (None, x)
        if not (self._fits(x) and (source := self._source(right))):
            return None
        from ...kernels.quantize import (
            quantize_fp8_per_token,  # needs Triton, which only a GPU's torch brings
        )

        prologue, found = source
        if "weight" in found:
            found["gain"] = found["weight"].float() * found.get("gain", 1)
        vectors = torch.broadcast_tensors(*(found[name] for name in ("gain", "shift") if name in found))
        above, below = self._streams(found["x"]) or (None, found["x"])
        quantized: tuple[Tensor, Tensor] = quantize_fp8_per_token(
            flattened(below),
            min_amax,
            prologue,
            *map(flattened, vectors),
            eps=found.get("eps", 0.0),
            above=None if above is None else flattened(above),
            left=None if left is None else flattened(left),
        )
        return quantized

    def _fits(self, x: Tensor) -> bool:
        return self.is_half_on_gpu(x) and isinstance(x.shape[-1], int) and x.shape[-1] in _FUSED_WIDTHS

    def _source(self, x: Tensor) -> tuple[str, dict[str, Any]] | None:
        """The prologue and its variables. Inductor can fuse the quantisation with whatever else made `x`."""
        if self.history.origin(x, "lora_gelu"):  # its GELU is in that kernel already
            return "", {"x": x}
        attention = self.history.origin(self.history.before(x, _VIEWS), "scaled_dot_product_attention")
        return ("", {"x": x}) if attention else self._prologue(x)

    def _sides(self, x: Tensor) -> Sequence[Tensor]:
        """The two parts of its channels, such as attention's and an MLP's, if the kernel makes the second."""
        parts = self._two_parts(x, x.ndim - 1)
        fits = parts and self._fits(x) and parts[0].shape[-1] % 16 == 0 and self._source(parts[1])
        return parts if fits else ()

    def _streams(self, x: Tensor) -> Sequence[Tensor]:
        """The two parts of one sample's tokens, such as the text's and the image's."""
        return self._two_parts(x, 1) if x.ndim == 3 and same_sizes(x.shape[:1], (1,)) else ()

    def _two_parts(self, x: Tensor, dim: int) -> Sequence[Tensor]:
        parts, along = self.history.concatenated(x)
        fits = along in (dim, dim - x.ndim) and [part.dtype for part in parts] == [x.dtype] * 2
        return parts if fits else ()

    def _prologue(self, x: Tensor) -> tuple[str, dict[str, Any]] | None:
        """Its name and variables, if the kernel computes exactly what made `x`."""
        for name, pattern in _PROLOGUES:
            if not (found := self.history.match(pattern, x)) or not same_sizes(found["x"].shape, x.shape):
                continue
            operands = [found[each] for each in ("weight", "gain", "shift") if each in found]
            if (
                all((_is_whole if name == "swiglu" else _is_per_sample)(each, x) for each in operands)
                and (found.get("form", "tanh"), found.get("width", x.shape[-1])) == ("tanh", x.shape[-1])
                and isinstance(found.get("eps", 0.0), float)
            ):
                return name, found
        return None


def _quantize_per_token(x: Tensor, min_amax: float) -> tuple[Tensor, Tensor]:
    tokens, largest = flattened(x).float(), torch.finfo(torch.float8_e4m3fn).max
    scales = tokens.abs().amax(-1, keepdim=True).clamp(min=min_amax) / largest
    return realized((tokens * scales.reciprocal()).to(torch.float8_e4m3fn)), realized(scales)


def _is_per_sample(value: Any, x: Tensor) -> bool:
    """Whether it is one vector for all the tokens of a sample in `x`."""
    if not isinstance(value, Tensor) or value.ndim > x.ndim:
        return False
    shape = (1,) * (x.ndim - value.ndim) + tuple(value.shape)
    return any(same_sizes(shape, (batch, *[1] * (x.ndim - 2), x.shape[-1])) for batch in (1, x.shape[0]))


def _is_whole(value: Any, x: Tensor) -> bool:
    """Whether it is a tensor like `x`. Half of a wider one would have to be copied first."""
    return isinstance(value, Tensor) and same_sizes((*value.shape, *value.stride()), (*x.shape, *x.stride()))
