"""8-bit attention in Triton. `reference.py` says what it computes."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from . import descriptors, reference
from .calls import Attention
from .quantize_kv import (
    BLOCK_N,
    MIN_AMAX,
    SUM_WIDTH,
    QuantizedKV,
    TileMeans,
    for_each_row,
    quantize_kv,
    to_int8,
)
from .select_tiles import Selection, select_tiles, visit_count
from .sparsity import Sparsity

_TOP_BYTE = tl.constexpr(reference.TOP_BYTE)
_TOP_LOG2 = tl.constexpr(math.log2(reference.TOP_VALUE))
SPARSE_ARGUMENTS = (*Sparsity._fields, *Selection._fields, "k_means", "v_means")
"""Those of the kernel that are None for dense attention."""


def attention(call: Attention, capability: int, sparsity: Sparsity | None = None) -> Tensor:
    """With `sparsity`, the queries and the keys have to be the same tokens."""
    arguments = *_by_token(call), call.valid_keys(), call.softmax_scale(), capability
    result: Tensor = _sparse_attention(*arguments, *sparsity) if sparsity else _attention(*arguments)
    return result.transpose(1, 2)


def visited(call: Attention, capability: int, sparsity: Sparsity) -> Tensor:
    """(batch, heads, blocks, candidates): whether a block of queries in `attention` visits a tile."""
    (q, k, v), block_m = _by_token(call), launch_options(capability)["BLOCK_M"]
    _, sparse = _sparse_inputs(q, k, v, call.valid_keys(), call.softmax_scale(), capability, sparsity)
    bias = sparse["bias"].view(*call.query.shape[:2], -(-q.shape[1] // block_m), -1)
    return bias[..., : int(sparse["pixels"]) // BLOCK_N.value].isinf()


def launch_options(capability: int) -> dict[str, Any]:
    """Hopper has the shared memory for two programs on a multiprocessor, and the others for one.

    Ada and Hopper add FP8 products with about 14 bits, so there each tile's sum starts from zero (`BY_TILE`).
    """
    block_m, warps = {89: (64, 8), 90: (64, 4)}.get(capability, (128, 8))
    switches = {"BY_TILE": capability in (89, 90), "TMA": capability == 90}
    blocks = {"BLOCK_M": block_m, "BLOCK_MEANS": 128 if capability == 90 else 32}
    return {**blocks, **switches, "num_warps": warps, "num_stages": 3}


def tile_shapes(head_dim: int) -> dict[str, tuple[int, int]]:
    return {
        "k8": (BLOCK_N.value, head_dim),
        "v8": (head_dim, BLOCK_N.value),
        "ones": (SUM_WIDTH.value, BLOCK_N.value),
    }


def attend(q: Tensor, kv: QuantizedKV, keys: int, scale: float, capability: int, **sparse: Tensor) -> Tensor:
    """The attention kernel by itself. q is (batch, tokens, heads, head_dim)."""
    (batch, queries, heads, head_dim), options = q.shape, launch_options(capability)
    grid = (queries + options["BLOCK_M"] - 1) // options["BLOCK_M"], batch * heads
    # Flat, since Inductor fails on a kernel's output whose strides it cannot prove, as after a slice of q.
    out = q.new_empty(q.numel())
    arguments = {"q": q, **kv._asdict(), "out": out, "queries": queries, "keys": keys}
    arguments |= {name: sparse.get(name) for name in SPARSE_ARGUMENTS}
    options |= {"HEADS": heads, "HEAD_DIM": head_dim, "SCALE": scale * math.log2(math.e)}
    if options["TMA"]:
        descriptors.launch(_attention_kernel, grid, tile_shapes(head_dim), **arguments, **options)
    else:
        wrap_triton(_attention_kernel)[grid](**arguments, **options)
    return out.view(q.shape)


@triton_op("aotpress::attention_8bit", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None, scale: float, capability: int
) -> Tensor:
    return attend(q, quantize_kv(q, k, v, valid), k.shape[1], scale, capability)


@triton_op("aotpress::sparse_attention_8bit", mutates_args=())
def _sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    valid: Tensor | None,
    scale: float,
    capability: int,
    share: Tensor,
    pixels: Tensor,
    order: Tensor,
) -> Tensor:
    kv, sparse = _sparse_inputs(q, k, v, valid, scale, capability, Sparsity(share, pixels, order))
    return attend(q, kv, k.shape[1], scale, capability, **sparse)


def _sparse_inputs(
    q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None, scale: float, capability: int, sparsity: Sparsity
) -> tuple[QuantizedKV, dict[str, Tensor]]:
    arranged, means = sparsity.arranged(k.shape[1]), TileMeans.empty(k)
    kv = quantize_kv(q, k, v, valid, arranged.order, means)
    selection = select_tiles(q, kv.gain, means, arranged, scale, launch_options(capability)["BLOCK_M"])
    return kv, arranged._asdict() | selection._asdict() | means._asdict()


def _by_token(call: Attention) -> list[Tensor]:
    return [each.transpose(1, 2).contiguous() for each in call[:3]]


@triton.jit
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
    share: tl.tensor,
    pixels: tl.tensor,
    order: tl.tensor,
    visits: tl.tensor,
    bias: tl.tensor,
    k_means: tl.tensor,
    v_means: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_MEANS: tl.constexpr,
    BY_TILE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    tiles, off_bh = (keys + BLOCK_N - 1) // BLOCK_N, tl.program_id(1).to(tl.int64)
    batch, head = off_bh // HEADS, off_bh % HEADS
    offs_m, offs_d = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    start, offs, mask = _rows(order, batch * queries * HEADS + head, queries, HEADS, HEAD_DIM, BLOCK_M, "")
    x = tl.load(q + start + offs, mask, other=0)
    x *= for_each_row(gain + off_bh * HEAD_DIM, offs_m, offs_d)
    q_scale = tl.maximum(tl.max(tl.abs(x), 1), MIN_AMAX) / 127
    q8 = to_int8(x * (1 / q_scale)[:, None])
    q_scale *= SCALE

    # The sums are kept in the units of the latest tile: 2^m_i for `l_i`, and 2^m_i * v_scale for `acc`.
    acc, l_i = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32), tl.zeros((BLOCK_M, SUM_WIDTH), tl.float32)
    m_i = tl.full((BLOCK_M,), -1e30, tl.float32)
    first, candidates = off_bh * tiles, 0
    state = acc, l_i, m_i, m_i, tl.full((), 1, tl.float32)
    inputs = q8, q_scale, k8, v8, ones, scales + first * 2, first, batch * tiles
    if order is not None:  # the tiles after the candidates are dense, and at a share of one there are none
        is_sparse = tl.minimum((tl.program_id(0) + 1) * BLOCK_M, queries) <= tl.load(pixels)
        candidates = tl.where(is_sparse, tl.load(pixels) // BLOCK_N, 0)
        row = (off_bh * tl.num_programs(0) + tl.program_id(0)) * tiles
        means = k_means + first * HEAD_DIM, v_means + first * HEAD_DIM, bias + row
        state = _attend_tiles(state, inputs, visits + row, 0, visit_count(share, candidates), BY_TILE, TMA)
    state = _attend_tiles(state, inputs, None, candidates, tiles, BY_TILE, TMA)
    if order is not None:
        state = _attend_means(state, q8, q_scale, means, candidates, BLOCK_MEANS)

    acc, l_i, _, _, v_scale = state
    l_i = tl.max(l_i, 1)
    # With another cache modifier, so that the offsets are not kept in registers all through the loop.
    start, offs, mask = _rows(order, batch * queries * HEADS + head, queries, HEADS, HEAD_DIM, BLOCK_M, ".cg")
    tl.store(out + start + offs, acc * tl.where(l_i > 0, v_scale / l_i, 0)[:, None], mask)


@triton.jit
def _rows(
    order: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """Where the program's queries are: an offset for all, one for each element, and a mask."""
    first, offs_m = tl.program_id(0) * BLOCK_M, tl.arange(0, BLOCK_M)[:, None]
    mask = offs_m < queries - first
    if order is None:
        head += first.to(tl.int64) * HEADS
    else:
        offs_m = tl.load(order + first + offs_m, mask, other=0, cache_modifier=CACHE).to(tl.int64)
    return head * HEAD_DIM, offs_m * HEADS * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], mask


