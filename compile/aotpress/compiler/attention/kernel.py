"""8-bit attention in Triton. `reference.py` says what it computes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from . import reference
from .calls import Attention
from .reference import Smoothing

_TILE = tl.constexpr(reference.TILE)
_TOP_BYTE = tl.constexpr(reference.TOP_BYTE)
_MIN_AMAX = tl.constexpr(reference.MIN_AMAX)
_SUM_WIDTH = tl.constexpr(16)
"""The narrowest FP8 matmul that runs at full rate."""


def attention(call: Attention, smoothing: Smoothing, capability: int) -> Tensor:
    mean, gain = (each.flatten(1).contiguous() for each in smoothing)
    q, k, v = (each.transpose(1, 2).contiguous() for each in call[:3])
    valid = None if (mask := call.valid_keys()) is None else mask.to(torch.int8).contiguous()
    result: Tensor = _attention(q, k, v, valid, mean, gain, call.softmax_scale(), capability)
    return result.transpose(1, 2)


def launch_options(capability: int) -> dict[str, int]:
    """Hopper has the shared memory for two programs on a multiprocessor, and the others for one.

    Ada and Hopper add FP8 products with about 14 bits, so there each tile's sum starts from zero (`BY_TILE`).
    """
    if capability == 90:
        return {"ROWS": 64, "BY_TILE": True, "num_warps": 4, "num_stages": 3}
    is_ada = capability == 89
    return {"ROWS": 64 if is_ada else 128, "BY_TILE": is_ada, "num_warps": 8, "num_stages": 3}


@triton_op("aotpress::attention_8bit", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    valid: Tensor | None,
    mean: Tensor,
    gain: Tensor,
    scale: float,
    capability: int,
) -> Tensor:
    """q, k and v are (batch, tokens, heads, head_dim)."""
    (batch, queries, heads, head_dim), keys = q.shape, k.shape[1]
    tiles, options = (keys + reference.TILE - 1) // reference.TILE, launch_options(capability)
    # Flat, since tracing would assume that a dim of `tiles` is never 1.
    k8 = k.new_empty(batch * heads * tiles * reference.TILE * head_dim, dtype=torch.int8)
    v8 = torch.empty_like(k8, dtype=torch.float8_e4m3fn)
    ones = v8.new_empty(batch * tiles * _SUM_WIDTH.value * reference.TILE)
    scales, out = k.new_empty(batch * heads * tiles * 2, dtype=torch.float32), torch.empty_like(q)
    sizes = {"HEADS": heads, "HEAD_DIM": head_dim}
    wrap_triton(_quantize_kv_kernel)[(tiles, batch * heads)](
        *(k, v, k if valid is None else valid, mean, gain, k8, v8, ones, scales, keys),
        **sizes,
        MASKED=valid is not None,
        num_warps=8,
    )
    wrap_triton(_attention_kernel)[((queries + options["ROWS"] - 1) // options["ROWS"], batch * heads)](
        *(q, gain, k8, v8, ones, scales, out, queries, keys),
        **sizes,
        SCALE=scale * math.log2(math.e),
        **options,
    )
    return out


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
    MASKED: tl.constexpr,
) -> None:
    """One tile of one head. `ones` is zero for padding, so that the attention kernel needs no mask."""
    tiles, slot = tl.num_programs(0), tl.program_id(1).to(tl.int64)
    batch, head, tile = slot // HEADS, slot % HEADS, slot * tiles + tl.program_id(0)
    row, column = tl.arange(0, _TILE)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    first = batch * keys + tl.program_id(0) * _TILE
    start, count = (first * HEADS + head) * HEAD_DIM, keys - tl.program_id(0) * _TILE

    exists = _exists(valid + first, row, count, MASKED)
    x = tl.load(k + start + row * HEADS * HEAD_DIM + column, exists, other=0).to(tl.float32)
    x -= _for_each_row(mean + slot * HEAD_DIM, row, column)
    x = tl.where(exists, x * (1 / _for_each_row(gain + slot * HEAD_DIM, row, column)), 0)
    scale = tl.maximum(tl.max(tl.abs(x)), _MIN_AMAX) / 127
    tl.store(k8 + tile * _TILE * HEAD_DIM + row * HEAD_DIM + column, _int8(x * (1 / scale)))
    tl.store(scales + 2 * tile, scale)

    key = (row & ~14) | ((row & 2) << 2) | ((row & 12) >> 1)  # in the order that `_as_operand` gives
    exists = _exists(valid + first, key, count, MASKED)
    x = tl.load(v + start + key * HEADS * HEAD_DIM + column, exists, other=0).to(tl.float32)
    factor = (
        tl.div_rn(1.0, tl.maximum(tl.max(tl.abs(x)), _MIN_AMAX)) * 448
    )  # exact, since bfloat16 makes ties
    tl.store(v8 + tile * _TILE * HEAD_DIM + column * _TILE + row, (x * factor).to(tl.float8e4nv))
    tl.store(scales + 2 * tile + 1, 1 / factor)
    if head == 0:
        places = ((batch * tiles + tl.program_id(0)) * _SUM_WIDTH + tl.arange(0, _SUM_WIDTH)[None, :]) * _TILE
        tl.store(ones + places + row, exists.to(tl.float32).to(tl.float8e4nv))


@triton.jit  # type: ignore[untyped-decorator]
def _attention_kernel(
    q: tl.tensor,
    gain: tl.tensor,
    k8: tl.tensor,
    v8: tl.tensor,
    ones: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    BY_TILE: tl.constexpr,
) -> None:
    tiles, slot = (keys + _TILE - 1) // _TILE, tl.program_id(1).to(tl.int64)
    batch, head = slot // HEADS, slot % HEADS
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    start = ((batch * queries + tl.program_id(0) * ROWS) * HEADS + head) * HEAD_DIM
    places, exists = row * HEADS * HEAD_DIM + column, row < queries - tl.program_id(0) * ROWS
    x = tl.load(q + start + places, exists, other=0) * _for_each_row(gain + slot * HEAD_DIM, row, column)
    q_scale = tl.maximum(tl.max(tl.abs(x), 1), _MIN_AMAX) / 127
    q8 = _int8(x * (1 / q_scale)[:, None])
    q_scale *= SCALE

    k8 += slot * tiles * _TILE * HEAD_DIM
    v8 += slot * tiles * _TILE * HEAD_DIM
    ones += batch * tiles * _SUM_WIDTH * _TILE
    scales += slot * tiles * 2

    # The sums are kept in the units of the latest tile: 2^top for `total`, and 2^top * v_scale for `result`.
    result, total = tl.zeros((ROWS, HEAD_DIM), tl.float32), tl.zeros((ROWS, _SUM_WIDTH), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)
    highest, v_scale = top, 1.0
    for tile in range(0, tiles, 1):
        k_scale, new_v_scale = tl.load(scales + 2 * tile), tl.load(scales + 2 * tile + 1)
        unit = (q_scale + 0 * top) * k_scale  # in the layout of `top`, or it would be converted each time
        scores = tl.dot(q8, _transposed(k8, tile, _TILE, HEAD_DIM), out_dtype=tl.int32)
        new_top = tl.max(scores, 1).to(tl.float32) * unit
        highest = tl.maximum(highest, new_top)
        new_top = tl.maximum(new_top, highest - 24)  # or the sums could overflow
        codes = scores.to(tl.float32) * (8 * unit)[:, None] + (new_top * -8 + _TOP_BYTE)[:, None]
        p = _bytes(_as_operand(codes, ROWS)).to(tl.float8e4nv, bitcast=True)

        v_tile = _transposed(v8, tile, HEAD_DIM, _TILE)
        one_tile = _transposed(ones, tile, _SUM_WIDTH, _TILE)
        rescale = tl.exp2(top - new_top)[:, None]
        if BY_TILE:
            added = tl.dot(p, one_tile)
            result = tl.fma(result, rescale * (v_scale / new_v_scale), tl.dot(p, v_tile))
            total = tl.fma(total, rescale, added)
        else:
            total = tl.dot(p, one_tile, total * rescale)
            result = tl.dot(p, v_tile, result * (rescale * (v_scale / new_v_scale)))
        top, v_scale = new_top, new_v_scale

    total = tl.max(total, 1)
    tl.store(out + start + places, result * tl.where(total > 0, v_scale / total, 0)[:, None], exists)


@triton.jit  # type: ignore[untyped-decorator]
def _for_each_row(vector: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A load of one row would impose its layout on the whole tile."""
    return tl.load(vector + 0 * row + column)


