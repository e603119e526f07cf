"""Convolutions in the layout that cuDNN computes in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import GpuPass


class ChannelsLast(GpuPass):
    """Otherwise cuDNN transposes each input and result. Inductor does this for 2D at fixed sizes only.

    The model's code still sees a contiguous result. Inductor drops that copy, and keeps the layout.
    """

    def on_conv2d(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
        return self._convolved(F.conv2d, x, weight, rest, torch.channels_last) if x.ndim == 4 else None

    def on_conv3d(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
        return self._convolved(F.conv3d, x, weight, rest, torch.channels_last_3d) if x.ndim == 5 else None

    def on_group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        """Sums each row first. Inductor would split a sum of dynamic size, with a modulo per element."""
        if (
            x.ndim != 4
            or weight is None
            or bias is None
            or torch.is_grad_enabled()
            or not self.is_half_on_gpu(x)
        ):
            return None
        values, width = x.float(), x.shape[1] // groups
        # A mean that cancels in float32 would have left no digits of the variance in half precision.
        mean, square = (
            each.mean(3).unflatten(1, (groups, width)).mean((2, 3)) for each in (values, values.square())
        )
        gain = torch.rsqrt((square - mean.square()).clamp(min=0) + eps).repeat_interleave(width, 1) * weight
        shift = bias - mean.repeat_interleave(width, 1) * gain
        return torch.addcmul(shift[..., None, None], values, gain[..., None, None]).to(x.dtype)

    def _convolved(
        self,
        convolve: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        rest: tuple[Any, ...],
        layout: torch.memory_format,
    ) -> Tensor | None:
        if torch.is_grad_enabled() or weight.shape[1] != x.shape[1]:  # a backward pass, or groups
            return None
        x, weight = (each.contiguous(memory_format=layout) for each in (x, weight))
        return convolve(x, weight, *rest).contiguous()
