"""A trace is the same whatever the process has traced before."""

import inspect
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from aotpress.core.calls.call import Call
from aotpress.core.calls.layouts import Layout
from aotpress.format.operations import SPELLING
from aotpress.sources.random_weights import _default_dtype
from aotpress.tracing.operations import repeats
from aotpress.tracing.trace import Subject, first_trace


class Convolves(nn.Module):
    def __init__(self, ask=lambda height: True):
        super().__init__()
        self.conv, self.ask = nn.Conv2d(4, 4, 3, stride=2), ask

    def forward(self, x):
        self.ask(x.shape[2])
        y = self.conv(F.pad(x, (1, 0, 1, 0))).sigmoid()
        return torch.cat([y, y], 2), x[:, :, :8].tanh(), torch.arange(x.shape[2]) * 0.5


CASES = {
    "plain": {},
    "other sizes": {"height": 5},
    "channels last": {"layouts": {"x": Layout((0, 2, 3, 1))}},
    "a size that the code fixes": {"ask": lambda height: bool(height == 12)},
    "a range that it asks for": {"ask": lambda height: bool(height > 9)},
    "another default dtype": {"setting": lambda: _default_dtype(torch.float64)},
    "autocast": {"setting": lambda: torch.autocast("cpu", torch.bfloat16)},
}


def traced(height=12, layouts=None, setting=nullcontext, **changes):
    model = Convolves(**changes)
    with torch.no_grad(), setting():
        call = Call.bind(
            inspect.signature(model.forward), (torch.zeros(2, 4, height, 6, dtype=torch.float),), {}
        )
        x = call.signature().tensors["x"].model_copy(update={"shape": (2, 4, "height", 6)})
        signature = call.signature().model_copy(update={"tensors": {"x": x}, "axes": {"height": (2, 64)}})
        found = first_trace(Subject(model, call, signature, "cpu", SPELLING, layouts), {"height": height})
    assert found.failure is None
    return found.digest, found.conditions, found.placements


@pytest.mark.parametrize("name", CASES)
def test_a_trace_does_not_depend_on_earlier_ones(name):
    repeats._shared.cache_clear()
    alone = traced(**CASES[name])
    repeats._shared.cache_clear()
    for other in CASES.keys() - {name}:
        traced(**CASES[other])
    assert traced(**CASES[name]) == alone == traced(**CASES[name])


def test_a_later_trace_computes_no_convolution_again(monkeypatch):
    def dispatch(mode, func, *args, **kwargs):
        dispatched.append(func)
        return original(mode, func, *args, **kwargs)

    original, dispatched = FakeTensorMode.dispatch, []
    monkeypatch.setattr(FakeTensorMode, "dispatch", dispatch)
    repeats._shared.cache_clear()
    traced()
    traced()
    assert dispatched.count(torch.ops.aten.conv2d.default) == 1
