"""Calls of attention for the kernels' tests."""

import torch

import toys
from aotpress.kernels.attention.calls import Attention


def noise(batch=1, heads=2, queries=70, keys=300, head_dim=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    sizes = (queries, keys, keys)
    return Attention(*(torch.randn(batch, heads, n, head_dim, device=toys.DEVICE).to(dtype) for n in sizes))


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def exact(call):
    return Attention(*(each.float() for each in call[:3]), *call[3:]).run()
