"""Each pass computes what it replaces, and does not match where it would not."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from aotpress.compiler.passes import PASSES, fp8, switched_on
from aotpress.compiler.passes.base import Pass, PassContext
from aotpress.compiler.passes.manager import PassManager
from aotpress.environment import Environment
from aotpress.kernels import activations, few_rows, lora, norm_rotary
from aotpress.kernels import quantize as fp8_kernel
from aotpress.lora.layers import add_lora
from aotpress.precision.apply import quantize
from aotpress.sources.random_weights import random_module
from without_gpu.cross_compile import assert_launches_fit
from without_gpu.interpreter import interpret

CPU_PASSES = (
    "concat_channels_last",
    "group_norm_by_channel",
    "fused_upsample",
    "winograd_convolution",
    "linear_as_convolution",
)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.firsts = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        self.firsts[self.names[-1]] = args[:1]
        return func(*args, **(kwargs or {}))


def manager(architecture="sm120", **switches):
    gpu = Environment(torch="2.11.0", cuda="13.0", architecture=architecture, hardware="a GPU")
    return PassManager(
        switched_on(switches),
        PassContext(gpu, frozenset({"fp8", "int8"}), has_lora=True, quantized_attention=(99,)),
    )


def on_a_cpu():
    cpu = Environment(torch="2.11.0", cuda=None, architecture="avx2", hardware="a CPU")
    return PassManager(switched_on({}), PassContext(cpu))


def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum):
    """`torch._scaled_mm` with per-row scales, which a CPU lacks. It refuses what the CUDA kernel refuses."""
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert (a.stride(1), b.stride(0)) == (1, 1)
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    assert scale_a.dtype == scale_b.dtype == torch.float32
    return (a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


def rewritten(function, **tolerance):
    """The operations that `function` turns into, given that its result stays the same."""
    with torch.no_grad():
        with Operations() as operations, manager():
            actual = function()
        torch.testing.assert_close(actual, function(), **tolerance)
    return operations.names


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Triton's interpreter runs the kernel's own code."""
    monkeypatch.setattr(Pass, "is_half_on_gpu", staticmethod(lambda _: True))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    interpret(monkeypatch, activations, few_rows, lora, norm_rotary, fp8_kernel)


@given(tokens=st.integers(1, 5), heads=st.integers(1, 3), pairs=st.integers(1, 4), conjugate=st.booleans())
def test_rotary_embeddings(tokens, heads, pairs, conjugate):
    x, table = torch.randn(1, heads, tokens, 2 * pairs), torch.randn(tokens, pairs, dtype=torch.complex64)
    cos_sin, table = tuple(torch.randn(2, tokens, 2 * pairs)), table.conj() if conjugate else table

    def in_complex_numbers():
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * table.unsqueeze(-3))

    assert "flip" in rewritten(in_complex_numbers)
    assert "flip" in rewritten(lambda: apply_rotary_emb(x, cos_sin))
    assert "flip" not in rewritten(lambda: apply_rotary_emb(x, cos_sin, use_real_unbind_dim=-2))


@pytest.mark.parametrize("batch", [1, 2])
def test_qwens_norm_and_rotary_become_one_kernel(as_on_a_gpu, batch):
    block = random_module(lambda: QwenImageTransformerBlock(24, 3, 8), torch.float32, "cpu")
    inputs = torch.randn(batch, 5, 24), torch.randn(batch, 2, 24), None, torch.randn(batch, 24)
    tables = [torch.randn(tokens, 4, dtype=torch.complex64) for tokens in (5, 2)]
    # On a CPU the fused matmul has the exact GELU, which differs in the fourth digit.
    names = rewritten(lambda: block(*inputs, tables), atol=2e-3, rtol=0)
    assert names.count("rms_norm_rotary") == 6  # of which four are dead code


@pytest.mark.parametrize(("table_batch", "width", "fused"), [(1, 8, 2), (2, 8, 0), (1, 6, 0)])
def test_wans_do_too_where_the_kernel_fits(as_on_a_gpu, table_batch, width, fused):
    attention = random_module(lambda: WanTransformerBlock(3 * width, 8, 3), torch.float32, "cpu").attn1
    x, tables = torch.randn(2, 5, 3 * width), tuple(torch.randn(2, table_batch, 5, 1, width))
    assert rewritten(lambda: attention(x, None, None, tables)).count("rms_norm_rotary") == fused


