"""The one hand-written kernel. Inductor's own reads rotary pairs without vector loads."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton


@triton_op("aotpress::norm_and_rotate", mutates_args=())
def norm_and_rotate(
    xs: list[Tensor], weights: list[Tensor], tables: list[Tensor], eps: list[float]
) -> Tensor:
    """Each stream after its RMS norm and rotation, one after another along the tokens."""
    batch, _, heads, width = xs[0].shape
    joint = xs[0].new_empty(batch, sum(x.shape[1] for x in xs), heads, width)
    start, padded = 0, triton.next_power_of_2(heads)
    for x, weight, table, epsilon in zip(xs, weights, tables, eps, strict=True):
        wrap_triton(_one_token)[(batch * x.shape[1],)](
            x.contiguous(),
            weight.contiguous(),
            table.float().contiguous(),
            joint,
            x.shape[1],
            joint.shape[1],
            start,
            HEADS=heads,
            PADDED=padded,
            WIDTH=width,
            NORMED=weight.shape[0],
            EPS=epsilon,
            num_warps=max(1, padded * width // 1024),
        )
        start += x.shape[1]
    return joint


@triton.jit  # type: ignore[untyped-decorator]
def _one_token(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    joint: tl.tensor,
    tokens: tl.tensor,
    joint_tokens: tl.tensor,
    start: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    batch, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    head, column = tl.arange(0, PADDED)[:, None], tl.arange(0, WIDTH)[None, :]
    places, exists = head * WIDTH + column, head < HEADS

    values = tl.load(x + (batch * tokens + token) * HEADS * WIDTH + places, exists, other=0).to(tl.float32)
    turns = tl.load(table + token * WIDTH + column)
    squares = tl.sum(values * values, axis=1, keep_dims=True)
    if NORMED == WIDTH:
        gains = tl.load(weight + column)
    else:
        gains = tl.load(weight + places, exists, other=0)
        squares = tl.sum(squares, axis=0, keep_dims=True)
    values *= tl.rsqrt(squares / NORMED + EPS) * gains.to(tl.float32)

    real, imaginary = tl.split(tl.reshape(values, (PADDED, WIDTH // 2, 2)))
    cos, sin = tl.split(tl.reshape(turns, (1, WIDTH // 2, 2)))
    rotated = tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), (PADDED, WIDTH))
    tl.store(joint + (batch * joint_tokens + start + token) * HEADS * WIDTH + places, rotated, exists)
