"""A number that the code only compares, or multiplies a tensor by, changes without a trace."""

import math
from unittest import mock

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotpress
import toys
from aotpress.serving.guard.guard import guard_of
from aotpress.tracing import cache as traces

X = torch.randn(3, 4, device=toys.DEVICE, generator=torch.Generator(toys.DEVICE).manual_seed(0))
SKIPPED = set()


class Scaled(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.index, self.step, self.strength, self.scales = index, 0, 0.7, [0.3, 0.2]

    def gain(self):
        return self.strength

    def forward(self, x, scale=0.9):
        return x + scale * (x.sin() * self.gain())


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("numbers"), Scaled()
    aotpress.publish(model, [lambda: model(X, 0.9)], name="scaled", to=folder)
    return folder


@pytest.fixture
def counted():
    traces._known.cache_clear()
    with mock.patch.object(traces, "trace", wraps=traces.trace) as counted:
        yield counted


GAINS = {
    "as it is": lambda self: self.strength,
    "derived": lambda self: (1 - self.strength) * self.scales[0] / 2,
    "compared": lambda self: self.strength if 0 < self.strength < 2 else self.scales[1],
    "from a list": lambda self: next(each for each, _ in zip(self.scales, "ab", strict=True) if each),
    "converted": lambda self: float(self.strength),
    "by the step": lambda self: self.strength if self.step % 1000 < 500 and self.step not in SKIPPED else 0.0,
}


@pytest.mark.parametrize("name", GAINS)
def test_300_values_run_compiled_and_nothing_grows(store, monkeypatch, counted, name):
    monkeypatch.setattr(Scaled, "gain", GAINS[name])
    report = aotpress.load(model := Scaled(), store, strict=True)
    for step in range(300):
        model.step, model.strength, model.scales = step + 7, 0.1 + step / 301, [0.5 + step / 997, 0.2]
        torch.testing.assert_close(model(X, scale := 2 - step / 113), Scaled.forward(model, X, scale))
    guard = guard_of(model)
    assert (report.compiled_calls, len(guard._routes)) == (300, 1)
    assert max(counted.call_count, len(guard._snapshots)) <= 2


def either(low, high):
    return st.sampled_from([0.0, -0.0, 0.5, 1.0, 0, 1, 2, 1e39, math.inf, math.nan]) | st.floats(low, high)


TRICKY = {
    **GAINS,
    "equal to a literal": lambda self: 0.5 if self.step else self.strength,
    "one of two that are one object": lambda self: self.scales[0] if self.step else self.strength,
    "from a literal that is also the step": lambda self: self.strength / (1 + 1 / 2),
    "divided by": lambda self: (self.scales[0] / self.strength, self.strength)[1],
    "rounded": lambda self: round(self.strength, 1) if math.isfinite(self.strength) else 1.0,
    "summed": lambda self: sum(self.scales),
    "a key": lambda self: {0: self.strength, 1: self.scales[0]}.get(self.step, 3.0),
    "against a length": lambda self: self.strength if self.step < len(self.scales) else self.scales[1],
    "formatted": lambda self: float(f"{self.strength:.1f}"),
}


@settings(max_examples=60)
@given(
    name=st.sampled_from(list(TRICKY)),
    changes=st.lists(st.tuples(either(-2, 2), either(-2, 2), st.integers(0, 3), st.booleans()), max_size=6),
)
def test_any_numbers_give_eagers_result_or_its_error(store, name, changes):
    def outcome(forward):
        try:
            return forward(model, X, scale)
        except (ArithmeticError, StopIteration) as error:
            return torch.tensor(len(type(error).__name__))

    with mock.patch.object(Scaled, "gain", TRICKY[name]):
        aotpress.load(model := Scaled(), store)
        for model.strength, scale, model.step, is_shared in changes:
            model.scales[0] = model.strength if is_shared else scale
            torch.testing.assert_close(outcome(Scaled.__call__), outcome(Scaled.forward), equal_nan=True)


@pytest.mark.parametrize(
    ("gain", "most"),
    [
        (lambda self: 0.0 if self.index in SKIPPED else self.strength, 2),
        (lambda self: self.strength if self.index < 100 and self.index % 200 != 150 else 0.0, 2),
        (lambda self: ([self.strength] * 70)[self.index], 70),
    ],
    ids=["in a set", "compared", "as an index"],
)
def test_70_blocks_that_read_their_own_index_all_run_compiled(store, monkeypatch, counted, gain, most):
    monkeypatch.setattr(Scaled, "gain", gain)
    model = nn.Sequential(*map(Scaled, range(70)))
    report = aotpress.load(model, store, strict=True)
    model(X)
    assert report.compiled_calls == 70
    assert counted.call_count <= most


def test_the_fade_of_an_ip_adapter_costs_no_trace(tmp_path, counted):
    def run(forward):
        return forward(block, x, encoder_hidden_states=(text, [image]))

    block = BasicTransformerBlock(32, 2, 16, cross_attention_dim=32)
    block.attn2.set_processor(processor := IPAdapterAttnProcessor2_0(32, 32, scale=0.6))
    block.to(toys.DEVICE).eval().requires_grad_(False)
    x, text, image = (torch.randn(1, count, 32, device=toys.DEVICE) for count in (16, 8, 4))
    aotpress.publish(block, [lambda: run(nn.Module.__call__)], name="ip", to=tmp_path, lora=False)
    report = aotpress.load(block, tmp_path)
    counted.reset_mock()
    for step in range(100, -1, -1):  # at 0 it skips the adapter
        processor.scale[0] = step / 101
        torch.testing.assert_close(run(nn.Module.__call__), run(BasicTransformerBlock.forward))
    assert (report.compiled_calls, report.eager_calls, counted.call_count) == (100, 1, 1)
