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
