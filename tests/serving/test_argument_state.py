"""Targets that carry state in an argument, and auxiliary modules, of which a video VAE is both."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotpress
import toys
from aotpress.compiler.verify import gate as verify
from subjects.flaws import miscompile


@dataclass
class State:
    frames: list
    notes: dict
    total: torch.Tensor


class Smoother(nn.Module):
    """It sets an item, appends one, adds a key and assigns a field."""

    def __init__(self):
        super().__init__()
        self.linear, self.own = nn.Linear(toys.WIDTH, toys.WIDTH), []

    def forward(self, x, state):
        result = self.linear(x) + state.total + len(self.own)
        if state.frames:
            result = result + state.frames[0]
            state.frames[0] = x.tanh()
        else:
            state.frames.append(x.sin())
        state.notes[7] = "seen"
        state.total = state.total + x.mean()
        return result


def smoother():
    torch.manual_seed(0)
    return Smoother().to(toys.DEVICE).requires_grad_(False)


def new_state(frames=None):
    return State([] if frames is None else frames, {"untouched": 1}, torch.zeros((), device=toys.DEVICE))


def stream(model, chunks, state):
    return [model(chunk, state) for chunk in chunks]


@pytest.fixture(scope="module")
def store(shared_store):
    model, axes = smoother(), {"tokens": {"dims": ["x[1]"], "range": [2, 16]}}
    example = [lambda: stream(model, [toys.inputs()[0] for _ in range(3)], new_state())]
    return shared_store("state", lambda to: aotpress.publish(model, example, name="state", to=to, axes=axes))


@settings(max_examples=20)
@given(tokens=st.integers(2, 16), compiled=st.lists(st.booleans(), min_size=1, max_size=5))
def test_compiled_and_eager_calls_continue_each_others_state(store, tokens, compiled):
    ours, eager, chunks = smoother(), smoother(), [toys.inputs(tokens)[0] for _ in compiled]
    report, state, expected = aotpress.load(ours, store, strict=True), new_state(), new_state()
    frames = state.frames
    for chunk, is_compiled in zip(chunks, compiled, strict=True):
        torch.testing.assert_close((ours if is_compiled else eager)(chunk, state), eager(chunk, expected))
        torch.testing.assert_close((state.frames, state.total), (expected.frames, expected.total))
        assert (state.notes, state.frames is frames) == ({"untouched": 1, 7: "seen"}, True)
    assert report.compiled_calls == sum(compiled)


def test_a_container_that_the_module_also_reads_runs_eager(store):
    ours, eager, chunks = smoother(), smoother(), [toys.inputs()[0]]
    report = aotpress.load(ours, store)
    torch.testing.assert_close(*(stream(each, chunks, new_state(each.own)) for each in (ours, eager)))
    assert "also reaches its argument `state.frames` by another name" in report.reasons[0]


def test_a_dataclass_is_all_its_attributes_and_not_only_its_fields(tmp_path):
    @dataclass
    class Options:
        skip = False

        def __post_init__(self):
            self.shift = 1.0

    def forward(_, x, options):
        options.residual = result = x if options.skip else x.sin() + options.shift
        return result * 2

    model, x = type("Shifted", (nn.Module,), {"forward": forward})(), toys.inputs()[0]
    aotpress.publish(model, [lambda: model(x, Options())], name="shifted", to=tmp_path)
    report = aotpress.load(model, tmp_path)
    for changes in ({}, {"shift": 0.1}, {"skip": True}):
        ours, theirs = Options(), Options()
        vars(ours).update(changes), vars(theirs).update(changes)
        torch.testing.assert_close((model(x, ours), vars(ours)), (forward(model, x, theirs), vars(theirs)))
    assert (report.compiled_calls, report.eager_calls) == (1, 2)


def test_the_gate_checks_the_state_too(tmp_path, monkeypatch):
    class Caching(nn.Module):
        def forward(self, x, cache):
            cache[0] = x.cos()
            return x.sin()

    model = Caching()
    miscompile(monkeypatch, lambda result, state: (result, state * 1.001))
    with pytest.raises(aotpress.GateError, match=r"does not match eager on .* cache\.0"):
        aotpress.publish(model, [lambda: model(toys.inputs()[0], [None])], name="flawed", to=tmp_path)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda _, x, cache: x + cache.pop(), "it removes an item from its argument `cache`"),
        (lambda _, x, cache: (cache.append(x + 1), cache), "returns or stores its argument `cache`"),
        (lambda _, x, cache: cache[0].add_(x), "it changes its argument `cache.0` in place"),
    ],
)
def test_what_a_graph_cannot_do_to_an_argument_is_refused(tmp_path, forward, reason):
    model, x = type("Cached", (nn.Module,), {"forward": forward})(), toys.inputs()[0]
    with pytest.raises(aotpress.BuildError, match=reason):
        aotpress.publish(model, [lambda: model(x, [x + 1])], name="refused", to=tmp_path)


def test_an_auxiliary_module_is_kept_only_where_it_is_in_range_and_faster(tmp_path, monkeypatch):
    """The clock here says that the graph of `Sigmoid` is slower than eager, and the others faster."""

    def clock(runs, **_):
        is_slower = isinstance(runs["eager"].args[0].__self__, nn.Sigmoid)
        return {"eager": 2.0, "aoti": 3.0 if is_slower else 1.0}

    monkeypatch.setattr(verify, "milliseconds", clock)
    model, (x, shorter) = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.ReLU()), toys.inputs()
    too_narrow = {"tokens": {"targets": ["3"], "dims": ["input[1]"], "range": [2, 4]}}
    options = {"targets": ["0"], "auxiliary": ["1", "2", "3"], "axes": too_narrow}
    result = aotpress.publish(model, [lambda: model(x)], name="a", to=tmp_path, **options)
    assert [(each.name, each.auxiliary) for each in result.manifest.graphs] == [
        ("Tanh", False),
        ("SiLU", True),
    ]
    assert (result.manifest.failures, list(tmp_path.rglob("Sigmoid*"))) == ((), [])

    report = aotpress.load(model, tmp_path, strict=True)
    torch.testing.assert_close(model[2](shorter), nn.functional.silu(shorter))
    assert (report.patched, report.eager_calls) == (["0", "2"], 1)
    with pytest.raises(aotpress.GuardError):
        model[0](shorter)


def test_an_auxiliary_module_that_no_example_calls_is_named(tmp_path, caplog):
    model, (x, _) = nn.Sequential(nn.Tanh(), nn.Sigmoid()), toys.inputs()
    aotpress.publish(model, [lambda: model[0](x)], name="a", to=tmp_path, targets=["0"], auxiliary=["1"])
    assert "never call the auxiliary module 1, so it stays eager" in caplog.text
