"""8-bit attention in plain PyTorch. This defines the precision, and the gate holds the kernel to it.

q and k are rounded to int8, and v and the probabilities to FP8. q has a scale for each token. k, v and the
probabilities have one for each tile of keys.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Attention

TILE = 128
"""Keys."""
TOP_BYTE = 126
"""The FP8 code of a tile's largest probability. See `probabilities`."""
TOP_VALUE = 448
MIN_AMAX = 1e-12
SAMPLES = 256
MAX_GAIN = 64


class Smoothing(NamedTuple):
    """`(q * gain) @ ((k - mean) / gain).T` has the softmax of `q @ k.T`, without outlier channels."""

    mean: Tensor  # (batch, heads, 1, head_dim)
    gain: Tensor

    @classmethod
    def of(cls, call: Attention) -> Smoothing:
        """Any values would be right, so they come from a sample of the tokens."""
        q, k = _sample(call.query, None), _sample(call.key, call.valid_keys())
        variance, mean = torch.var_mean(k, 2, correction=0, keepdim=True)
        ratio = (variance + MIN_AMAX) / (q.square().mean(2, keepdim=True) + MIN_AMAX)
        return cls(mean, ratio.sqrt().sqrt().clamp(1 / MAX_GAIN, MAX_GAIN))


def rounded(call: Attention) -> Attention:
    """With q, k and v as the kernel sees them. It leaves the probabilities, and so runs at any size."""
    q, k, v = (each.to(call.query.dtype) for each in quantized(call, Smoothing.of(call)))
    return call._replace(query=q, key=k, value=v)


def attention(call: Attention) -> Tensor:
    """In float32. It holds all the scores at once."""
    q, k, v = quantized(call, Smoothing.of(call))
    k, v, valid = (tiled(each).flatten(2, 3) for each in (k, v, key_mask(call).float()))
    p = probabilities(q @ k.mT * call.softmax_scale())
    return torch.nan_to_num(p @ v / (p @ valid), 0)


def sampled_keys(valid: Tensor) -> Tensor:
    """(batch, SAMPLES): indices that are evenly spaced among the valid keys."""
    steps, counts = torch.arange(SAMPLES, device=valid.device), valid.cumsum(1)
    return torch.searchsorted(counts, steps * counts[:, -1:] // SAMPLES + 1).clamp(max=valid.shape[1] - 1)


def quantized(call: Attention, smoothing: Smoothing) -> tuple[Tensor, Tensor, Tensor]:
    """A padded key and its value become zero."""
    (mean, gain), valid, keys = smoothing, key_mask(call), call.key.shape[2]
    q = call.query * gain
    k, v = (tiled(each.where(valid, 0)) for each in ((call.key - mean) / gain, call.value.float()))
    q_scale, k_scale, factor = _amax(q, -1) / 127, _amax(k, -2, -1) / 127, _amax(v, -2, -1).reciprocal() * 448
    k, v = (k / k_scale).round() * k_scale, (v * factor).to(torch.float8_e4m3fn).float() / factor
    return (q / q_scale).round() * q_scale, k.flatten(2, 3)[:, :, :keys], v.flatten(2, 3)[:, :, :keys]


def probabilities(scores: Tensor) -> Tensor:
    """Not normalised. An FP8 code is close to 8 * log2 of its value, so a score becomes one with no `exp`.

    The error of that depends on the code's last three bits, and for those of `TOP_BYTE` it is the average.
    """
    exponents = scores.unflatten(-1, (-1, TILE)) * math.log2(math.e)
    top = exponents.amax(-1, keepdim=True)
    codes = (8 * (exponents - top) + TOP_BYTE).round().clamp(min=0).to(torch.uint8)
    units = torch.exp2(top - top.amax(-2, keepdim=True))
    return torch.flatten(codes.view(torch.float8_e4m3fn).float() * units, -2)


def _sample(x: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None:
        return torch.index_select(
            x, 2, torch.arange(SAMPLES, device=x.device) * x.shape[2] // SAMPLES
        ).float()
    return x.gather(2, sampled_keys(valid)[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3])).float()


def key_mask(call: Attention) -> Tensor:
    """(batch, 1, keys, 1)"""
    valid = call.valid_keys()
    everywhere = torch.ones_like(call.key[:, :1, :, :1], dtype=torch.bool)
    return everywhere if valid is None else valid[:, None, :, None]


def tiled(x: Tensor) -> Tensor:
    return torch.unflatten(F.pad(x, (0, 0, 0, -x.shape[2] % TILE)), 2, (-1, TILE))


def _amax(x: Tensor, *dims: int) -> Tensor:
    return x.abs().amax(dims, keepdim=True).clamp(min=MIN_AMAX)
