"""Adds a LoRA's update to a linear layer's result."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .activations import gelu_tanh


@triton_op("aotpress::add_lora", mutates_args=())
def add_lora(y: Tensor, low_rank: Tensor, scales: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """`y + (low_rank * scales) @ up.T` in one pass over the matrix `y`, and then the GELU."""
    (m, n), out = y.shape, y.new_empty(y.shape)
    wrap_triton(_add_lora_kernel)[((n + 127) // 128 * ((m + 63) // 64),)](
        *(each.contiguous() for each in (y, low_rank, scales, up)),
        out,
        m,
        up.shape[1] // 8,
        N=n,
        BLOCK_M=64,
        BLOCK_N=128,
        GELU=gelu,
        num_warps=4,
        num_stages=2,
    )
    return out


@triton.jit
def _add_lora_kernel(
    y: tl.tensor,
    low_rank: tl.tensor,
    scales: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    rank_div_8: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    num_pid_n, rank = (N + BLOCK_N - 1) // BLOCK_N, rank_div_8 * 8  # a known multiple gives wide loads
    offs_m = (tl.program_id(0) // num_pid_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(0) % num_pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < m) & (offs_n < N)
    base = tl.load(y + offs_m * N + offs_n, mask, other=0)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, rank, 32):
        offs_k = start + tl.arange(0, 32)
        a = tl.load(
            low_rank + offs_m * rank + offs_k[None, :], (offs_m < m) & (offs_k[None, :] < rank), other=0
        )
        b = tl.load(up + offs_n * rank + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < rank), other=0)
        a = (a * tl.load(scales + offs_k[None, :], offs_k[None, :] < rank, other=0)).to(b.dtype)
        acc = tl.dot(a, b, acc)
    acc += base
    if GELU:
        acc = gelu_tanh(acc)
    tl.store(out + offs_m * N + offs_n, acc, mask)
