"""8-bit attention in Triton. `reference.py` says what it computes."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from . import descriptors, reference
from .calls import Attention
from .rounding import MIN_AMAX, SUM_WIDTH, TILE, Rounded, for_each_row, rounded, to_int8

_TOP_BYTE = tl.constexpr(reference.TOP_BYTE)


def attention(call: Attention, capability: int) -> Tensor:
    q, k, v = (each.transpose(1, 2).contiguous() for each in call[:3])
    result: Tensor = _attention(q, k, v, call.valid_keys(), call.softmax_scale(), capability)
    return result.transpose(1, 2)


def launch_options(capability: int) -> dict[str, Any]:
    """Hopper has the shared memory for two programs on a multiprocessor, and the others for one.

    Ada and Hopper add FP8 products with about 14 bits, so there each tile's sum starts from zero (`BY_TILE`).
    """
    rows, warps = {89: (64, 8), 90: (64, 4)}.get(capability, (128, 8))
    switches = {"BY_TILE": capability in (89, 90), "TMA": capability == 90}
    return {"ROWS": rows, **switches, "num_warps": warps, "num_stages": 3}


def tile_shapes(head_dim: int) -> dict[str, tuple[int, int]]:
    return {"k8": (TILE.value, head_dim), "v8": (head_dim, TILE.value), "ones": (SUM_WIDTH.value, TILE.value)}


def attend(q: Tensor, kv: Rounded, keys: int, scale: float, capability: int) -> Tensor:
    """The attention kernel by itself. q is (batch, tokens, heads, head_dim)."""
    (batch, queries, heads, head_dim), options = q.shape, launch_options(capability)
    grid, out = ((queries + options["ROWS"] - 1) // options["ROWS"], batch * heads), torch.empty_like(q)
    arguments = {"q": q, **kv._asdict(), "out": out, "queries": queries, "keys": keys}
    options |= {"HEADS": heads, "HEAD_DIM": head_dim, "SCALE": scale * math.log2(math.e)}
    if options["TMA"]:
        descriptors.launch(_attention_kernel, grid, tile_shapes(head_dim), **arguments, **options)
    else:
        wrap_triton(_attention_kernel)[grid](**arguments, **options)
    return out


@triton_op("aotpress::attention_8bit", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None, scale: float, capability: int
) -> Tensor:
    return attend(q, rounded(q, k, v, valid), k.shape[1], scale, capability)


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
    TMA: tl.constexpr,
) -> None:
    tiles, slot = (keys + TILE - 1) // TILE, tl.program_id(1).to(tl.int64)
    batch, head = slot // HEADS, slot % HEADS
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    start = ((batch * queries + tl.program_id(0) * ROWS) * HEADS + head) * HEAD_DIM
    places, exists = row * HEADS * HEAD_DIM + column, row < queries - tl.program_id(0) * ROWS
    x = tl.load(q + start + places, exists, other=0) * for_each_row(gain + slot * HEAD_DIM, row, column)
    q_scale = tl.maximum(tl.max(tl.abs(x), 1), MIN_AMAX) / 127
    q8 = to_int8(x * (1 / q_scale)[:, None])
    q_scale *= SCALE

    first, first_ones = slot * tiles, batch * tiles
    scales += first * 2

    # The sums are kept in the units of the latest tile: 2^top for `total`, and 2^top * v_scale for `result`.
    result, total = tl.zeros((ROWS, HEAD_DIM), tl.float32), tl.zeros((ROWS, SUM_WIDTH), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)
    highest, v_scale = top, 1.0
    for tile in range(0, tiles, 1):
        pair = scales + 2 * tile
        k_scale, new_v_scale = _load_pair(pair) if TMA else (tl.load(pair), tl.load(pair + 1))
        unit = (q_scale + 0 * top) * k_scale  # in the layout of `top`, or it would be converted each time
        scores = tl.dot(q8, _transposed(k8, first, tile, TILE, HEAD_DIM, TMA), out_dtype=tl.int32)
        new_top = tl.max(scores, 1).to(tl.float32) * unit
        highest = tl.maximum(highest, new_top)
        new_top = tl.maximum(new_top, highest - 24)  # or the sums could overflow
        codes = scores.to(tl.float32) * (8 * unit)[:, None] + (new_top * -8 + _TOP_BYTE)[:, None]
        p = _bytes(_as_operand(codes, ROWS)).to(tl.float8e4nv, bitcast=True)

        v_tile = _transposed(v8, first, tile, HEAD_DIM, TILE, TMA)
        one_tile = _transposed(ones, first_ones, tile, SUM_WIDTH, TILE, TMA)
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
def _transposed(
    tiles: tl.tensor,
    first: tl.tensor,
    tile: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        return tl.trans(tiles.load([(first.to(tl.int32) + tile) * HEIGHT, 0]))
    else:
        places = tl.arange(0, HEIGHT)[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]
        return tl.load(tiles + first * HEIGHT * WIDTH + tile * HEIGHT * WIDTH + places)


@triton.jit  # type: ignore[untyped-decorator]
def _load_pair(place: tl.tensor) -> tl.tensor:
    """Triton would take a load of its own through shared memory, with a barrier for each tile."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.v2.f32 {$0, $1}, [$2];",
        "=f,=f,l",
        [place.to(tl.int64)],
        (tl.float32, tl.float32),
        is_pure=True,
        pack=1,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _as_operand(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A thread has 2 + 2 of 16 columns from one matmul, and the next wants 4 in a row. This moves no data."""
    return tl.reshape(tl.permute(tl.reshape(x, (ROWS, TILE // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), (ROWS, TILE))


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