@pytest.mark.parametrize(
    ("between", "sign", "fused"),
    [(lambda x: x, 1, True), (lambda x: x, -1, False), (Tensor.relu_, 1, False), (Tensor.relu, 1, False)],
)
def test_only_a_true_rotation_of_an_unchanged_norm_is_fused(as_on_a_gpu, between, sign, fused):
    norm, x = nn.RMSNorm(8, eps=1e-6).requires_grad_(False), torch.randn(1, 5, 3, 8)
    cos, sin = torch.randn(2, 5, 1, 4)
    other = sin if sign > 0 else -sin

    def rotate():
        a, b = between(norm(x)).unflatten(-1, (-1, 2)).unbind(-1)
        out = torch.empty_like(x)
        out[..., 0::2] = a * cos - b * sin
        out[..., 1::2] = a * other + b * cos
        return out

    assert ("rms_norm_rotary" in rewritten(rotate)) == fused


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(batch=st.integers(1, 2), lengths=st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_norms_that_are_joined_and_then_rotated_by_channel(as_on_a_gpu, batch, lengths):
    """As in FLUX. The tables are random, so the two channels of a pair have different angles."""
    parts = [(torch.randn(batch, each, 3, 8), torch.randn(8)) for each in lengths]
    tables = tuple(torch.randn(2, sum(lengths), 8))

    def run():
        normed = [F.rms_norm(x, (8,), weight, 1e-6) for x, weight in parts]
        return apply_rotary_emb(torch.cat(normed, dim=1) if parts[1:] else normed[0], tables, sequence_dim=1)

    assert rewritten(run).count("rms_norm_rotary") == 1


NOT_A_ROTATED_NORM = {
    "heads before tokens": lambda norm, x, tables: apply_rotary_emb(norm(x), tables),
    "halves": lambda norm, x, tables: apply_rotary_emb(norm(x), tables, True, -2, sequence_dim=1),
    "a part without a norm": lambda norm, x, tables: apply_rotary_emb(
        torch.cat([norm(x[:, :1]), x[:, 1:]], dim=1), tables, sequence_dim=1
    ),
    "joined along the heads": lambda norm, x, tables: apply_rotary_emb(
        torch.cat([norm(x), norm(x)], dim=2), tables, sequence_dim=1
    ),
    "another tensor turned": lambda norm, x, tables: (
        norm(x) * tables[0][:, None] + turned(norm(-x)) * tables[1][:, None]
    ).to(x.dtype),
    "cast to another dtype": lambda norm, x, tables: (
        (y := norm(x)) * tables[0][:, None] + turned(y) * tables[1][:, None]
    ).to(torch.float64),
}


def turned(x):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([-imaginary, real], -1).flatten(3)


@pytest.mark.parametrize("name", NOT_A_ROTATED_NORM)
def test_what_only_looks_like_that_is_not_fused(as_on_a_gpu, name):
    norm, x, tables = nn.RMSNorm(8, eps=1e-6), torch.randn(1, 3, 3, 8), tuple(torch.randn(2, 3, 8))
    assert "rms_norm_rotary" not in rewritten(lambda: NOT_A_ROTATED_NORM[name](norm, x, tables))


@pytest.mark.parametrize(("shape", "is_kept"), [((1, 8), True), ((1, 1, 8), True), ((1, 5, 8), False)])
def test_a_gates_tanh_is_written_to_memory(as_on_a_gpu, shape, is_kept):
    gate = torch.randn(shape).chunk(2, dim=-1)[1]
    assert ("as_strided" in rewritten(lambda: gate.tanh())) == is_kept


@pytest.mark.parametrize("batch", [1, 2])
def test_matmuls_that_are_joined_along_the_tokens(as_on_a_gpu, batch):
    layer, parts = nn.Linear(4, 6), [torch.randn(batch, tokens, 4) for tokens in (2, 3)]
    names = rewritten(lambda: torch.cat([layer(each).unflatten(-1, (2, 3)) for each in parts], dim=1))
    assert names[-1] == ("view" if batch == 1 else "cat")


@pytest.mark.parametrize(("dims", "groups", "matches"), [(2, 1, 1), (3, 1, 1), (2, 2, 0)])
def test_a_convolution_runs_channels_last_and_its_result_can_be_viewed(dims, groups, matches):
    layer, x = getattr(nn, f"Conv{dims}d")(4, 6, 3, groups=groups), torch.randn(2, 4, *[5] * dims)
    with torch.no_grad(), Operations() as operations, manager() as passes:
        actual = layer(x).view(2, -1)
    torch.testing.assert_close(actual, layer(x).view(2, -1))
    assert passes.matches["channels_last"] == matches
    assert (operations.firsts["convolution"][0].stride(1) == 1) == bool(matches)


@given(
    sizes=st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 2)), min_size=1, max_size=3),
    dim=st.integers(0, 4),
    value=st.sampled_from([None, 0.0, 1.0]),
    padding=st.integers(0, 1),
)
def test_a_convolution_of_a_padded_concatenation(sizes, dim, value, padding):
    parts = torch.randn(2, 1, 3, 4, 4, 4).unbind()
    layer, ends = nn.Conv3d(6 if dim == 1 else 3, 2, 3, padding=padding), sum(sizes, ())
    names = rewritten(lambda: layer(F.pad(torch.cat(parts, dim=dim), ends, value=value)), atol=1e-5, rtol=0)
    is_folded = not (value or padding) and min(ends) >= 0
    assert names.count("constant_pad_nd") == 1 + (
        is_folded and ends[::2] != ends[1::2]
    )  # the first may be dead


