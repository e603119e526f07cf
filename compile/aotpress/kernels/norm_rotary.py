"""The RMS norm and the rotary embedding of queries and keys, with one program for each token."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton


@triton_op("aotpress::rms_norm_rotary", mutates_args=())
def rms_norm_rotary(
    xs: list[Tensor],
    weights: list[Tensor],
    eps: list[float],
    tables: list[Tensor],
    sines: list[Tensor | None],
) -> Tensor:
    """Applies an RMS norm and a rotary embedding to each stream, and concatenates them along the tokens.

    A table has the cosine of each channel. Without `sines`, it has the cosine and the sine of each pair.
    """
    batch, _, heads, head_dim = xs[0].shape
    out = xs[0].new_empty(batch, sum(x.shape[1] for x in xs), heads, head_dim)
    start, block_h = 0, triton.next_power_of_2(heads)
    for x, weight, epsilon, table, sine in zip(xs, weights, eps, tables, sines, strict=True):
        wrap_triton(_rms_norm_rotary_kernel)[(batch * x.shape[1],)](
            x.contiguous(),
            weight.contiguous(),
            table.float().contiguous(),
            None if sine is None else sine.float().contiguous(),
            out,
            x.shape[1],
            out.shape[1],
            start,
            HEADS=heads,
            BLOCK_H=block_h,
            HEAD_DIM=head_dim,
            NORM_DIM=weight.shape[0],
            EPS=epsilon,
            num_warps=max(1, block_h * head_dim // 1024),
        )
        start += x.shape[1]
    return out


@triton.jit
def _rms_norm_rotary_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    out_tokens: tl.tensor,
    start: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NORM_DIM: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    batch, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    offs_h, offs_d = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    offs, mask = offs_h * HEAD_DIM + offs_d, offs_h < HEADS

    values = tl.load(x + (batch * tokens + token) * HEADS * HEAD_DIM + offs, mask, other=0).to(tl.float32)
    cos, next_cos = _pairs(tl.load(table + token * HEAD_DIM + offs_d), 1, HEAD_DIM)
    if sines is None:
        sin, next_sin, next_cos = next_cos, next_cos, cos
    else:
        sin, next_sin = _pairs(tl.load(sines + token * HEAD_DIM + offs_d), 1, HEAD_DIM)
    squares = tl.sum(values * values, axis=1, keep_dims=True)
    if NORM_DIM == HEAD_DIM:
        gains = tl.load(weight + offs_d)
    else:
        gains = tl.load(weight + offs, mask, other=0)
        squares = tl.sum(squares, axis=0, keep_dims=True)
    values *= tl.rsqrt(squares / NORM_DIM + EPS) * gains.to(tl.float32)

    real, imaginary = _pairs(values, BLOCK_H, HEAD_DIM)
    rotated = tl.join(real * cos - imaginary * sin, real * next_sin + imaginary * next_cos)
    first = (batch * out_tokens + start + token) * HEADS * HEAD_DIM
    tl.store(out + first + offs, tl.reshape(rotated, (BLOCK_H, HEAD_DIM)), mask)


@triton.jit
def _pairs(x: tl.tensor, BLOCK_H: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """The even channels and the odd ones."""
    return tl.split(tl.reshape(x, (BLOCK_H, HEAD_DIM // 2, 2)))
