"""What a UNet spends its time on beside the convolutions, on a CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...precision.schemes import is_quantized
from .base import LayoutPass, PassContext, realized

_MIN_CHANNELS = 64
_MIN_ROWS = 256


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
        if not (origin and _is_a_feature_map(x) and options == ((1, 1), (1, 1), (1, 1), 1)):
            return None
        how = {key: origin.kwargs.get(key) for key in ("size", "scale_factor", "mode")}
        if (
            origin.args[1:]
            or how != {"size": None, "scale_factor": 2, "mode": "nearest"}
            or weight.shape[2:] != (3, 3)
        ):
            return None
        taps = F.pad(weight.flip(2, 3), (1, 1, 1, 1))
        taps = taps[..., 1:, 1:] + taps[..., :-1, 1:] + taps[..., 1:, :-1] + taps[..., :-1, :-1]
        return F.conv_transpose2d(origin.args[0], taps.transpose(0, 1), bias, stride=2, padding=1)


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


def _is_a_feature_map(x: Tensor) -> bool:
    return x.ndim == 4 and _at_least(x.shape[1], _MIN_CHANNELS) and _is_inference_in_float32(x)


def _at_least(size: Any, least: int) -> bool:
    """Of a size that varies this is not known."""
    return isinstance(size, int) and size >= least


def _is_inference_in_float32(*tensors: Tensor) -> bool:
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and all(each.dtype is torch.float32 for each in tensors)
