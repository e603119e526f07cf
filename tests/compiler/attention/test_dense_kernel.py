"""8-bit attention: what the precision costs, and that the kernel computes it on each architecture."""

from functools import partial
from unittest import mock

import pytest
import sympy
import torch
import triton
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._inductor import ir
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.scheduler import Scheduler
from torch.utils._sympy.functions import FloorDiv
from triton.backends.compiler import GPUTarget

import aotpress
import toys
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.inductor.generate import descriptors_in_cpp
from aotpress.compiler.verify import attention as checks
from aotpress.compiler.verify.probes import Probe
from aotpress.environment import detect
from aotpress.kernels.attention import forward, quantize_kv, reference, select_tiles
from aotpress.kernels.attention import forward as kernel
from aotpress.kernels.attention.calls import Attention
from aotpress.kernels.attention.sparsity import Sparsity
from aotpress.precision.attention import backend
from attention_calls import error, exact, noise
from without_gpu.cross_compile import assert_fits, assert_launches_fit

EIGHT_BIT = backend("8bit")


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    batch=st.integers(1, 2),
    queries=st.sampled_from([1, 64, 130]),
    keys=st.sampled_from([1, 127, 128, 300]),
    head_dim=st.sampled_from([64, 128]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    padded=st.sampled_from([None, slice(0, 140), slice(5, 9), slice(-100, None)]),
    scale=st.sampled_from([None, 0.4]),
    capability=st.sampled_from([89, 90, 120]),
)
def test_the_kernel_computes_the_reference(
    run_kernel, batch, queries, keys, head_dim, dtype, padded, scale, capability
):
    call = noise(batch, 2, queries, keys, head_dim, dtype)._replace(scale=scale)
    if padded and keys > 140:
        call = call._replace(attn_mask=torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=toys.DEVICE))
        call.attn_mask[-1, ..., padded] = False
        call.key[-1, :, padded] = call.value[-1, :, padded] = 1e4  # padding may hold anything
    assert EIGHT_BIT.supports(call)
    assert error(actual := run_kernel(call, capability), reference.attention(call)) < EIGHT_BIT.tolerance / 2
    # The precision's own error is a mean over rows, and one query has too few.
    assert queries == 1 or error(actual, exact(call)) < 0.05


def test_a_sample_that_is_all_padding_gives_zeros_as_in_torch(run_kernel):
    call = noise(batch=2)
    call = call._replace(
        attn_mask=torch.arange(2, device=toys.DEVICE).bool().view(2, 1, 1, 1).repeat(1, 1, 1, 300)
    )
    for result in (run_kernel(call), reference.attention(call)):
        assert not result[0].any()
        assert error(result[1], exact(call)[1]) < 0.05


HARD_INPUTS = {
    "normal": lambda q, k, v: None,
    "outlier channels in k": lambda q, k, v: (k[..., :4].mul_(20), q[..., :4].div_(20)),
    "outlier channels in q and k": lambda q, k, v: (k[..., :2].mul_(4), q[..., :2].mul_(4)),
    "outlier channels in v": lambda q, k, v: v[..., :4].mul_(100),
    "a large mean in k": lambda q, k, v: k.add_(10 * torch.randn_like(k[:, :, :1])),
    "one dominant key": lambda q, k, v: k[:, :, 5].mul_(20),
    "a key that all queries prefer": lambda q, k, v: (q[..., 0].fill_(8), k[:, :, 5, 0].fill_(10)),
    "a tile of zeros": lambda q, k, v: (k[:, :, 128:256].zero_(), v[:, :, 128:256].zero_()),
}


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_what_the_precision_costs(run_kernel, name):
    call = noise(queries=128, keys=1024, head_dim=128)
    HARD_INPUTS[name](*call[:3])
    assert error(actual := run_kernel(call), exact(call)) < 0.045
    assert error(actual, reference.attention(call)) < EIGHT_BIT.tolerance / 2


@pytest.mark.parametrize(
    "other",
    [
        noise(head_dim=96),
        noise(dtype=torch.float32),
        noise()._replace(is_causal=True),
        noise()._replace(dropout_p=0.1),
        noise()._replace(scale=-1.0),
        noise()._replace(attn_mask=torch.ones(1, 1, 70, 300, dtype=torch.bool)),
        noise()._replace(attn_mask=torch.zeros(1, 1, 1, 300)),
        noise(heads=1)._replace(query=noise().query, enable_gqa=True),
    ],
)
def test_other_calls_keep_their_precision(other):
    assert not EIGHT_BIT.supports(other)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(256, 3 * 1024)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 8, 128)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v)


