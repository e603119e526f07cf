"""The Triton kernels that run before 8-bit attention: they smooth and round k and v, into tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from . import reference

TILE = tl.constexpr(reference.TILE)
MIN_AMAX = tl.constexpr(reference.MIN_AMAX)
SUM_WIDTH = tl.constexpr(16)
"""The narrowest FP8 matmul that runs at full rate."""
_SAMPLES = tl.constexpr(reference.SAMPLES)
_MAX_GAIN = tl.constexpr(reference.MAX_GAIN)
_CHANNELS = tl.constexpr(32)


class Rounded(NamedTuple):
    """Tiles lie one below the other, since tracing would assume that a dim of `tiles` is never 1."""

    gain: Tensor  # (batch * heads, head_dim)
    k8: Tensor  # (batch * heads * tiles * TILE, head_dim)
    v8: Tensor  # (batch * heads * tiles * head_dim, TILE)
    ones: Tensor  # (batch * tiles * SUM_WIDTH, TILE)
    scales: Tensor  # those of k and v in turn, for each tile


def rounded(q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None) -> Rounded:
    """q, k and v are (batch, tokens, heads, head_dim), and `valid` is (batch, keys)."""
    batch, keys, heads, head_dim = k.shape
    slots, tiles = batch * heads, (keys + TILE.value - 1) // TILE.value
    mean, gain = (k.new_empty(slots, head_dim, dtype=torch.float32) for _ in range(2))
    k8 = k.new_empty(slots * tiles * TILE.value, head_dim, dtype=torch.int8)
    v8 = k.new_empty(slots * tiles * head_dim, TILE.value, dtype=torch.float8_e4m3fn)
    ones = v8.new_empty(batch * tiles * SUM_WIDTH.value, TILE.value)
    scales = gain.new_empty(slots * tiles * 2)

    sampled = None if valid is None else reference.sampled_keys(valid).contiguous()
    mask = None if valid is None else valid.to(torch.int8).contiguous()
    options = {"HEADS": heads, "HEAD_DIM": head_dim, "num_warps": 8}
    wrap_triton(_smoothing_kernel)[(head_dim // _CHANNELS.value, slots)](
        q, k, sampled, mean, gain, q.shape[1], keys, **options
    )
    wrap_triton(_quantize_kv_kernel)[(tiles, slots)](
        k, v, mask, mean, gain, k8, v8, ones, scales, keys, **options
    )
    return Rounded(gain, k8, v8, ones, scales)


@triton.jit  # type: ignore[untyped-decorator]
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
    slot, step = tl.program_id(1).to(tl.int64), tl.arange(0, _SAMPLES)[:, None].to(tl.int64)
    batch, head, column = slot // HEADS, slot % HEADS, tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    query = batch * queries + step * queries // _SAMPLES
    key = batch * keys
    key += step * keys // _SAMPLES if sampled is None else tl.load(sampled + batch * _SAMPLES + step)
    x = tl.load(q + (query * HEADS + head) * HEAD_DIM + column[None, :]).to(tl.float32)
    y = tl.load(k + (key * HEADS + head) * HEAD_DIM + column[None, :]).to(tl.float32)

    centre = tl.sum(y, 0) / _SAMPLES
    y -= centre[None, :]
    ratio = (tl.sum(y * y, 0) / _SAMPLES + MIN_AMAX) / (tl.sum(x * x, 0) / _SAMPLES + MIN_AMAX)
    tl.store(mean + slot * HEAD_DIM + column, centre)
    tl.store(gain + slot * HEAD_DIM + column, tl.clamp(tl.sqrt(tl.sqrt(ratio)), 1 / _MAX_GAIN, _MAX_GAIN))


@triton.jit  # type: ignore[untyped-decorator]
def _quantize_kv_kernel(
    k: tl.tensor,
    v: tl.tensor,
    valid: tl.tensor,
    mean: tl.tensor,
    gain: tl.tensor,
    k8: tl.tensor,
    v8: tl.tensor,
    ones: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """One tile of one head. `ones` is zero for padding, so that the attention kernel needs no mask."""
    tiles, slot = tl.num_programs(0), tl.program_id(1).to(tl.int64)
    batch, head, tile = slot // HEADS, slot % HEADS, slot * tiles + tl.program_id(0)
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    first = batch * keys + tl.program_id(0) * TILE
    start, count = (first * HEADS + head) * HEAD_DIM, keys - tl.program_id(0) * TILE

    exists = _exists(valid, first, row, count)
    x = tl.load(k + start + row * HEADS * HEAD_DIM + column, exists, other=0).to(tl.float32)
    x -= for_each_row(mean + slot * HEAD_DIM, row, column)
    x = tl.where(exists, x * (1 / for_each_row(gain + slot * HEAD_DIM, row, column)), 0)
    scale = tl.maximum(tl.max(tl.abs(x)), MIN_AMAX) / 127
    tl.store(k8 + tile * TILE * HEAD_DIM + row * HEAD_DIM + column, to_int8(x * (1 / scale)))
    tl.store(scales + 2 * tile, scale)

    key = (row & ~14) | ((row & 2) << 2) | ((row & 12) >> 1)  # in the order that `_as_operand` gives
    exists = _exists(valid, first, key, count)
    x = tl.load(v + start + key * HEADS * HEAD_DIM + column, exists, other=0).to(tl.float32)
    factor = tl.div_rn(1.0, tl.maximum(tl.max(tl.abs(x)), MIN_AMAX)) * 448  # exact, since bfloat16 makes ties
    tl.store(v8 + tile * TILE * HEAD_DIM + column * TILE + row, (x * factor).to(tl.float8e4nv))
    tl.store(scales + 2 * tile + 1, 1 / factor)
    if head == 0:
        places = ((batch * tiles + tl.program_id(0)) * SUM_WIDTH + tl.arange(0, SUM_WIDTH)[None, :]) * TILE
        tl.store(ones + places + row, exists.to(tl.float32).to(tl.float8e4nv))


@triton.jit  # type: ignore[untyped-decorator]
def for_each_row(vector: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A load of one row would impose its layout on the whole tile."""
    return tl.load(vector + 0 * row + column)


@triton.jit  # type: ignore[untyped-decorator]
def _exists(valid: tl.tensor, first: tl.tensor, key: tl.tensor, count: tl.tensor) -> tl.tensor:
    return key < count if valid is None else tl.load(valid + first + key, key < count, other=0) != 0


@triton.jit  # type: ignore[untyped-decorator]
def to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds a float to the integer in its last bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