@pytest.mark.parametrize("mean", [0, 30])
def test_a_group_norm_by_rows(as_on_a_gpu, mean):
    norm, x = (
        random_module(lambda: nn.GroupNorm(3, 12), torch.bfloat16, "cpu"),
        torch.randn(2, 12, 5, 7) + mean,
    )
    assert "native_group_norm" not in rewritten(lambda: norm(x.bfloat16()), atol=2e-2, rtol=1e-2)


def test_a_stack_that_only_looks_like_a_rotation():
    (a, b), pairs = torch.randn(2, 3, 2), torch.randn(3, 2)
    assert "flip" not in rewritten(lambda: torch.stack([-a.unbind(-1)[1], b.unbind(-1)[0]], -1))
    assert "flip" not in rewritten(lambda: torch.stack([-(halves := pairs.unbind(-1))[0], halves[1]], -1))


def test_a_matmul_with_a_concatenation(as_on_a_gpu):
    layer, parts = nn.Linear(3072, 8), [torch.randn(2, 1024), torch.randn(2, 2048)]
    assert "add" in rewritten(lambda: layer(torch.cat(parts, dim=1)))
    assert "add" not in rewritten(lambda: layer(torch.cat(parts, dim=1).mul_(2)))


FIRST_ARGUMENT_BY_NAME = {
    "cat": (lambda x: F.linear(torch.cat(tensors=[x, x], dim=-1), torch.eye(4, 2048)), "add"),
    "neg": (lambda x: torch.stack([torch.neg(input=(ab := x.T.unbind(-1))[1]), ab[0]], -1), "flip"),
    "unbind": (lambda x: torch.stack([-(ab := torch.unbind(input=x.T, dim=-1))[1], ab[0]], -1), "stack"),
    "view_as_complex": (lambda x: (z := torch.view_as_complex(input=x.view(-1, 2))) * z, "flip"),
}


@pytest.mark.parametrize("name", FIRST_ARGUMENT_BY_NAME)
def test_a_call_that_names_its_first_argument(as_on_a_gpu, name):
    (function, operation), x = FIRST_ARGUMENT_BY_NAME[name], torch.randn(2, 1024)
    assert operation in rewritten(lambda: function(x))


def test_gelu_joins_its_matmul_unless_that_was_changed(as_on_a_gpu):
    layer, x = nn.Linear(8, 8), torch.randn(2, 3, 8)
    # On a CPU the fused operation has the exact GELU, which differs in the fourth digit.
    assert "_addmm_activation" in rewritten(lambda: F.gelu(layer(x), approximate="tanh"), atol=1e-3, rtol=0)
    assert "_addmm_activation" not in rewritten(lambda: F.gelu(layer(x).add_(1), approximate="tanh"))
    assert "_addmm_activation" not in rewritten(lambda: F.gelu(layer(x)))