def test_the_gate_notices_a_kernel_that_pairs_keys_with_other_values(run_kernel, monkeypatch):
    module = SelfAttention().to(toys.DEVICE, torch.bfloat16)
    (record,) = capture({"": module}, [lambda: module(noise(keys=150, head_dim=256).key[:, 0])]).records

    def passed():
        return [each.passed for each in checks.kernel_checks(EIGHT_BIT, [0], Probe("x", record), detect())]

    assert passed() == [True, True]
    right = kernel.attention
    monkeypatch.setattr(
        kernel, "attention", lambda call, *rest: right(call._replace(value=call.value.roll(1, 2)), *rest)
    )
    assert passed() == [False, False]


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("capability", "shared_kb"), [(89, 99), (90, 113), (120, 99)])
def test_it_compiles_within_the_shared_memory_and_without_spills(capability, shared_kb, head_dim):
    """Hopper has 227 KB, for two programs."""
    types = dict.fromkeys(("q", "out"), "*bf16") | dict.fromkeys(("v8", "ones"), "*fp8e4nv")
    types |= dict.fromkeys(("gain", "scales"), "*fp32") | {"k8": "*i8", "queries": "i32", "keys": "i32"}
    types |= {
        name: f"tensordesc<{types[name][1:]}{list(shape)}>"
        for name, shape in kernel.tile_shapes(head_dim).items()
        if kernel.launch_options(capability)["TMA"]
    }
    options = kernel.launch_options(capability) | {"SCALE": 0.1, "HEADS": 24, "HEAD_DIM": head_dim}
    dense = options | dict.fromkeys(kernel.SPARSE_ARGUMENTS)
    assert_fits(kernel._attention_kernel, types, dense, capability, shared_kb)
    types |= dict.fromkeys(("share", "bias"), "*fp32") | dict.fromkeys(("k_means", "v_means"), "*bf16")
    types |= dict.fromkeys(("pixels", "order", "visits"), "*i32")
    # The dense loops take nearly every register already.
    assert_fits(kernel._attention_kernel, types, options, capability, shared_kb, spilled_bytes=96)

    q, k, v = torch.empty(3, 1, 256, 24, head_dim, dtype=torch.bfloat16)
    arranged, means = Sparsity.dense("cpu").arranged(256), quantize_kv.TileMeans.empty(k)
    with assert_launches_fit(quantize_kv, capability, shared_kb):
        for valid in (None, torch.ones(1, 256, dtype=torch.bool)):
            kv = quantize_kv.quantize_kv(q, k, v, valid)
            quantize_kv.quantize_kv(q, k, v, valid, arranged.order, means)
    with assert_launches_fit(select_tiles, capability, shared_kb):
        select_tiles.select_tiles(q, kv.gain, means, arranged, 0.1, options["BLOCK_M"])


def test_a_descriptors_size_is_written_as_cpp():
    tiles = FloorDiv(sympy.Symbol("s0", integer=True, positive=True) + 127, 128)
    tensor = ir.Buffer(
        name="buf0", layout=ir.FixedLayout(torch.device("cuda"), torch.int8, [128 * tiles, 64])
    )
    descriptor = mock.Mock(ir.TMADescriptorStable, tensor=tensor, block_shape=[128, 64])
    descriptor.name = "buf1"
    wrapper = mock.Mock(CppWrapperGpu)
    wrapper._generate_stable_tma_descriptor = partial(CppWrapperGpu._generate_stable_tma_descriptor, wrapper)
    with descriptors_in_cpp():
        CppWrapperGpu.generate_tma_descriptor(wrapper, descriptor)
    (line,) = (each.args[0] for each in wrapper.writeline.mock_calls if "global_shape[0]" in each.args[0])
    assert "div_floor_integer" in line, line


@pytest.mark.cuda
def test_a_package_with_it_serves_other_lengths(tmp_path):
    module = nn.Sequential(SelfAttention()).to("cuda", torch.bfloat16).eval()
    x = torch.randn(1, 16000, 256, device="cuda", dtype=torch.bfloat16)
    settings = {
        "axes": {"tokens": {"dims": ["x[1]"], "range": [2, 16384]}},
        "targets": ["0"],
        "attention": "8bit",
    }
    with torch.no_grad():
        (graph,) = aotpress.publish(
            module, [lambda: module(x)], name="a", to=tmp_path, **settings
        ).manifest.graphs
        assert graph.quantized_attention == (0,), "it has not measured faster. Is the GPU busy?"
        expected = module(x[:, :777]).float()
        aotpress.load(module, tmp_path, strict=True)
        assert 1e-3 < error(module(x[:, :777]), expected) < 0.05
    assert graph.attention_checks


@pytest.mark.parametrize("is_sparse", [False, True])
def test_inductor_schedules_it_for_queries_that_are_a_slice(monkeypatch, is_sparse):
    """As in the first step of Qwen-Image-2.1. Nothing before code generation needs a GPU."""

    class Scheduled(BaseException):
        pass

    class Suffix(torch.nn.Module):
        def forward(self, q, k, v, prefix, sparsity):
            call = Attention(*(each.transpose(1, 2) for each in ((2 * q)[:, len(prefix) :], k, v)))
            if is_sparse:
                return 2 * forward.attention(call._replace(query=call.key + 1), 120, Sparsity(*sparsity))
            return 2 * forward.attention(call, 120)

    def stop(_scheduler, nodes):
        raise Scheduled([each.node for each in nodes if not each.node.is_no_op()])

    driver, free = mock.MagicMock(), torch.export.Dim.AUTO
    driver.get_current_target.return_value = GPUTarget("cuda", 120, 32)
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(Scheduler, "fuse_nodes", stop)
    inputs = (
        *(torch.randn(1, 300, 2, 128).bfloat16() for _ in range(3)),
        torch.ones(20),
        [*Sparsity.dense("cpu")],
    )
    exported = torch.export.export(
        Suffix(), inputs, dynamic_shapes=[*[{1: free}] * 3, {0: free}, [None] * 3], strict=False
    )
    with pytest.raises(Scheduled) as raised:
        torch._inductor.aoti_compile_and_package(exported, inductor_configs={"cpp.vec_isa_ok": False})
    (nodes,) = raised.value.args
    assert sum(isinstance(each, ir.UserDefinedTritonKernel) for each in nodes) == 3 + 2 * is_sparse
    copies = [each for each in nodes if any("clone" in origin.name for origin in each.origins)]
    assert not copies, "Inductor has not found out which tensors a kernel writes"
