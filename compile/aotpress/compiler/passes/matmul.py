"""The matmuls of linear layers, with what comes just before and after them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...precision.schemes import is_quantized
from ...precision.schemes.int8 import Int8
from .base import GpuPass, same_sizes
from .history import RESHAPES, History
from .int8 import dequantized

_MIN_PART_WIDTH = 1024


class GeluEpilogue(GpuPass):
    """cuBLAS applies the tanh GELU as it writes a matmul's result, so that is not read back."""

    def on_gelu(self, x: Tensor, approximate: str = "none") -> Tensor | None:
        origin = self.history.origin(x, "linear")
        if not (origin and len(origin.args) == 3 and approximate == "tanh" and self.is_half_on_gpu(x)):
            return None
        inputs, weight, bias = origin.args
        weight = dequantized(weight) if Int8.owns(weight) else weight
        if bias is None or is_quantized(weight) or not inputs.dtype == weight.dtype == bias.dtype == x.dtype:
            return None
        tokens = flattened(inputs)
        return torch._addmm_activation(bias, tokens, weight.t(), use_gelu=True).view(x.shape)


class SplitConcatMatmul(GpuPass):
    """`cat([a, b]) @ W.T` becomes `a @ W1.T + b @ W2.T`, so the concatenation is never written."""

    uncounted = ("linear_slice",)

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        # torch's per-row FP8 kernel for sm89 takes the weight to be contiguous, and a slice of it is not.
        if not (parts := self._parts(x)) or (
            is_quantized(weight) and self.context.environment.capability < 90
        ):
            return None
        ends = list(accumulate(part.shape[-1] for part in parts))
        if (total := self.dispatch("linear_slice", parts[0], weight, slice(0, ends[0]), bias)) is None:
            return None
        for part, columns in zip(parts[1:], pairwise(ends), strict=True):
            total = total + self.dispatch("linear_slice", part, weight, slice(*columns), None)
        return unflattened(total, x, self.history)

    def on_linear_slice(self, x: Tensor, weight: Any, columns: slice, bias: Tensor | None) -> Tensor | None:
        """`x @ weight[:, columns].T + bias` as a matrix. A scheme's pass may do it for its own weights."""
        return _flat_linear(x, weight, columns, bias) if _is_dense(weight) else None

    def _parts(self, x: Tensor) -> Sequence[Tensor]:
        """The tensors that were concatenated along the channels to make `x`, if each is wide and aligned."""
        parts, dim = self.history.concatenated(x)
        fits = (
            part.dtype == x.dtype
            and isinstance(width := part.shape[-1], int)
            and width >= _MIN_PART_WIDTH
            and width % 16 == 0
            for part in parts
        )
        return parts if self.is_half_on_gpu(x) and dim in (-1, x.ndim - 1) and all(fits) else ()


class MatmulIntoConcat(GpuPass):
    """The q, k and v matmuls of text and image write straight into the concatenated buffer.

    Inductor does that only if the concatenation takes their 2D results. It copies views of them.
    """

    uncounted = ("linear",)

    def on_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        if not (self.is_half_on_gpu(x) and _is_dense(weight)):
            return None
        return unflattened(_flat_linear(x, weight, slice(0, x.shape[-1]), bias), x, self.history)

    def on_cat(self, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Tensor | None:
        matrices = [self.history.before(each, RESHAPES) for each in tensors]
        fits = (
            each.ndim > 2
            and matrix.ndim == 2
            and self.is_half_on_gpu(matrix)
            and same_sizes(each.shape[:2], (1, matrix.shape[0]))
            for each, matrix in zip(tensors, matrices, strict=True)
        )
        if dim != 1 or others or not all(fits):
            return None
        joint = torch.cat(matrices)
        return joint.view(1, joint.shape[0], *tensors[0].shape[2:])


def flattened(x: Tensor) -> Tensor:
    """A matrix with one row for each token."""
    return x.reshape(-1, x.shape[-1])


def unflattened(matrix: Tensor, x: Tensor, history: History) -> Tensor:
    """A matmul's 2D result with the leading dims of its input `x`. The view is recorded for `on_cat`."""
    history.record(result := matrix.view(*x.shape[:-1], matrix.shape[-1]), "view", (matrix,))
    return result


def _flat_linear(x: Tensor, weight: Tensor, columns: slice, bias: Tensor | None) -> Tensor:
    return F.linear(flattened(x), weight[:, columns], bias)


def _is_dense(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.ndim == 2 and not is_quantized(weight)
