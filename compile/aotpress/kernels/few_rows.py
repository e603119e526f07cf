"""A linear layer with an int8 weight, for a few rows. It takes about the time of reading the weight."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

_BLOCK_N = 4


@triton_op("aotpress::int8_linear_few_rows", mutates_args=())
def int8_linear_few_rows(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` is a matrix. Each of its rows reads the whole weight."""
    (rows, width), outputs = x.shape, weight.shape[0]
    out = x.new_empty(rows, outputs)
    wrap_triton(_int8_linear_kernel)[(triton.cdiv(outputs, _BLOCK_N), rows)](
        x.contiguous(), weight, scales, bias, out, N=outputs, K=width, BLOCK_N=_BLOCK_N, BLOCK_K=1024
    )
    return out


@triton.jit
def _int8_linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, offs_n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n, starts = offs_n < N, weight + offs_n.to(tl.int64)[:, None] * K
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + row * K + offs_k, offs_k < K, other=0).to(tl.float32)
        acc += tl.load(starts + offs_k, mask_n[:, None] & (offs_k < K), other=0).to(tl.float32) * values
    result = tl.sum(acc, axis=1) * tl.load(scales + offs_n, mask_n)
    if bias is not None:
        result += tl.load(bias + offs_n, mask_n)
    tl.store(out + row * N + offs_n, result, mask_n)
