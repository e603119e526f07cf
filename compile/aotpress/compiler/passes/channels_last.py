"""Convolutions in the layout that cuDNN computes in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import GpuPass, LayoutPass


class ChannelsLast(GpuPass, LayoutPass):
    """Otherwise cuDNN transposes each input and result. Inductor avoids that at fixed sizes only."""

    # Where Inductor cuts a long chain of elementwise operations, the second part is written channels first.
    inductor_options: ClassVar[Mapping[str, Any]] = {
        "force_pointwise_cat": True,
        "realize_acc_reads_threshold": 16,
        "realize_opcount_threshold": 100,
        "realize_reads_threshold": 16,
    }

    def on_conv2d(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
        return self._convolved(F.conv2d, x, weight, *rest)

    def on_conv3d(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
        return self._convolved(F.conv3d, x, weight, *rest)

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
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        *rest: Any,
    ) -> Tensor | None:
        if torch.is_grad_enabled() or x.ndim != weight.ndim or weight.shape[1] != x.shape[1]:
            return None  # a backward pass, no batch, or groups
        x, ends = self._before_padding(x) if padding in (0, (0,) * (x.ndim - 2)) else (x, [])
        moved = self._moved(x)
        if ends:  # the convolution itself adds the zeros that are on both sides
            padding = [min(each) for each in ends]
            left_over = [end - min(each) for each in reversed(ends) for end in each]
            moved = F.pad(moved, (0, 0, *left_over)) if any(left_over) else moved
        x, weight = (each.contiguous().movedim(-1, 1) for each in (moved, weight.movedim(1, -1)))
        self._has_matched = True
        return convolve(x, weight, bias, stride, padding, *rest)

    def _before_padding(self, x: Tensor) -> tuple[Tensor, list[tuple[int, int]]]:
        """With the zeros that were put before and after it in each spatial dim."""
        origin = self.history.origin(x, "pad")
        if not origin or len(origin.args) != 2 or origin.kwargs.get("mode") != "constant":
            return x, []
        source, sizes = origin.args
        missing = 2 * (x.ndim - 2) - len(sizes)
        if origin.kwargs.get("value") or missing < 0 or not all(type(n) is int and n >= 0 for n in sizes):
            return x, []
        sizes = [*sizes, *[0] * missing]
        return source, list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]

    def _moved(self, x: Tensor) -> Tensor:
        """With the channels as its last dim. At dynamic sizes, Inductor's loops follow the dims."""
        parts, dim = self.history.concatenated(x)
        if dim in range(2, x.ndim):
            return torch.cat([each.movedim(1, -1) for each in parts], dim - 1)
        return x.movedim(1, -1)
