"""The RMS norm and the rotary embedding of queries and keys, in one Triton kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import GpuPass, same_sizes
from .history import CASTS, RESHAPES, Op
from .rotary import unbound_pairs

_MEAN_SQUARE = Op("mean", Op("pow", "x", 2), -1, keepdim=True)
RMS_NORMS = (
    Op("rms_norm", "x", ("width",), weight="weight", eps="eps"),
    Op("mul", Op("mul", "x", Op("rsqrt", Op("add", _MEAN_SQUARE, "eps"))), "weight"),
)
_EVEN = Op("sub", Op("mul", "real", "cos"), Op("mul", "imaginary", "sin"))
_ODD = Op("add", Op("mul", "real", "sin"), Op("mul", "imaginary", "cos"))
_INTERLEAVED = (Op("setitem", "out", (..., slice(0, None, 2)), _EVEN), (..., slice(1, None, 2)), _ODD)
_MAX_WIDTH = 8192
"""The kernel holds all the heads of a token in registers."""


class _Stream(NamedTuple):
    """The queries or the keys of one token stream, such as the text's or the image's."""

    x: Tensor  # (batch, tokens, heads, head_dim)
    weight: Tensor  # (head_dim,) for a norm of each head, or (heads * head_dim,)
    freqs: Tensor  # (tokens, head_dim): cosine and sine in turn
    eps: float


class FusedNormRotary(GpuPass):
    def on_type_as(self, x: Tensor, other: Tensor) -> Tensor | None:
        """The cast that ends a rotation in complex numbers, which `complex_rotary` has recorded."""
        rotation = self.history.origin(self.history.before(x, RESHAPES), "rotation")
        stream = self._stream(*rotation.args) if rotation else None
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
        stream = self._stream(pairs, torch.stack([cos, sin], -1))
        is_same = stream and stream.x.dtype == out.dtype and same_sizes(stream.x.shape, out.shape)
        return out.copy_(self._fused([stream])) if stream and is_same else None

    def on_cat(self, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Tensor | None:
        """The kernel writes the text's and the image's tokens straight into the joint sequence."""
        origins = [self.history.origin(each, "rms_norm_rotary") for each in tensors]
        if dim != 1 or others or not all(origins) or len({each.dtype for each in tensors}) != 1:
            return None
        return self._fused([stream for each in origins if each for stream in each.args])

    def _stream(self, pairs: Tensor, freqs: Tensor) -> _Stream | None:
        """None unless the kernel computes exactly this norm and this rotation."""
        normed = self.history.before(pairs, (*CASTS, *RESHAPES))
        norm = next(filter(None, (self.history.match(each, normed) for each in RMS_NORMS)), None)
        if not norm or pairs.ndim != 5:
            return None
        x, weight, eps = norm["x"], norm["weight"], norm["eps"]
        batch, tokens, heads, head_dim = *pairs.shape[:3], 2 * pairs.shape[3]
        fits = (
            self.is_half_on_gpu(x)
            and isinstance(eps, float)
            and isinstance(weight, Tensor)
            and isinstance(heads * head_dim, int)
            and heads * head_dim <= _MAX_WIDTH
            and head_dim.bit_count() == 1
            and same_sizes(weight.shape, x.shape[-1:])
            and any(same_sizes(x.shape[-1:], (each,)) for each in (head_dim, heads * head_dim))
            and same_sizes((1,) * (5 - freqs.ndim) + tuple(freqs.shape), (1, tokens, 1, head_dim // 2, 2))
            and not torch.is_grad_enabled()
        )
        if not fits:
            return None
        return _Stream(
            x.reshape(batch, tokens, heads, head_dim), weight, freqs.reshape(tokens, head_dim), eps
        )

    def _fused(self, streams: Sequence[_Stream]) -> Tensor:
        from .kernels import rms_norm_rotary  # needs Triton, which only a GPU's torch brings

        joint: Tensor = rms_norm_rotary(*map(list, zip(*streams, strict=True)))
        self.history.record(joint, "rms_norm_rotary", streams)
        return joint
