"""Triton kernels for fusions where Inductor's own reach only half of the memory bandwidth.

They use no feature that is particular to one GPU architecture. A tensor that a kernel does not need is passed
as None. Inductor would write another tensor once more for each place that it takes.
"""

import torch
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
    batch, _, heads, width = xs[0].shape
    joint = xs[0].new_empty(batch, sum(x.shape[1] for x in xs), heads, width)
    start, padded = 0, triton.next_power_of_2(heads)
    for x, weight, epsilon, table, sine in zip(xs, weights, eps, tables, sines, strict=True):
        wrap_triton(_rms_norm_rotary_kernel)[(batch * x.shape[1],)](
            x.contiguous(),
            weight.contiguous(),
            table.float().contiguous(),
            None if sine is None else sine.float().contiguous(),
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
def _rms_norm_rotary_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    sines: tl.tensor,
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
    cos, next_cos = _pairs(tl.load(table + token * WIDTH + column), 1, WIDTH)
    if sines is None:
        sin, next_sin, next_cos = next_cos, next_cos, cos
    else:
        sin, next_sin = _pairs(tl.load(sines + token * WIDTH + column), 1, WIDTH)
    squares = tl.sum(values * values, axis=1, keep_dims=True)
    if NORMED == WIDTH:
        gains = tl.load(weight + column)
    else:
        gains = tl.load(weight + places, exists, other=0)
        squares = tl.sum(squares, axis=0, keep_dims=True)
    values *= tl.rsqrt(squares / NORMED + EPS) * gains.to(tl.float32)

    real, imaginary = _pairs(values, PADDED, WIDTH)
    rotated = tl.join(real * cos - imaginary * sin, real * next_sin + imaginary * next_cos)
    first = (batch * joint_tokens + start + token) * HEADS * WIDTH
    tl.store(joint + first + places, tl.reshape(rotated, (PADDED, WIDTH)), exists)


@triton.jit  # type: ignore[untyped-decorator]
def _pairs(x: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The even channels and the odd ones."""
    return tl.split(tl.reshape(x, (ROWS, WIDTH // 2, 2)))


@triton_op("aotpress::quantize_fp8_per_token", mutates_args=())
def quantize_fp8_per_token(
    x: Tensor,
    floor: float,
    prologue: str = "",
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 0.0,
    above: Tensor | None = None,
    left: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` in FP8 and each token's scale, after the prologue: `gelu`, `swiglu`, `layer_norm` or `rms_norm`.

    `gain` and `shift` have one row for each sample. SwiGLU's gain has one for each token. The tokens `above`
    join `x` before the prologue, and the channels on the `left` join it afterwards.
    """
    x, width = x.contiguous(), x.shape[1]
    first_row, first_column = 0 if above is None else above.shape[0], 0 if left is None else left.shape[1]
    count = first_row + x.shape[0]
    rows = x.new_empty(count, first_column + width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(count, 1, dtype=torch.float32)
    wrap_triton(_quantize_fp8_kernel)[(count,)](
        x,
        *(None if each is None else each.contiguous() for each in (gain, shift, above, left)),
        rows,
        scales,
        count if gain is None else count * width // gain.numel(),
        first_row,
        FIRST_COLUMN=first_column,
        WIDTH=width,
        PADDED=triton.next_power_of_2(first_column + width),
        FLOOR=floor,
        PROLOGUE=prologue,
        EPS=eps,
    )
    return rows, scales


@triton.autotune([triton.Config({}, num_warps=each) for each in (4, 8, 16)], key=["WIDTH"])  # type: ignore[untyped-decorator]
@triton.jit  # type: ignore[untyped-decorator]
def _quantize_fp8_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    above: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    FIRST_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    FLOOR: tl.constexpr,
    PROLOGUE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED) - FIRST_COLUMN
    exists = (column >= 0) & (column < WIDTH)
    token = x + (row - first_row) * WIDTH
    if above is not None:
        token = tl.where(row < first_row, above + row * WIDTH, token)
    values = tl.load(token + column, exists, other=0, eviction_policy="evict_first").to(tl.float32)
    places = (tl.program_id(0) // tokens).to(tl.int64) * WIDTH + column
    if PROLOGUE == "layer_norm":
        values = tl.where(exists, values - tl.sum(values, axis=0) / WIDTH, 0)
        values = _rms_norm(values, WIDTH, EPS) * tl.load(gain + places, exists, other=0)
        values += tl.load(shift + places, exists, other=0)
    elif PROLOGUE == "rms_norm":
        values = _rms_norm(values, WIDTH, EPS) * tl.load(gain + places, exists, other=0)
    elif PROLOGUE == "swiglu":
        up = tl.load(gain + places, exists, other=0, eviction_policy="evict_first")
        values *= _sigmoid2(1.442695 * values) * up
    elif PROLOGUE == "gelu":
        values = _gelu(values)
    if left is not None:  # each prologue leaves zeros there
        values += tl.load(left + (row + 1) * FIRST_COLUMN + column, column < 0, other=0)
    scale = tl.maximum(tl.max(tl.abs(values), axis=0), FLOOR) / 448
    tl.store(
        rows + row * (FIRST_COLUMN + WIDTH) + FIRST_COLUMN + column, values * (1 / scale), column < WIDTH
    )
    tl.store(scales + row, scale)


@triton_op("aotpress::add_lora", mutates_args=())
def add_lora(y: Tensor, low_rank: Tensor, scales: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """`y + (low_rank * scales) @ up.T` in one pass over the matrix `y`, and then the GELU."""
    (count, width), out = y.shape, y.new_empty(y.shape)
    wrap_triton(_add_lora_kernel)[((width + 127) // 128 * ((count + 63) // 64),)](
        *(each.contiguous() for each in (y, low_rank, scales, up)),
        out,
        count,
        up.shape[1] // 8,
        WIDTH=width,
        ROWS=64,
        COLUMNS=128,
        GELU=gelu,
        num_warps=4,
        num_stages=2,
    )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _add_lora_kernel(
    y: tl.tensor,
    low_rank: tl.tensor,
    scales: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eighths: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    across, rank = (WIDTH + COLUMNS - 1) // COLUMNS, eighths * 8  # a known multiple gives wide loads
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = (row < count) & (column < WIDTH)
    base = tl.load(y + row * WIDTH + column, exists, other=0)
    values = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rank, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(low_rank + row * rank + k[None, :], (row < count) & (k[None, :] < rank), other=0)
        right = tl.load(up + column * rank + k[:, None], (column < WIDTH) & (k[:, None] < rank), other=0)
        left = (left * tl.load(scales + k[None, :], k[None, :] < rank, other=0)).to(right.dtype)
        values = tl.dot(left, right, values)
    values += base
    if GELU:
        values = _gelu(values)
    tl.store(out + row * WIDTH + column, values, exists)


@triton.jit  # type: ignore[untyped-decorator]
def _gelu(x: tl.tensor) -> tl.tensor:
    """The tanh form."""
    return x * _sigmoid2(x * (2.3022082 + 0.10294324 * x * x))


@triton.jit  # type: ignore[untyped-decorator]
def _sigmoid2(x: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^-x). A square of rsqrt is cheaper than a division."""
    root = tl.rsqrt(1 + tl.exp2(-x))
    return root * root


@triton.jit  # type: ignore[untyped-decorator]
def _rms_norm(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=0) / WIDTH + EPS)