@triton.jit
def _attend_tiles(
    state: tl.tensor,
    inputs: tl.tensor,
    visits: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    BY_TILE: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The tiles from `start` to `stop`, or those that `visits` has there."""
    acc, l_i, m_i, m_max, v_scale = state
    q8, q_scale, k8, v8, ones, scales, first, first_ones = inputs
    BLOCK_M: tl.constexpr = acc.shape[0]
    HEAD_DIM: tl.constexpr = acc.shape[1]
    for step in range(start, stop, 1):
        # The pipelined loop reads ahead, also past its end.
        tile = step if visits is None else _load_index(visits + tl.maximum(tl.minimum(step, stop - 1), 0))
        pair = scales + 2 * tile
        k_scale, new_v_scale = _load_pair(pair) if TMA else (tl.load(pair), tl.load(pair + 1))
        qk_scale = (q_scale + 0 * m_i) * k_scale  # in the layout of `m_i`, or it would be converted each time
        qk = tl.dot(q8, _transposed(k8, first, tile, BLOCK_N, HEAD_DIM, TMA), out_dtype=tl.int32)
        m_ij = tl.max(qk, 1).to(tl.float32) * qk_scale
        m_max = tl.maximum(m_max, m_ij)
        m_ij = tl.maximum(m_ij, m_max - 24)  # or the sums could overflow
        codes = qk.to(tl.float32) * (8 * qk_scale)[:, None] + (m_ij * -8 + _TOP_BYTE)[:, None]
        p = _bytes(_as_operand(codes, BLOCK_M)).to(tl.float8e4nv, bitcast=True)

        v_tile = _transposed(v8, first, tile, HEAD_DIM, BLOCK_N, TMA)
        one_tile = _transposed(ones, first_ones, tile, SUM_WIDTH, BLOCK_N, TMA)
        alpha = tl.exp2(m_i - m_ij)[:, None]
        if BY_TILE:
            l_ij = tl.dot(p, one_tile)
            acc = tl.fma(acc, alpha * (v_scale / new_v_scale), tl.dot(p, v_tile))
            l_i = tl.fma(l_i, alpha, l_ij)
        else:
            l_i = tl.dot(p, one_tile, l_i * alpha)
            acc = tl.dot(p, v_tile, acc * (alpha * (v_scale / new_v_scale)))
        m_i, v_scale = m_ij, new_v_scale
    return acc, l_i, m_i, m_max, v_scale


@triton.jit
def _attend_means(
    state: tl.tensor,
    q8: tl.tensor,
    q_scale: tl.tensor,
    means: tl.tensor,
    tiles: tl.tensor,
    BLOCK_MEANS: tl.constexpr,
) -> tl.tensor:
    """Attention to the mean key and value of each tile that is not visited, in bfloat16."""
    acc, l_i, m_i, _, v_scale = state
    k_means, v_means, bias = means
    q, offs_d = q8.to(tl.float32).to(k_means.dtype.element_ty), tl.arange(0, acc.shape[1])
    for first in tl.range(0, tiles, BLOCK_MEANS, num_stages=1):
        tile = first + tl.arange(0, BLOCK_MEANS)
        offs, mask = tile[:, None] * acc.shape[1] + offs_d[None, :], tile < tiles
        qk = tl.dot(q, tl.trans(tl.load(k_means + offs, mask[:, None], other=0))) * q_scale[:, None]
        qk += tl.load(bias + tile, mask, other=-float("inf"))[None, :]
        m_ij = tl.maximum(m_i, tl.max(qk, 1))
        p, alpha = tl.exp2(qk - (m_ij - _TOP_LOG2)[:, None]), tl.exp2(m_i - m_ij)[:, None]
        v = tl.load(v_means + offs, mask[:, None], other=0)
        acc = tl.dot(p.to(q.dtype), v, acc * (alpha * v_scale))
        l_i, m_i, v_scale = l_i * alpha + tl.sum(p, 1)[:, None], m_ij, 1.0
    return acc, l_i, m_i, m_i, v_scale


@triton.jit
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
        offs = tl.arange(0, HEIGHT)[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]
        return tl.load(tiles + first * HEIGHT * WIDTH + tile * HEIGHT * WIDTH + offs)


@triton.jit
def _load_pair(ptr: tl.tensor) -> tl.tensor:
    """Triton would take a load of its own through shared memory, with a barrier for each tile."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.v2.f32 {$0, $1}, [$2];",
        "=f,=f,l",
        [ptr.to(tl.int64)],
        (tl.float32, tl.float32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _load_index(ptr: tl.tensor) -> tl.tensor:
    """As in `_load_pair`."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.s32 $0, [$1];", "=r,l", [ptr.to(tl.int64)], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _as_operand(x: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """A thread has 2 + 2 of 16 columns from one matmul, and the next wants 4 in a row. This moves no data."""
    return tl.reshape(
        tl.permute(tl.reshape(x, (BLOCK_M, BLOCK_N // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), (BLOCK_M, BLOCK_N)
    )


@triton.jit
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