BEFORE_FP8 = {
    "gelu": (lambda x, _: F.dropout(F.gelu(x, approximate="tanh"), training=False), True),
    "norm": (lambda x, v: F.layer_norm(x, (48,), v[0], v[1]), True),
    "modulated norm": (
        lambda x, v: (FP32LayerNorm(48, 1e-5, False)(x.float()) * (1 + v[:1]) + v[1]).type_as(x),
        True,
    ),
    "attention": (lambda x, _: F.scaled_dot_product_attention(query=x, key=x, value=x)[:, 1:], True),
    "swiglu": (lambda x, _: F.silu(x) * (x + 1), True),
    "rms norm": (lambda x, v: F.rms_norm(x, (48,), v[0], 1e-5), True),
    "modulated rms norm": (
        lambda x, v: (
            (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * v[0] * v[1:3, None]
        ),
        True,
    ),
    "swiglu of two halves": (lambda x, _: F.silu(x) * x.repeat(1, 1, 2)[..., 48:], False),
    "exact gelu": (lambda x, _: F.gelu(x), False),
    "bare norm": (lambda x, _: F.layer_norm(x, (48,)), False),
    "norm with a gain for each token": (lambda x, v: F.layer_norm(x, (48,)) * v + v[0], False),
}


@pytest.mark.parametrize("scale", [0, 1e-3, 100])
@pytest.mark.parametrize("name", BEFORE_FP8)
def test_fp8_layers_share_their_input_and_stay_close(as_on_a_gpu, monkeypatch, name, scale):
    monkeypatch.setattr(fp8, "_FUSED_WIDTHS", [48])
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(48, 64, bias) for bias in (False, True)).bfloat16()
    x, vectors = scale * torch.randn(2, 4, 48).bfloat16(), torch.randn(4, 48).bfloat16()
    before, fused = BEFORE_FP8[name]

    def run():
        shared = before(x, vectors)
        return [layer(shared) for layer in layers]

    expected = run()
    quantize(dict(layers.named_modules()), {"": "fp8"})
    with Operations() as operations, manager():
        actual = run()
    for found, wanted in zip(actual, expected, strict=True):
        assert (found - wanted).norm() <= 0.08 * wanted.norm()
    assert operations.names.count("quantize_fp8_per_token") == fused
    assert operations.names.count("amax") == (not fused)
    if fused:  # the kernel reads no float32 copy
        assert operations.firsts["quantize_fp8_per_token"][0].dtype == torch.bfloat16
    else:  # or Inductor writes the tokens and their scales once for each layer
        assert operations.names.count("as_strided") == 2


def through_fp8(make_input, width, **switches):
    """The operations of an FP8 layer on that input, given that its result stays close."""
    layer = nn.Linear(width, 64).bfloat16()
    with torch.no_grad():
        expected = layer(make_input())
        quantize({"": layer}, {"": "fp8"})
        with Operations() as operations, manager(**switches) as passes:
            actual = layer(make_input())
    assert ((actual - expected).norm(dim=-1) <= 0.1 * expected.norm(dim=-1)).all()  # each token
    return operations, passes.matches


@pytest.mark.parametrize("left_scale", [0.1, 10])
@pytest.mark.parametrize("name", BEFORE_FP8)
def test_fp8_channels_are_joined_as_they_are_quantised(as_on_a_gpu, name, left_scale):
    """As attention's and the MLP's in FLUX's single block. Either side may have a token's largest value."""
    torch.manual_seed(0)
    x, vectors, left = (torch.randn(shape).bfloat16() for shape in [(2, 4, 48), (4, 48), (2, 4, 1024)])
    before, fused = BEFORE_FP8[name]

    def joined():
        right = before(x, vectors)
        return torch.cat([left[:, : right.shape[1]] * left_scale, right], dim=2)

    operations, matches = through_fp8(joined, 1072)
    assert (matches["fused_fp8_quantization"], matches["fp8_matmul"]) == (fused, 1)
    if fused:
        assert operations.firsts["quantize_fp8_per_token"][0].shape[1] == 48


