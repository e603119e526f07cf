"""The passes' kernels compile for ZeroGPU, at the widths of large models."""

import pytest

from aotpress.compiler.passes import kernels
from cross_compile import assert_fits

SM120 = {"capability": 120, "shared_kb": 99}


@pytest.mark.parametrize("by_pair", [True, False])
@pytest.mark.parametrize(("heads", "padded", "normed"), [(24, 32, 128), (40, 64, 5120)])
def test_norm_and_rotary(heads, padded, normed, by_pair):
    types = dict.fromkeys(("x", "weight", "joint"), "*bf16") | dict.fromkeys(("table", "sines"), "*fp32")
    types |= dict.fromkeys(("tokens", "joint_tokens", "start"), "i32")
    options = {"HEADS": heads, "PADDED": padded, "WIDTH": 128, "NORMED": normed, "num_warps": padded // 8}
    assert_fits(kernels._rms_norm_rotary_kernel, types, options | {"EPS": 1e-6, "BY_PAIR": by_pair}, **SM120)


@pytest.mark.parametrize("prologue", ["", "gelu", "swiglu", "layer_norm", "rms_norm"])
def test_fp8_quantization(prologue):
    types = dict.fromkeys(("x", "gain", "shift"), "*bf16") | {"rows": "*fp8e4nv", "scales": "*fp32"}
    options = {"WIDTH": 12288, "PADDED": 16384, "FLOOR": 1e-12, "PROLOGUE": prologue, "EPS": 1e-6}
    assert_fits(
        kernels._quantize_fp8_kernel.fn, types | {"tokens": "i32"}, options | {"num_warps": 16}, **SM120
    )


@pytest.mark.parametrize("gelu", [True, False])
def test_adding_a_lora(gelu):
    types = dict.fromkeys(("y", "low_rank", "up", "out"), "*bf16") | {"scales": "*fp32"}
    types |= {"count": "i32", "eighths": "i32"}
    options = {"WIDTH": 3072, "ROWS": 64, "COLUMNS": 128, "GELU": gelu, "num_warps": 4, "num_stages": 2}
    assert_fits(kernels._add_lora_kernel, types, options, **SM120)
