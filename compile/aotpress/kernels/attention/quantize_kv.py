"""The Triton kernels that run before 8-bit attention: they smooth and quantise k and v, into tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from . import reference

BLOCK_N = tl.constexpr(reference.TILE)
MIN_AMAX = tl.constexpr(reference.MIN_AMAX)
SUM_WIDTH = tl.constexpr(16)
"""The narrowest FP8 matmul that runs at full rate."""
_SAMPLES = tl.constexpr(reference.SAMPLES)
_MAX_GAIN = tl.constexpr(reference.MAX_GAIN)
_BLOCK_D = tl.constexpr(32)


class QuantizedKV(NamedTuple):
    """Tiles lie one below the other, since tracing would assume that a dim of `tiles` is never 1."""

    gain: Tensor  # (batch * heads, head_dim)
    k8: Tensor  # (batch * heads * tiles * BLOCK_N, head_dim)
    v8: Tensor  # (batch * heads * tiles * head_dim, BLOCK_N)
    ones: Tensor  # (batch * tiles * SUM_WIDTH, BLOCK_N)
    scales: Tensor  # those of k and v in turn, for each tile


class TileMeans(NamedTuple):
    """What stands in for a tile that sparse attention skips. Its keys are smoothed."""

    k_means: Tensor  # (batch * heads * tiles * head_dim,) in bfloat16
    v_means: Tensor
    statistics: Tensor  # for each tile, the number of its keys and their total variance

    @classmethod
    def empty(cls, k: Tensor) -> "TileMeans":
        batch, keys, heads, head_dim = k.shape
        tiles = batch * heads * ((keys + BLOCK_N.value - 1) // BLOCK_N.value)
        k_means, v_means = (k.new_empty(tiles * head_dim, dtype=torch.bfloat16) for _ in range(2))
        return cls(k_means, v_means, k.new_empty(tiles * 2, dtype=torch.float32))


def quantize_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    valid: Tensor | None,
    order: Tensor | None = None,
    means: TileMeans | None = None,
) -> QuantizedKV:
    """q, k and v are (batch, tokens, heads, head_dim), and `valid` is (batch, keys).

    For sparse attention, the tiles take the keys in this `order`, and `means` is filled in.
    """
    batch, keys, heads, head_dim = k.shape
    slots, tiles = batch * heads, (keys + BLOCK_N.value - 1) // BLOCK_N.value
    mean, gain = (k.new_empty(slots, head_dim, dtype=torch.float32) for _ in range(2))
    k8 = k.new_empty(slots * tiles * BLOCK_N.value, head_dim, dtype=torch.int8)
    v8 = k.new_empty(slots * tiles * head_dim, BLOCK_N.value, dtype=torch.float8_e4m3fn)
    ones = v8.new_empty(batch * tiles * SUM_WIDTH.value, BLOCK_N.value)
    scales = gain.new_empty(slots * tiles * 2)

    sampled = None if valid is None else reference.sampled_keys(valid).contiguous()
    mask = None if valid is None else valid.to(torch.int8).contiguous()
    options = {"HEADS": heads, "HEAD_DIM": head_dim, "num_warps": 8}
    wrap_triton(_smoothing_kernel)[(head_dim // _BLOCK_D.value, slots)](
        q, k, sampled, mean, gain, q.shape[1], keys, **options
    )
    wrap_triton(_quantize_kv_kernel)[(tiles, slots)](
        k, v, mask, order, mean, gain, k8, v8, ones, scales, *(means or [None] * 3), keys, **options
    )
    return QuantizedKV(gain, k8, v8, ones, scales)


@triton.jit
def _smoothing_kernel(
    q: tl.tensor,
    k: tl.tensor,
    sampled: tl.tensor,
    mean: tl.tensor,
    gain: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    off_bh, step = tl.program_id(1).to(tl.int64), tl.arange(0, _SAMPLES)[:, None].to(tl.int64)
    batch, head, offs_d = (
        off_bh // HEADS,
        off_bh % HEADS,
        tl.program_id(0) * _BLOCK_D + tl.arange(0, _BLOCK_D),
    )
    query = batch * queries + step * queries // _SAMPLES
    key = batch * keys
    key += step * keys // _SAMPLES if sampled is None else tl.load(sampled + batch * _SAMPLES + step)
    x = tl.load(q + (query * HEADS + head) * HEAD_DIM + offs_d[None, :]).to(tl.float32)
    y = tl.load(k + (key * HEADS + head) * HEAD_DIM + offs_d[None, :]).to(tl.float32)

    centre = tl.sum(y, 0) / _SAMPLES
    y -= centre[None, :]
    ratio = (tl.sum(y * y, 0) / _SAMPLES + MIN_AMAX) / (tl.sum(x * x, 0) / _SAMPLES + MIN_AMAX)
    tl.store(mean + off_bh * HEAD_DIM + offs_d, centre)
    tl.store(gain + off_bh * HEAD_DIM + offs_d, tl.clamp(tl.sqrt(tl.sqrt(ratio)), 1 / _MAX_GAIN, _MAX_GAIN))


@triton.jit
def _quantize_kv_kernel(
    k: tl.tensor,
    v: tl.tensor,
    valid: tl.tensor,
    order: tl.tensor,
    mean: tl.tensor,
    gain: tl.tensor,
    k8: tl.tensor,
    v8: tl.tensor,
    ones: tl.tensor,
    scales: tl.tensor,
    k_means: tl.tensor,
    v_means: tl.tensor,
    statistics: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """One tile of one head. `ones` is zero for padding, so that the attention kernel needs no mask."""
    tiles, off_bh = tl.num_programs(0), tl.program_id(1).to(tl.int64)
    batch, head, tile = off_bh // HEADS, off_bh % HEADS, off_bh * tiles + tl.program_id(0)
    offs_n, offs_d = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    start, first = (batch * keys * HEADS + head) * HEAD_DIM, tl.program_id(0) * BLOCK_N

    offs, mask = _keys(valid, order, batch, first, offs_n, keys, HEADS * HEAD_DIM)
    x = tl.load(k + start + offs + offs_d, mask, other=0).to(tl.float32)
    x -= for_each_row(mean + off_bh * HEAD_DIM, offs_n, offs_d)
    x = tl.where(mask, x * (1 / for_each_row(gain + off_bh * HEAD_DIM, offs_n, offs_d)), 0)
    scale = tl.maximum(tl.max(tl.abs(x)), MIN_AMAX) / 127
    tl.store(k8 + tile * BLOCK_N * HEAD_DIM + offs_n * HEAD_DIM + offs_d, to_int8(x * (1 / scale)))
    tl.store(scales + 2 * tile, scale)
    if order is not None:
        count = tl.sum(mask.to(tl.float32))
        weight, channels = 1 / tl.maximum(count, 1), tile * HEAD_DIM + tl.arange(0, HEAD_DIM)
        centre = tl.sum(x, 0) * weight
        tl.store(k_means + channels, centre)
        tl.store(statistics + 2 * tile, count)
        tl.store(statistics + 2 * tile + 1, tl.maximum(tl.sum(x * x) * weight - tl.sum(centre * centre), 0))

    key = (offs_n & ~14) | ((offs_n & 2) << 2) | ((offs_n & 12) >> 1)  # in the order that `_as_operand` gives
    offs, mask = _keys(valid, order, batch, first, key, keys, HEADS * HEAD_DIM)
    x = tl.load(v + start + offs + offs_d, mask, other=0).to(tl.float32)
    if order is not None:
        tl.store(v_means + channels, tl.sum(x, 0) * weight)
    factor = tl.div_rn(1.0, tl.maximum(tl.max(tl.abs(x)), MIN_AMAX)) * 448  # exact, since bfloat16 makes ties
    tl.store(v8 + tile * BLOCK_N * HEAD_DIM + offs_d * BLOCK_N + offs_n, (x * factor).to(tl.float8e4nv))
    tl.store(scales + 2 * tile + 1, 1 / factor)
    if head == 0:
        rows = ((batch * tiles + tl.program_id(0)) * SUM_WIDTH + tl.arange(0, SUM_WIDTH)[None, :]) * BLOCK_N
        tl.store(ones + rows + offs_n, mask.to(tl.float32).to(tl.float8e4nv))


@triton.jit
def for_each_row(vector: tl.tensor, offs_n: tl.tensor, offs_d: tl.tensor) -> tl.tensor:
    """A load of one row would impose its layout on the whole tile."""
    return tl.load(vector + 0 * offs_n + offs_d)


@triton.jit
def _keys(
    valid: tl.tensor,
    order: tl.tensor,
    batch: tl.tensor,
    first: tl.tensor,
    offs_n: tl.tensor,
    keys: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The offsets of a tile's keys, and which of them count."""
    mask = offs_n < keys - first
    key = (first + offs_n if order is None else tl.load(order + first + offs_n, mask, other=0)).to(tl.int64)
    if valid is not None:
        mask = tl.load(valid + batch * keys + key, mask, other=0) != 0
    return key * STRIDE, mask


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds a float to the integer in its last bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
