"""Activations that several kernels apply."""

import triton
import triton.language as tl


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """The tanh form."""
    return x * sigmoid2(x * (2.3022082 + 0.10294324 * x * x))


@triton.jit
def sigmoid2(x: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^-x). A square of rsqrt is cheaper than a division."""
    root = tl.rsqrt(1 + tl.exp2(-x))
    return root * root