@triton.jit  # type: ignore[untyped-decorator]
def _exists(valid: tl.tensor, key: tl.tensor, count: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(valid + key, key < count, other=0) != 0 if MASKED else key < count


@triton.jit  # type: ignore[untyped-decorator]
def _transposed(tiles: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """No tensor descriptor: AOTInductor gives the whole grid the scratch memory that one program needs."""
    places = tl.arange(0, HEIGHT)[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]
    return tl.load(tiles + tile * HEIGHT * WIDTH + places)


@triton.jit  # type: ignore[untyped-decorator]
def _as_operand(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A thread has 2 + 2 of 16 columns from one matmul, and the next wants 4 in a row. This moves no data."""
    return tl.reshape(tl.permute(tl.reshape(x, (ROWS, _TILE // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), (ROWS, _TILE))


@triton.jit  # type: ignore[untyped-decorator]
def _int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds a float to the integer in its last bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit  # type: ignore[untyped-decorator]
def _bytes(x: tl.tensor) -> tl.tensor:
    """Rounded, and clamped at zero. This assembles to one instruction for two values."""
    return tl.inline_asm_elementwise(
        """{ .reg .s32 a, b, c, d, high;
        cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, high; }""",
        "=r,f,f,f,f",
        [x],
        tl.int8,
        is_pure=True,
        pack=4,
    )
