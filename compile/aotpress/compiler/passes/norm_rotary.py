"""The RMS norm and the rotary embedding of queries and keys, in one Triton kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import GpuPass, same_sizes
from .history import CASTS, RESHAPES, Op
from .rotary import turned_pairs, unbound_pairs

_MEAN_SQUARE = Op("mean", Op("pow", "x", 2), -1, keepdim=True)
RMS_NORMS = (
    Op("rms_norm", "x", ("width",), weight="weight", eps="eps"),
    Op("mul", Op("mul", "x", Op("rsqrt", Op("add", _MEAN_SQUARE, "eps"))), "weight"),
)
_EVEN = Op("sub", Op("mul", "real", "cos"), Op("mul", "imaginary", "sin"))
_ODD = Op("add", Op("mul", "real", "sin"), Op("mul", "imaginary", "cos"))
_INTERLEAVED = (Op("setitem", "out", (..., slice(0, None, 2)), _EVEN), (..., slice(1, None, 2)), _ODD)
_BY_CHANNEL = Op("add", Op("mul", "x", "cos"), Op("mul", "turned", "sin"))
_MAX_WIDTH = 8192
"""The kernel holds all the heads of a token in registers."""


class _Stream(NamedTuple):
    """The queries or the keys of one token stream, such as the text's or the image's."""

    x: Tensor  # (batch, tokens, heads, head_dim)
    weight: Tensor  # (head_dim,) for a norm of each head, or (heads * head_dim,)
    eps: float
    table: Tensor  # (tokens, head_dim): cosines, or without `sines` cosine and sine in turn
    sines: Tensor | None


class FusedNormRotary(GpuPass):
    version = 2

    def on_to(self, rotated: Tensor, dtype: Any) -> Tensor | None:
        """The cast that ends `x * cos + turned * sin`, with a cosine and a sine for each channel."""
        found = self.history.match(_BY_CHANNEL, rotated)
        if not found or not isinstance(x := found["x"], Tensor) or x.ndim != 4 or dtype is not x.dtype:
            return None
        tables, (_, tokens, _, head_dim) = (found["cos"], found["sin"]), x.shape
        if not (
            all(_broadcasts(each, (1, tokens, 1, head_dim)) for each in tables)
            and self._is_turned(found["turned"], x)
        ):
            return None
        joined, dim = self.history.concatenated(x)
        parts = joined if dim == 1 else [x]
        cos, sin = (
            each.reshape(tokens, head_dim).split([part.shape[1] for part in parts]) for each in tables
        )
        streams = list(filter(None, map(self._stream, parts, (each.shape for each in parts), cos, sin)))
        is_same = len(streams) == len(parts) and all(each.x.dtype == dtype for each in streams)
        return self._fused(streams) if is_same else None

    def on_type_as(self, x: Tensor, other: Tensor) -> Tensor | None:
        """The cast that ends a rotation in complex numbers, which `complex_rotary` has recorded."""
        rotation = self.history.origin(self.history.before(x, RESHAPES), "rotation")
        stream = self._paired_stream(*rotation.args) if rotation else None
        is_same = stream and (stream.x.dtype, stream.x.device) == (other.dtype, other.device)
        return self._fused([stream]) if stream and is_same and same_sizes(stream.x.shape, x.shape) else None

    def on_setitem(self, out: Tensor, index: Any, value: Any) -> Tensor | None:
        """`out[..., 1::2] = real * sin + imaginary * cos`, after the same for the even channels."""
        found = self.history.match(_INTERLEAVED, (out, index, value))
        if not found or (pairs := unbound_pairs(found["real"], found["imaginary"], self.history)) is None:
            return None
        cos, sin = found["cos"], found["sin"]
        if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and same_sizes(cos.shape, sin.shape)):
            return None
        stream = self._paired_stream(pairs, torch.stack([cos, sin], -1))
        is_same = stream and stream.x.dtype == out.dtype and same_sizes(stream.x.shape, out.shape)
        return out.copy_(self._fused([stream])) if stream and is_same else None

    def on_cat(self, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Tensor | None:
        """The kernel writes the text's and the image's tokens straight into the joint sequence."""
        origins = [self.history.origin(each, "rms_norm_rotary") for each in tensors]
        if dim != 1 or others or not all(origins) or len({each.dtype for each in tensors}) != 1:
            return None
        return self._fused([stream for each in origins if each for stream in each.args])

    def _paired_stream(self, pairs: Tensor, freqs: Tensor) -> _Stream | None:
        """`freqs` has the cosine and the sine of each pair of channels."""
        if pairs.ndim != 5 or not _broadcasts(freqs, (1, pairs.shape[1], 1, *pairs.shape[3:])):
            return None
        shape = (*pairs.shape[:3], 2 * pairs.shape[3])
        return self._stream(pairs, shape, freqs.reshape(shape[1], shape[3]), None)

    def _stream(
        self, normed: Tensor, shape: Sequence[int], table: Tensor, sines: Tensor | None
    ) -> _Stream | None:
        """None unless the kernel computes exactly the norm that made `normed`."""
        normed, (*_, heads, head_dim) = self.history.before(normed, (*CASTS, *RESHAPES)), shape
        if not (norm := next(filter(None, (self.history.match(each, normed) for each in RMS_NORMS)), None)):
            return None
        x, weight, eps = norm["x"], norm["weight"], norm["eps"]
        fits = (
            self.is_half_on_gpu(x)
            and isinstance(eps, float)
            and isinstance(weight, Tensor)
            and isinstance(heads * head_dim, int)
            and heads * head_dim <= _MAX_WIDTH
            and head_dim.bit_count() == 1
            and same_sizes(weight.shape, x.shape[-1:])
            and any(same_sizes(x.shape[-1:], (each,)) for each in (head_dim, heads * head_dim))
            and not torch.is_grad_enabled()
        )
        return _Stream(x.reshape(shape), weight, eps, table, sines) if fits else None

    def _is_turned(self, turned: Tensor, x: Tensor) -> bool:
        """Whether it has (-b, a) for each pair of channels (a, b) of `x`."""
        stack = self.history.origin(self.history.before(turned, RESHAPES), "stack")
        pairs = turned_pairs(self.history, *stack.args, **stack.kwargs) if stack else None
        is_of_x = self.history.before(pairs, RESHAPES) is self.history.before(x, RESHAPES)
        return is_of_x and same_sizes(turned.shape, x.shape)

    def _fused(self, streams: Sequence[_Stream]) -> Tensor:
        from ...kernels.norm_rotary import rms_norm_rotary  # needs Triton, which only a GPU's torch brings

        joint: Tensor = rms_norm_rotary(*map(list, zip(*streams, strict=True)))
        self.history.record(joint, "rms_norm_rotary", streams)
        return joint


def _broadcasts(table: Any, shape: Sequence[int]) -> bool:
    """Whether it has that shape, but for leading dims of one."""
    return isinstance(table, Tensor) and same_sizes((1,) * (len(shape) - table.ndim) + table.shape, shape)
