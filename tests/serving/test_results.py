"""A compiled call's results have eager's strides, and share memory just where eager's do."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotpress
import toys
from aotpress.core import aliasing
from aotpress.tracing import cache as traces
from aotpress.tracing.operations import log

AXES = {
    "tokens": {"dims": ["x[1]"], "range": [3, 32]},
    "batch": {"dims": ["x[0]", "text[0]"], "range": [1, 4], "per_sample": True},
}


class Everything(nn.Module):
    def forward(self, x, text):
        y = x + x.sin() * text.mean(1, keepdim=True)
        return {
            "new": y,
            "the same again": y,
            "a clone": y.clone(),
            "a view of it": y[:, 1:, ::2],
            "transposed": y.cos().mT,
            "expanded": y.mean(1, keepdim=True).expand_as(y),
            "a view or a copy": y.tanh()[:, :2].contiguous(),
            "an argument": text,
            "a view of an argument": text[:, 1:].mT,
            "an argument or a copy": text.contiguous(),
            "an argument after dropout": nn.functional.dropout(text, training=False),
            "an argument times ones": text * torch.ones_like(text),
        }


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("results"), Everything()
    aotpress.publish(model, [lambda: model(*toys.inputs())], name="everything", to=folder, axes=AXES)
    return folder


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "sliced": lambda x: x.repeat(1, 2, 2)[:, 1 : 1 + x.shape[1], ::2],
    "expanded": lambda x: x[:1, :1].expand_as(x),
}


def assert_as_eagers(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    assert aliasing.difference(actual, inputs, expected, inputs, any_order=()) is None
    ours, theirs = ([id(each) for each in (*inputs.values(), *some.values())] for some in (actual, expected))
    assert list(map(ours.index, ours)) == list(map(theirs.index, theirs))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(3, 32), st.integers(1, 4), *[st.sampled_from(list(LAYOUTS))] * 2), max_size=3
    )
)
def test_with_any_order_and_across_the_loop_over_a_batch(store, calls):
    aotpress.load(model := Everything(), store, strict=True)
    for tokens, batch, *names in calls * 2:
        inputs = {
            key: LAYOUTS[name](each)
            for key, name, each in zip(("x", "text"), names, toys.inputs(tokens, batch), strict=True)
        }
        assert_as_eagers(model(**inputs), Everything.forward(model, **inputs), inputs)


class WithWeights(nn.Conv2d):
    def forward(self, x):
        constant = torch.tensor([1.0, 2.0], device=x.device)
        weights = {
            "a weight": self.bias,
            "a view": self.bias[1:],
            "plus zeros": self.bias + torch.zeros_like(self.bias),
        }
        image = nn.functional.group_norm(super().forward(x), 2)
        return weights | {"a constant": constant, "a view of one": constant.clone()[1:], "an image": image}


def test_a_result_that_the_caller_changes_is_no_weight_and_no_constant_of_the_graph(tmp_path):
    model, x = (
        WithWeights(4, 4, 3).to(toys.DEVICE).requires_grad_(False),
        torch.randn(2, 4, 8, 8, device=toys.DEVICE),
    )
    aotpress.publish(model, [lambda: model(x)], name="weights", to=tmp_path)
    aotpress.load(model, tmp_path, strict=True)
    for layout in (torch.contiguous_format, torch.channels_last, torch.contiguous_format):
        model.to(memory_format=layout)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_as_eagers(found := model(x), WithWeights.forward(model, x), {"x": x, "bias": model.bias})
        for name in ("plus zeros", "a constant", "a view of one"):
            found[name].add_(1)


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_the_first_call_with_a_slice_of_frames_needs_no_trace(tmp_path, weights):
    model = nn.Conv2d(4, 4, 3).to(toys.DEVICE).requires_grad_(False)
    x = torch.randn(2, 4, 24, 8, device=toys.DEVICE)[:, :, 8:16]
    aotpress.publish(model, [lambda: model(x)], name="frames", to=tmp_path)
    traces._known.cache_clear()
    aotpress.load(model.to(memory_format=weights), tmp_path, strict=True)
    with mock.patch.object(traces, "trace") as trace, torch.backends.cudnn.flags(True, allow_tf32=False):
        assert_as_eagers({"y": model(x)}, {"y": nn.Conv2d.forward(model, x)}, {"x": x})
    trace.assert_not_called()


def test_a_layout_that_only_eagers_kernel_knows_is_recorded(tmp_path, monkeypatch):
    """Here the trace is wrong about a kernel, as it may be about one of a GPU's."""

    def mistaken(func, given, _):
        return given["self"].new_empty(given["self"].mT.shape).mT if "softmax" in str(func) else None

    monkeypatch.setattr(log, "plain_result", mistaken)
    model, x = nn.Softmax(-1), toys.inputs()[0]
    (graph,) = aotpress.publish(model, [lambda: model(x)], name="softmax", to=tmp_path).manifest.graphs
    assert (graph.requires, graph.result_orders) == (("result_orders",), {0: (0, 1, 2)})
    aotpress.load(model, tmp_path, strict=True)
    assert model(x).is_contiguous()
