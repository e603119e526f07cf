"""The passes' kernels compile for ZeroGPU as their operations launch them, at the widths of large models."""

import pytest
import torch

from aotpress.kernels import lora, norm_rotary, quantize
from without_gpu.cross_compile import assert_launches_fit

SM120 = {"capability": 120, "shared_kb": 99}
TOKENS = 4


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("by_pair", [True, False])
@pytest.mark.parametrize(("heads", "normed"), [(24, 128), (40, 5120)])
def test_norm_and_rotary(heads, normed, by_pair):
    x, table = bf16(1, TOKENS, heads, 128), torch.empty(TOKENS, 128)
    sines = None if by_pair else table.clone()
    with assert_launches_fit(norm_rotary, **SM120):
        norm_rotary.rms_norm_rotary([x], [bf16(normed)], [1e-6], [table], [sines])


@pytest.mark.parametrize("prologue", ["", "gelu", "swiglu", "layer_norm", "rms_norm"])
def test_fp8_quantization(prologue):
    x, gain, shift = bf16(TOKENS, 12288), bf16(1, 12288), bf16(1, 12288)
    with assert_launches_fit(quantize, **SM120):
        quantize.quantize_fp8_per_token(x, 1e-12, prologue, gain, shift, 1e-6)


def test_fp8_quantization_of_concatenations():
    with assert_launches_fit(quantize, **SM120):
        quantize.quantize_fp8_per_token(bf16(TOKENS, 12288), 1e-12, "gelu", left=bf16(TOKENS, 3072))
        quantize.quantize_fp8_per_token(bf16(TOKENS, 3072), 1e-12, above=bf16(TOKENS, 3072))


@pytest.mark.parametrize("gelu", [True, False])
def test_adding_a_lora(gelu):
    y, low_rank, up = bf16(TOKENS, 3072), bf16(TOKENS, 64), bf16(3072, 64)
    with assert_launches_fit(lora, **SM120):
        lora.add_lora(y, low_rank, torch.ones(64), up, gelu)
