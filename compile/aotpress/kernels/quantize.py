"""Quantises tokens to FP8, with the activation or the norm before that. Each program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .activations import gelu_tanh, sigmoid2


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
    out = x.new_empty(count, first_column + width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(count, 1, dtype=torch.float32)
    wrap_triton(_quantize_fp8_kernel)[(count,)](
        x,
        *(None if each is None else each.contiguous() for each in (gain, shift, above, left)),
        out,
        scales,
        count if gain is None else count * width // gain.numel(),
        first_row,
        FIRST_COLUMN=first_column,
        N=width,
        BLOCK_N=triton.next_power_of_2(first_column + width),
        FLOOR=floor,
        PROLOGUE=prologue,
        EPS=eps,
    )
    return out, scales


@triton.autotune([triton.Config({}, num_warps=each) for each in (4, 8, 16)], key=["N"])
@triton.jit
def _quantize_fp8_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    above: tl.tensor,
    left: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    FIRST_COLUMN: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FLOOR: tl.constexpr,
    PROLOGUE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    row, offs_n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N) - FIRST_COLUMN
    mask = (offs_n >= 0) & (offs_n < N)
    token = x + (row - first_row) * N
    if above is not None:
        token = tl.where(row < first_row, above + row * N, token)
    values = tl.load(token + offs_n, mask, other=0, eviction_policy="evict_first").to(tl.float32)
    offs = (tl.program_id(0) // tokens).to(tl.int64) * N + offs_n
    if PROLOGUE == "layer_norm":
        values = tl.where(mask, values - tl.sum(values, axis=0) / N, 0)
        values = _rms_norm(values, N, EPS) * tl.load(gain + offs, mask, other=0)
        values += tl.load(shift + offs, mask, other=0)
    elif PROLOGUE == "rms_norm":
        values = _rms_norm(values, N, EPS) * tl.load(gain + offs, mask, other=0)
    elif PROLOGUE == "swiglu":
        up = tl.load(gain + offs, mask, other=0, eviction_policy="evict_first")
        values *= sigmoid2(1.442695 * values) * up
    elif PROLOGUE == "gelu":
        values = gelu_tanh(values)
    if left is not None:  # each prologue leaves zeros there
        values += tl.load(left + (row + 1) * FIRST_COLUMN + offs_n, offs_n < 0, other=0)
    scale = tl.maximum(tl.max(tl.abs(values), axis=0), FLOOR) / 448
    tl.store(out + row * (FIRST_COLUMN + N) + FIRST_COLUMN + offs_n, values * (1 / scale), offs_n < N)
    tl.store(scales + row, scale)


@triton.jit
def _rms_norm(x: tl.tensor, N: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=0) / N + EPS)