@pytest.mark.parametrize(
    ("switches", "right_width", "matmuls"),
    [({}, 1024, 1), ({}, 16384, 2), ({"fused_fp8_quantization": False}, 1024, 2)],
)
def test_or_else_the_matmul_is_split(as_on_a_gpu, switches, right_width, matmuls):
    torch.manual_seed(0)
    left, right = (torch.randn(1, 2, width).bfloat16() for width in (1024, right_width))
    _, matches = through_fp8(
        lambda: torch.cat([left, F.gelu(right, approximate="tanh")], dim=-1), 1024 + right_width, **switches
    )
    assert matches["fp8_matmul"] == matmuls


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(batch=st.integers(1, 2), lengths=st.lists(st.integers(1, 3), min_size=2, max_size=3))
def test_two_streams_of_one_sample_are_joined_as_they_are_normed(as_on_a_gpu, batch, lengths):
    torch.manual_seed(0)
    parts = [torch.randn(batch, tokens, 1040).bfloat16() for tokens in lengths]
    gain, shift = torch.randn(2, batch, 1, 1040).bfloat16()
    operations, _ = through_fp8(lambda: F.layer_norm(torch.cat(parts, dim=1), (1040,)) * gain + shift, 1040)
    (read,) = operations.firsts["quantize_fp8_per_token"]
    assert len(read) == (lengths[1] if (batch, len(lengths)) == (1, 2) else batch * sum(lengths))


@pytest.mark.parametrize(("architecture", "matmuls"), [("sm89", 1), ("sm90", 2), ("sm120", 2)])
def test_fp8_weights_are_sliced_only_where_the_kernel_reads_strides(
    as_on_a_gpu, monkeypatch, architecture, matmuls
):
    def on_this_gpu(a, b, *args, **kwargs):
        if architecture == "sm89":  # its kernel works out the strides from the sizes
            b = b.as_strided(b.shape, (1, b.shape[0]))
        return scaled_mm(a, b, *args, **kwargs)

    monkeypatch.setattr(torch, "_scaled_mm", on_this_gpu)
    torch.manual_seed(0)
    layer = nn.Linear(3072, 64).bfloat16()
    nn.init.normal_(layer.bias)  # so that losing it, or adding it for each part, shows
    parts = [torch.randn(4, 1024).bfloat16(), torch.randn(4, 2048).bfloat16()]
    expected = layer(torch.cat(parts, dim=1))
    quantize({"": layer}, {"": "fp8"})
    with manager(architecture) as passes:
        actual = layer(torch.cat(parts, dim=1))
    assert (actual - expected).norm() <= 0.08 * expected.norm()
    assert passes.matches["fp8_matmul"] == matmuls


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    tokens=st.sampled_from([1, 70]),
    width=st.sampled_from([24, 136]),
    rank=st.sampled_from([8, 32, 72]),
    gelu=st.booleans(),
)
def test_one_kernel_adds_a_lora_and_applies_the_gelu(as_on_a_gpu, tokens, width, rank, gelu):
    torch.manual_seed(0)
    x, result = torch.randn(2, tokens, 16), torch.randn(2, tokens, width)
    matrices = torch.randn(rank, 16) / 4, torch.randn(width, rank) / 4, torch.randn(rank)

    def run():
        updated = add_lora(result, x, *matrices)
        return F.gelu(updated, approximate="tanh") if gelu else updated

    names = rewritten(run, atol=1e-4, rtol=1e-4)
    assert (names.count("add_lora"), names.count("gelu"), names.count("add")) == (1 + gelu, 0, 0)


@pytest.mark.parametrize(("shape", "bias"), [((1, 24), True), ((2, 2, 1100), False), ((5, 24), True)])
def test_one_kernel_reads_an_int8_weight_for_a_few_rows(as_on_a_gpu, shape, bias):
    quantize({"": (layer := nn.Linear(shape[-1], 7, bias))}, {"": "int8"})
    x = torch.randn(shape)
    assert ("int8_linear_few_rows" in rewritten(lambda: layer(x))) == (shape[0] < 5)


@pytest.mark.parametrize("capability", [90, 120])
def test_that_kernel_compiles_for_the_gpus(capability):
    weight, x = torch.empty(18432, 3072, dtype=torch.int8), torch.empty(1, 3072).bfloat16()
    with assert_launches_fit(few_rows, capability, 99):
        few_rows.int8_linear_few_rows(x, weight, torch.empty(18432, 1), torch.empty(18432).bfloat16())


