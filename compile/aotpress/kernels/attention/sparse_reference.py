"""Block-sparse 8-bit attention in plain PyTorch. The gate holds the kernels to it.

The tokens are put in patches. Each block of queries visits a share of the tiles of keys, as `reference.py`
computes them. For each of the others, its mean key and value stand in.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from .calls import Attention
from .reference import MIN_AMAX, TILE, Smoothing, tiled
from .sparsity import Sparsity


class _Arranged(NamedTuple):
    call: Attention
    """With its tokens in patches."""
    smoothing: Smoothing
    order: Tensor
    pixels: int
    q: Tensor
    """Smoothed and scaled."""
    keys: Tensor
    """(batch, 1, candidates): how many each tile has. A candidate is a tile that may be skipped."""
    k_means: Tensor
    v_means: Tensor
    variance: Tensor

    @classmethod
    def of(cls, call: Attention, sparsity: Sparsity) -> _Arranged:
        _, pixels, order = sparsity.arranged(call.key.shape[2])
        mean, gain = smoothing = Smoothing.of(call)
        call = call.of_tokens(order)
        valid, candidates = reference.key_mask(call), slice(int(pixels) // TILE)
        k, v, ones = (
            tiled(each.where(valid, 0))[:, :, candidates]
            for each in ((call.key - mean) / gain, call.value.float(), valid.float())
        )
        keys = ones.sum(3)
        k_means, v_means, squares = (each.sum(3) / keys.clamp(min=1) for each in (k, v, k.square()))
        variance = (squares - k_means.square()).sum(-1).clamp(min=0)
        q = call.query * gain * call.softmax_scale()
        return cls(call, smoothing, order, int(pixels), q, keys[..., 0], k_means, v_means, variance)


def importance(call: Attention, sparsity: Sparsity, block_m: int) -> Tensor:
    """(batch, heads, blocks, candidates): the logarithm of the error that skipping a tile would make.

    That is the tile's part of the softmax, if its scores were normal, times their variance.
    """
    found = _Arranged.of(call, sparsity)
    blocks = found.q.split(block_m, 2)
    means = torch.stack([each.mean(2) for each in blocks], 2)
    squares = torch.stack([each.square().mean((2, 3)) for each in blocks], 2)
    keys, variance = found.keys[:, :, None], found.variance[:, :, None]
    return means @ found.k_means.mT + squares[..., None] * variance / 2 + (keys * variance + MIN_AMAX).log()


def best(scores: Tensor, sparsity: Sparsity) -> Tensor:
    """From their importance, whether a block of queries visits each tile."""
    indices = scores.topk(int((sparsity.share * scores.shape[-1]).ceil())).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, indices, True)


def attention(call: Attention, sparsity: Sparsity, block_m: int, visits: Tensor | None = None) -> Tensor:
    """In float32, one block of queries at a time. `visits` takes the place of its own choice."""
    found = _Arranged.of(call, sparsity)
    skipped = ~(best(importance(call, sparsity, block_m), sparsity) if visits is None else visits)
    q, k, v = reference.quantized(found.call, found.smoothing)
    k, v, valid = (tiled(each).flatten(2, 3) for each in (k, v, reference.key_mask(found.call).float()))
    results = []
    for block, queries in enumerate((q * call.softmax_scale()).split(block_m, 2)):
        skips = skipped[:, :, block, None] & (block * block_m + queries.shape[2] <= found.pixels)
        scores = queries @ k.mT
        kept = F.pad(~skips, (0, k.shape[2] // TILE - skips.shape[-1]), value=True)
        p = reference.probabilities(scores) * kept.repeat_interleave(TILE, -1)
        means = (queries @ found.k_means.mT - scores.amax(-1, keepdim=True)).exp()
        means *= reference.TOP_VALUE * found.keys[:, :, None] * skips
        results.append((p @ v + means @ found.v_means) / (p @ valid + means.sum(-1, keepdim=True)))
    return torch.nan_to_num(torch.cat(results, 2), 0)[:, :, found.order.argsort()]
