"""What a UNet spends its time on beside the convolutions, on a CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...precision.schemes import is_quantized
from .base import LayoutPass, PassContext, realized

_MIN_CHANNELS = 64
_MIN_ROWS = 256
_MIN_WINOGRAD_PIXELS = 1024
"""With fewer, transforming the weights on each call takes what the convolution saves."""

# From Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
_WINOGRAD_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_WINOGRAD_FILTER = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_WINOGRAD_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


class _CpuPass(LayoutPass):
    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return context.environment.device == "cpu"


class ConcatChannelsLast(_CpuPass):
    """Inductor would write a skip connection's channels first, for the next convolution to turn back."""

    def on_cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
        if dim != 1 or not all(map(_is_a_feature_map, tensors)):
            return None
        self._has_matched = True
        return torch.cat([each.movedim(1, -1) for each in tensors], -1).movedim(-1, 1)


class GroupNormByChannel(_CpuPass):
    """Sums each channel first. In channels-last, a group's few channels would not fill a vector."""

    def on_group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if (
            weight is None
            or bias is None
            or x.ndim not in (3, 4)
            or not _is_inference_in_float32(x, weight, bias)
        ):
            return None
        _, channels, *sides = x.shape
        pixels = math.prod(sides)
        if not (_at_least(channels, _MIN_CHANNELS) and _at_least(pixels, _MIN_ROWS)):
            return None
        # As matmuls, since Inductor fails to fuse a sum over a group with spreading it back.
        index = torch.arange(channels, device=x.device)
        members = (index[:, None] // (channels // groups) == index[:groups]).to(x.dtype)

        def group_mean(values: Tensor) -> Tensor:
            for _ in sides:
                values = values.sum(-2)
            means = values @ members @ members.T / (pixels * channels // groups)
            return means.view(-1, *[1] * len(sides), channels)

        centred = x.movedim(1, -1) - group_mean(x.movedim(1, -1))
        gain = realized(torch.rsqrt(group_mean(centred.square()) + eps) * weight)
        self._has_matched = True
        return (centred * gain + bias).movedim(-1, 1)


class FusedUpsample(_CpuPass):
    """After doubling, a 3x3 kernel meets only 2x2 pixels. A transposed convolution does 4/9 of the work."""

    def on_conv2d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any
    ) -> Tensor | None:
        origin = self.history.origin(x, "interpolate")
        if not (origin and _is_a_padded_3x3(x, weight, options)):
            return None
        how = {key: origin.kwargs.get(key) for key in ("size", "scale_factor", "mode")}
        if origin.args[1:] or how != {"size": None, "scale_factor": 2, "mode": "nearest"}:
            return None
        taps = F.pad(weight.flip(2, 3), (1, 1, 1, 1))
        taps = taps[..., 1:, 1:] + taps[..., :-1, 1:] + taps[..., 1:, :-1] + taps[..., :-1, :-1]
        return F.conv_transpose2d(origin.args[0], taps.transpose(0, 1), bias, stride=2, padding=1)


class WinogradConvolution(_CpuPass):
    """Winograd's F(4, 3) along the height: four rows of a 3x3 convolution from six products, and not twelve.

    Along the width too, the larger transforms would take what the convolution saves.
    """

    def on_conv2d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any
    ) -> Tensor | None:
        if not (_is_a_padded_3x3(x, weight, options) and _at_least(len(weight), _MIN_CHANNELS)):
            return None
        height, width = x.shape[2:]
        if not _at_least(height * width, _MIN_WINOGRAD_PIXELS) or height % 4:
            return None
        for_input, for_filter, for_output = self._matrices
        padded = realized(F.pad(x.movedim(1, -1), (0, 0, 0, 0, 1, 1)))
        tiles = _product(for_input, padded.unfold(1, 6, 4).mT).flatten(-2)
        taps = realized(weight.movedim(1, -1).contiguous()).transpose(1, 2)
        # Inductor would give the new dim a stride of 0, with which a grouped convolution reads wrong weights.
        filters = realized(_product(for_filter, taps).movedim(2, 0).flatten(0, 1)[:, None])
        products = F.conv2d(tiles.movedim(-1, 1), filters.movedim(-1, 1), padding=(0, 1), groups=6)
        rows = _product(for_output, products.movedim(1, -1).unflatten(-1, (6, -1)))
        result = realized(rows.transpose(2, 3).flatten(1, 2))
        self._has_matched = True
        return (result if bias is None else result + bias).movedim(-1, 1)

    @cached_property
    def _matrices(self) -> list[Tensor]:
        """Made by operations, since a graph in the stock format can have no constant tensor."""
        number = partial(torch.full, (), dtype=torch.float32, device="cpu")
        return [
            torch.stack([number(each) for row in matrix for each in row]).view(len(matrix), -1)
            for matrix in (_WINOGRAD_INPUT, _WINOGRAD_FILTER, _WINOGRAD_OUTPUT)
        ]


class LinearAsConvolution(_CpuPass):
    """oneDNN then runs it. MKL, which has the matmuls, is less than half as fast on AMD's processors."""

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        if x.ndim != 3 or not _at_least(x.shape[1], _MIN_ROWS):
            return None
        if (
            is_quantized(weight)
            or not _is_inference_in_float32(x, weight)
            or weight.ndim != 2
            or min(weight.shape) < _MIN_CHANNELS
        ):
            return None
        return F.conv2d(x.mT[..., None], weight[..., None, None], bias)[..., 0].mT.contiguous()


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ x` for a small matrix, in a form that Inductor unrolls into one elementwise kernel."""
    return (matrix[..., None] * x[..., None, :, :]).sum(-2)


def _is_a_padded_3x3(x: Tensor, weight: Tensor, options: Sequence[Any]) -> bool:
    """`options` are the stride, the padding, the dilation and the groups."""
    return _is_a_feature_map(x) and weight.shape[2:] == (3, 3) and options == ((1, 1), (1, 1), (1, 1), 1)


def _is_a_feature_map(x: Tensor) -> bool:
    return x.ndim == 4 and _at_least(x.shape[1], _MIN_CHANNELS) and _is_inference_in_float32(x)


def _at_least(size: Any, least: int) -> bool:
    """Of a size that varies this is not known."""
    return isinstance(size, int) and size >= least


def _is_inference_in_float32(*tensors: Tensor) -> bool:
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and all(each.dtype is torch.float32 for each in tensors)