@pytest.mark.parametrize(("architecture", "is_inside"), [("sm90", False), ("sm120", True)])
def test_on_hopper_a_wide_fp8_matmul_takes_no_bias(as_on_a_gpu, monkeypatch, architecture, is_inside):
    biases, layer, x = [], nn.Linear(9216, 16).bfloat16(), torch.randn(3, 9216).bfloat16()
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda *each, **how: biases.append(each[4]) or scaled_mm(*each, **how)
    )
    nn.init.normal_(layer.bias)
    expected = layer(x)
    quantize({"": layer}, {"": "fp8"})
    with manager(architecture):
        assert (layer(x) - expected).norm() <= 0.08 * expected.norm()
    assert [each is not None for each in biases] == [is_inside]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(switches=st.fixed_dictionaries(dict.fromkeys(PASSES, st.booleans())))
def test_any_choice_of_passes_gives_the_same_result(as_on_a_gpu, switches):
    block = random_module(lambda: QwenImageTransformerBlock(24, 3, 8), torch.float32, "cpu")
    quantize(dict(block.named_modules()), {"txt_mlp": "int8"})
    torch.manual_seed(0)
    inputs = torch.randn(1, 3, 24), torch.randn(1, 2, 24), None, torch.randn(1, 24)
    freqs = [torch.randn(tokens, 4, dtype=torch.complex64) for tokens in (3, 2)]
    with torch.no_grad():
        with manager(**switches) as passes:
            actual = block(*inputs, freqs)
        # On a CPU the fused matmul has the exact GELU, which differs in the fourth digit.
        torch.testing.assert_close(actual, block(*inputs, freqs), atol=2e-3, rtol=0)
    assert list(passes.matches) == [name for name in PASSES if switches[name] and name not in CPU_PASSES]


@pytest.mark.parametrize(
    ("mode", "offset", "upsamples"), [("nearest", 0, 1), ("nearest", 30, 1), ("bilinear", 0, 0)]
)
def test_the_passes_for_a_unet_on_a_cpu(mode, offset, upsamples):
    def step():
        joined = torch.cat([x, x.flip(2)], 1)
        larger = convolution(F.interpolate(norm(joined), scale_factor=2.0, mode=mode))
        return linear(larger.view(2, 64, -1).mT)

    torch.manual_seed(0)
    x, norm = torch.randn(2, 64, 16, 17) + offset, nn.GroupNorm(32, 128)
    convolution, linear = nn.Conv2d(128, 64, 3, padding=1), nn.Linear(64, 80)
    with torch.no_grad():
        norm.weight.normal_(), norm.bias.normal_()
        with on_a_cpu() as passes:
            actual = step()
        torch.testing.assert_close(actual, step(), atol=1e-4, rtol=0)
    assert [passes.matches[name] for name in CPU_PASSES] == [1, 1, upsamples, 1 - upsamples, 1]


@settings(max_examples=25)
@given(
    height=st.sampled_from([4, 30, 32, 36]),
    width=st.sampled_from([1, 29, 33, 256]),
    outputs=st.sampled_from([64, 72]),
    options=st.sampled_from([{}, {}, {"bias": False}, {"stride": 2}, {"dilation": 2}, {"groups": 2}]),
)
def test_winograd_takes_only_the_convolutions_that_it_computes(height, width, outputs, options):
    torch.manual_seed(0)
    x, convolution = torch.randn(2, 64, height, width + 2), nn.Conv2d(64, outputs, 3, padding=1, **options)
    with torch.no_grad():
        with on_a_cpu() as passes:
            actual = convolution(x)
        torch.testing.assert_close(actual, convolution(x), atol=2e-5, rtol=0)
    fits = height % 4 == 0 and x[0, 0].numel() >= 1024 and options.keys() <= {"bias"}
    assert passes.matches["winograd_convolution"] == fits


def test_winograd_adds_no_constant_which_the_stock_format_would_refuse():
    class Rewritten(nn.Conv2d):
        def forward(self, x):
            with passes:
                return super().forward(x)

    passes = on_a_cpu()
    with torch.no_grad():
        exported = torch.export.export(Rewritten(64, 64, 3, padding=1), (torch.randn(1, 64, 32, 32),))
    assert (passes.matches["winograd_convolution"], exported.constants) == (1, {})
