"""Each rewrite computes what it replaces, and steps aside where it would not."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from aotpress.compiler import rewrites
from aotpress.serving.quantization import quantize


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def rewritten(function, **tolerance):
    """The operations that `function` turns into, given that its result stays the same."""
    with torch.no_grad():
        with Operations() as operations, rewrites.Rewrites():
            actual = function()
        torch.testing.assert_close(actual, function(), **tolerance)
    return operations.names


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(rewrites, "_is_half_on_gpu", lambda _: True)


@given(tokens=st.integers(1, 5), heads=st.integers(1, 3), pairs=st.integers(1, 4), conjugate=st.booleans())
def test_rotary_embeddings(tokens, heads, pairs, conjugate):
    x, table = torch.randn(1, heads, tokens, 2 * pairs), torch.randn(tokens, pairs, dtype=torch.complex64)
    cos_sin, table = tuple(torch.randn(2, tokens, 2 * pairs)), table.conj() if conjugate else table

    def in_complex_numbers():
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * table.unsqueeze(-3))

    assert "flip" in rewritten(in_complex_numbers)
    assert "flip" in rewritten(lambda: apply_rotary_emb(x, cos_sin))
    assert "flip" not in rewritten(lambda: apply_rotary_emb(x, cos_sin, use_real_unbind_dim=-2))


def test_a_stack_that_only_looks_like_a_rotation():
    (a, b), pairs = torch.randn(2, 3, 2), torch.randn(3, 2)
    assert "flip" not in rewritten(lambda: torch.stack([-a.unbind(-1)[1], b.unbind(-1)[0]], -1))
    assert "flip" not in rewritten(lambda: torch.stack([-(halves := pairs.unbind(-1))[0], halves[1]], -1))


def test_a_product_with_a_concatenation(as_on_a_gpu):
    layer, parts = nn.Linear(3072, 8), [torch.randn(2, 1024), torch.randn(2, 2048)]
    assert "add" in rewritten(lambda: layer(torch.cat(parts, dim=1)))
    assert "add" not in rewritten(lambda: layer(torch.cat(parts, dim=1).mul_(2)))


def test_gelu_joins_its_product_unless_that_was_changed(as_on_a_gpu):
    layer, x = nn.Linear(8, 8), torch.randn(2, 3, 8)
    # On a CPU the fused operation has the exact GELU, which differs in the fourth digit.
    assert "_addmm_activation" in rewritten(lambda: F.gelu(layer(x), approximate="tanh"), atol=1e-3, rtol=0)
    assert "_addmm_activation" not in rewritten(lambda: F.gelu(layer(x).add_(1), approximate="tanh"))
    assert "_addmm_activation" not in rewritten(lambda: F.gelu(layer(x)))


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 100])
def test_fp8_layers_share_their_input_and_stay_close_after_a_gelu(monkeypatch, scale):
    def scaled_mm(a, b, rows, columns, bias, out_dtype, use_fast_accum):  # a CPU has no per-row kernel
        return (a.float() @ b.float() * rows * columns).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(3)).bfloat16()
    x = scale * torch.randn(16, 64).bfloat16()

    def run():
        return layers[2](F.dropout(F.gelu(layers[0](x) + layers[1](x), approximate="tanh"), training=False))

    expected = run()
    quantize(dict(layers.named_modules()), {"": "fp8"})
    with Operations() as operations, rewrites.Rewrites():
        actual = run()
    assert (actual - expected).norm() <= 0.08 * expected.norm()
    assert (operations.names.count("amax"), operations.names.count("sigmoid")) == (2, 1)
