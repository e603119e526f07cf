"""The Triton kernels that choose the tiles of keys which each block of queries visits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from .quantize_kv import BLOCK_N, MIN_AMAX, TileMeans
from .sparsity import MAX_TOKENS, Sparsity

_MAX_TILES = tl.constexpr(MAX_TOKENS // BLOCK_N.value)
_BLOCKS = tl.constexpr(16)
"""The blocks of queries that one program scores, which are the fewest rows of a matmul."""
_ROWS = tl.constexpr(8)
_TILES = tl.constexpr(64)


class Selection(NamedTuple):
    """Both are flat, with (batch, heads, blocks of queries, tiles) entries."""

    visits: Tensor
    """The indices of the tiles that a block visits, in rising order. The entries after them are not set."""
    bias: Tensor
    """Added to the score of a tile's mean key: log2 of how many keys it stands in for."""


def select_tiles(
    q: Tensor, gain: Tensor, means: TileMeans, arranged: Sparsity, scale: float, block_m: int
) -> Selection:
    batch, tokens, heads, head_dim = q.shape
    slots, blocks = batch * heads, (tokens + block_m - 1) // block_m
    scores = gain.new_empty(slots * blocks * ((tokens + BLOCK_N.value - 1) // BLOCK_N.value))
    found = Selection(torch.empty_like(scores, dtype=torch.int32), torch.empty_like(scores))
    share, pixels, order = arranged
    options = {"HEADS": heads, "HEAD_DIM": head_dim, "SCALE": scale, "BLOCK_M": block_m, "num_warps": 8}
    wrap_triton(_score_kernel)[((blocks + _BLOCKS.value - 1) // _BLOCKS.value, slots)](
        q, gain, order, pixels, means.k_means, means.statistics, scores, tokens, **options
    )
    wrap_triton(_top_k_kernel)[(blocks, slots)](
        scores, means.statistics, share, pixels, *found, tokens, num_warps=1
    )
    return found


@triton.jit
def visit_count(share: tl.tensor, candidates: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.ceil(tl.load(share) * candidates).to(tl.int32), candidates)


@triton.jit
def _score_kernel(
    q: tl.tensor,
    gain: tl.tensor,
    order: tl.tensor,
    pixels: tl.tensor,
    k_means: tl.tensor,
    statistics: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """It computes `sparse_reference.importance`."""
    candidates, off_bh = tl.load(pixels) // BLOCK_N, tl.program_id(1).to(tl.int64)
    if candidates == 0:
        return
    tiles, blocks = (tokens + BLOCK_N - 1) // BLOCK_N, (tokens + BLOCK_M - 1) // BLOCK_M
    block, offs_d = tl.program_id(0) * _BLOCKS + tl.arange(0, _BLOCKS), tl.arange(0, HEAD_DIM)
    q += (off_bh // HEADS * tokens * HEADS + off_bh % HEADS) * HEAD_DIM
    sums, squares = tl.zeros((_BLOCKS, HEAD_DIM), tl.float32), tl.zeros((_BLOCKS, HEAD_DIM), tl.float32)
    for row in tl.range(0, BLOCK_M, loop_unroll_factor=_ROWS):
        place = block[:, None] * BLOCK_M + row
        token = tl.load(order + place, place < tokens, other=0).to(tl.int64)
        x = tl.load(q + token * HEADS * HEAD_DIM + offs_d[None, :], place < tokens, other=0).to(tl.float32)
        sums, squares = sums + x, squares + x * x
    gains = tl.load(gain + off_bh * HEAD_DIM + offs_d)[None, :] * SCALE
    count = tl.maximum(tl.minimum(tokens - block * BLOCK_M, BLOCK_M), 1)
    mean = (sums * gains / count[:, None]).to(k_means.dtype.element_ty)
    half_square = tl.sum(squares * gains * gains, 1) / (2 * HEAD_DIM * count)

    for first in range(0, candidates, _TILES):
        tile = first + tl.arange(0, _TILES)
        slot, mask = off_bh * tiles + tile, tile < candidates
        k = tl.load(k_means + slot[None, :] * HEAD_DIM + offs_d[:, None], mask[None, :], other=0)
        keys = tl.load(statistics + 2 * slot, mask, other=0)
        variance = tl.load(statistics + 2 * slot + 1, mask, other=0)
        score = tl.dot(mean, k) + half_square[:, None] * variance[None, :]
        score += tl.log(keys * variance + MIN_AMAX)[None, :]
        offs = (off_bh * blocks + block[:, None]) * tiles + tile[None, :]
        tl.store(scores + offs, score, (block < blocks)[:, None] & mask[None, :])


@triton.jit
def _top_k_kernel(
    scores: tl.tensor,
    statistics: tl.tensor,
    share: tl.tensor,
    pixels: tl.tensor,
    visits: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
) -> None:
    """One warp for one block of queries."""
    candidates, off_bh = tl.load(pixels) // BLOCK_N, tl.program_id(1).to(tl.int64)
    tiles, count = (tokens + BLOCK_N - 1) // BLOCK_N, visit_count(share, candidates)
    start = (off_bh * tl.num_programs(0) + tl.program_id(0)) * tiles
    rows = scores + start, statistics + 2 * off_bh * tiles, visits + start, bias + start
    if candidates > _MAX_TILES // 4:
        _top_k(rows, candidates, count, _MAX_TILES)
    elif candidates > 0:
        _top_k(rows, candidates, count, _MAX_TILES // 4)


@triton.jit
def _top_k(rows: tl.tensor, candidates: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> None:
    """It finds the k-th score bit by bit, which is faster than a sort. The last 8 bits do not count."""
    scores, statistics, visits, bias = rows
    tile = tl.arange(0, WIDTH)
    mask = tile < candidates
    bits = tl.load(scores + tile, mask, other=0).to(tl.int32, bitcast=True)
    ranks = tl.where(mask, ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> 8) + 2**23, -1)  # ordered as the floats
    threshold = tl.zeros((), tl.int32)
    for bit in range(23, -1, -1):
        trial = threshold | (1 << bit)
        threshold = tl.where(tl.sum((ranks >= trial).to(tl.int32)) >= count, trial, threshold)
    above, tied = ranks > threshold, ranks == threshold
    visited = above | (tied & (tl.cumsum(tied.to(tl.int32)) <= count - tl.sum(above.to(tl.int32))))
    tl.store(visits + tl.cumsum(visited.to(tl.int32)) - 1, tile, visited)
    keys = tl.where(visited, 0, tl.load(statistics + 2 * tile, mask, other=0))
    tl.store(bias + tile, tl.where(keys > 0, tl.log2(tl.maximum(keys, 1)), -float("inf")), mask)
