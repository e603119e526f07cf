"""Changed code is judged by the operations that it makes, and code with side effects runs eager."""

import functools
import gc
import io
import itertools
import json
import random
import shutil
import tarfile
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch import nn

import aotpress
import toys
from processes import TESTS

gelu, linear, sdpa = F.gelu, nn.Linear.forward, F.scaled_dot_product_attention


def runs_compiled(model, report, tokens=8):
    """Fails unless the result is eager's."""
    call, before, block = toys.inputs(tokens), report.compiled_calls, model.blocks[0]
    torch.testing.assert_close(block(*call), toys.Block.forward(block, *call))
    return report.compiled_calls > before


@pytest.mark.parametrize("when", ["before loading", "after loading"])
@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (toys, "pooled", lambda context: context.amax(1, keepdim=True)),
        (F, "gelu", lambda x, approximate: x.tanh()),
        (F, "gelu", lambda x, approximate: gelu(x).clamp(max=100)),  # which no trial would notice
        (torch, "layer_norm", lambda x, *_: x),
        (torch.Tensor, "mean", lambda x, *_, **__: x[:, :1]),
        (torch.Tensor, "__mul__", lambda x, y: x + y),
        (nn.GELU, "forward", lambda self, x: x.tanh()),
        (toys.Block, "forward", lambda self, x, context, scale=1.0, mask=None: -x),
        (toys.Block.forward, "__defaults__", (False, None)),
        (toys.pooled, "__code__", (lambda context: context[:, :1]).__code__),
    ],
)
def test_code_that_makes_other_operations_runs_eager_until_it_is_put_back(
    toy_store, owner, name, replacement, when
):
    model = toys.stack()
    if when == "after loading":
        assert runs_compiled(model, report := aotpress.load(model, toy_store))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replacement)
        if when == "before loading":
            report = aotpress.load(model, toy_store)
        assert not runs_compiled(model, report)
    assert len(report.reasons) == 1
    assert runs_compiled(model, report)


def test_a_reason_names_what_was_replaced_and_the_line(toy_store, monkeypatch):
    def loudest(context):
        return context.amax(1, keepdim=True)

    report = aotpress.load(model := toys.stack(), toy_store)
    monkeypatch.setattr(toys, "pooled", loudest)
    runs_compiled(model, report)
    assert "loudest, built for pooled, and it runs other operations" in report.reasons[0]
    assert "`return context.amax(1, keepdim=True)`. Undo that change" in report.reasons[0]


def test_what_new_code_reads_is_guarded_from_then_on(toy_store, monkeypatch):
    def forward(self, x):
        return functools.reduce(lambda y, each: each(y), extras, linear(self, x))

    extras = []
    monkeypatch.setattr(nn.Linear, "forward", forward)
    report = aotpress.load(model := toys.stack(), toy_store)
    assert runs_compiled(model, report)
    extras.append(lambda y: y * 1.1)
    assert not runs_compiled(model, report)


class Setting:
    value = 1

    def __index__(self):
        return self.value


class Settings:
    value = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [0.5, 1.5, 2.5, self.value][index]


ASKING = {
    "an argument": (Setting, lambda x, setting: x.roll([setting], [0])),
    "a slice": (Setting, lambda x, setting: x[:, ::setting]),
    "a sequence": (Settings, lambda x, settings: x * x.new_tensor(settings)),
}


@pytest.mark.parametrize("name", ASKING)
def test_a_number_that_torch_asks_an_object_for_is_guarded(tmp_path, name):
    cls, use = ASKING[name]

    class Model(nn.Module):
        setting = cls()

        def forward(self, x):
            return use(x, self.setting).sin()

    model, x = Model(), torch.randn(4, 4, 4, device=toys.DEVICE)
    aotpress.publish(model, [lambda: model(x)], name="asking", to=tmp_path)
    report = aotpress.load(model, tmp_path)
    for model.setting.value in (1, 2):
        torch.testing.assert_close(model(x), Model.forward(model, x))
    assert (report.compiled_calls, report.eager_calls) == (1, 1)


@pytest.mark.parametrize("acts", [lambda size: size > 20, lambda size: size == 25, lambda size: size % 8])
def test_a_patch_that_acts_on_some_sizes_leaves_the_others_compiled(toy_store, monkeypatch, acts):
    monkeypatch.setattr(F, "gelu", lambda x, approximate: x if acts(x.shape[1]) else gelu(x))
    report = aotpress.load(model := toys.stack(), toy_store)
    assert [runs_compiled(model, report, tokens) for tokens in (8, 25, 16)] == [True, False, True]


def test_weights_that_have_changed_places_are_passed_where_the_code_uses_them(toy_store, monkeypatch):
    def forward(self, x):
        return F.linear(x, other[self].weight, self.bias)

    model = toys.stack()
    other = {a: b for each in model.blocks for a, b in itertools.permutations([each.up, each.down])}
    monkeypatch.setattr(nn.Linear, "forward", forward)
    assert runs_compiled(model, aotpress.load(model, toy_store))


class Tally:
    """Each method is a side effect, and `count` says how many of them have happened."""

    calls = 0

    def __init__(self):
        self.items, self.table, self.number, self.file = [], {}, 0, io.StringIO()
        self.counter, self.tensor = itertools.count(), torch.zeros((), device=toys.DEVICE)
        Tally.calls = 0

    def count(self):
        kept = (self.items, self.table, self.file.getvalue())
        return sum(map(len, kept)) + self.number + Tally.calls + next(self.counter) + int(self.tensor)


EFFECTS = {
    "a list": lambda tally: tally.items.append(0),
    "a dict": lambda tally: tally.table.update({len(tally.table): 0}),
    "an attribute": lambda tally: setattr(tally, "number", tally.number + 1),
    "a class attribute": lambda _: setattr(Tally, "calls", Tally.calls + 1),
    "an iterator": lambda tally: next(tally.counter),
    "a file": lambda tally: tally.file.write("."),
    "a tensor": lambda tally: tally.tensor.add_(1),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_side_effect_happens_once_for_each_call(toy_store, monkeypatch, name):
    def recording(x, approximate):
        EFFECTS[name](tally)
        return gelu(x)

    tally = Tally()
    monkeypatch.setattr(F, "gelu", recording)
    report = aotpress.load(model := toys.stack(), toy_store)
    for _ in range(2):
        model(*toys.inputs())
    assert (tally.count(), report.compiled_calls, report.eager_calls) == (6, 0, 6)


@pytest.mark.parametrize("effect", [print, time.time, random.random])
def test_code_that_talks_to_the_outside_runs_eager(toy_store, monkeypatch, effect):
    monkeypatch.setattr(F, "gelu", lambda x, approximate: [effect(), gelu(x)][1])
    report = aotpress.load(model := toys.stack(), toy_store)
    assert not runs_compiled(model, report)


@pytest.mark.parametrize("kind", ["attribute", "lru_cache"])
def test_a_tensor_that_is_made_on_first_use_is_a_real_one_and_then_an_input(toy_store, monkeypatch, kind):
    def make(_):
        return torch.full((toys.WIDTH,), 2.0, device=toys.DEVICE)

    def lazily(block):
        if not hasattr(block, "made"):
            block.made = make(block)
        return block.made

    report = aotpress.load(model := toys.stack(), toy_store)
    getter = lazily if kind == "attribute" else functools.lru_cache(make)
    monkeypatch.setattr(toys.Block, "gain", property(getter), raising=False)
    assert [runs_compiled(model, report) for _ in range(2)] == [False, True]


@pytest.fixture(params=["format 1", "format 2"])
def flux(request, built, tmp_path):
    """A pipeline, a store for it, and a function that tells whether a picture was made compiled."""
    if request.param == "format 2":
        store = built("tiny-flux")[0]
    elif toys.DEVICE != "cpu" or not torch.__version__.startswith("2.11.0"):
        pytest.skip("the stored packages are for torch 2.11.0 on a CPU")
    else:
        store = shutil.copytree(TESTS / "format1" / "store", tmp_path / "store")
        with tarfile.open(TESTS / "format1" / "binaries.tar.xz") as binaries:
            binaries.extractall(store, filter="data")
    (manifest,) = store.glob("tiny-flux/*/manifest.json")
    assert f"format {json.loads(manifest.read_text())['format']}" == request.param
    return aotpress.from_config("tiny-flux"), store


def latents(pipe):
    call = {"height": 32, "width": 32, "max_sequence_length": 16, "num_inference_steps": 2}
    return pipe("A", **call, output_type="latent", generator=torch.Generator().manual_seed(0)).images


def sharper(query, key, value, **options):
    return sdpa(query * 4, key, value, **options)


@pytest.mark.parametrize("when", ["before loading", "after loading"])
def test_replaced_attention_gives_its_own_picture(flux, when):
    pipe, store = flux
    replaced = mock.patch.object(F, "scaled_dot_product_attention", sharper)
    with replaced:
        expected = latents(pipe)
    with replaced if when == "before loading" else nullcontext():
        report = aotpress.load(pipe, store)
        latents(pipe)
    calls = report.compiled_calls
    with replaced:
        torch.testing.assert_close(latents(pipe), expected, atol=0, rtol=0)
    assert report.compiled_calls == calls == (0 if when == "before loading" else 2 * len(report.patched))


def test_a_processor_that_only_records_misses_no_call(flux, monkeypatch):
    def recording(self, attn, hidden_states, *arguments):
        shapes.append(hidden_states.shape)
        return call(self, attn, hidden_states, *arguments)

    shapes, call, (pipe, store) = [], FluxAttnProcessor.__call__, flux
    monkeypatch.setattr(FluxAttnProcessor, "__call__", recording)
    report = aotpress.load(pipe, store)
    latents(pipe)
    assert len(shapes) == report.eager_calls == 2 * len(report.patched) > 0
    assert "it changes `shapes in" in report.reasons[0]


def test_a_collection_during_a_trace_is_not_the_models_doing(built, monkeypatch):
    """Profilers time the collector with such a callback."""
    pipe, thresholds = aotpress.from_config("tiny-flux"), gc.get_threshold()
    report = aotpress.load(pipe, built("tiny-flux")[0], strict=True)
    monkeypatch.setattr(F, "gelu", lambda x, **how: gelu(x, **how))  # so that the call traces again
    gc.callbacks.append(lambda *_: time.perf_counter())
    gc.set_threshold(50)
    try:
        latents(pipe)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert report.compiled_calls == 2 * len(report.patched)


HARMLESS = {
    "the native backend": lambda model: model.set_attention_backend("native"),
    "a backend, reset": lambda model: (
        model.set_attention_backend("native"),
        model.reset_attention_backend(),
    ),
    "QKV fused and unfused": lambda model: (model.fuse_qkv_projections(), model.unfuse_qkv_projections()),
    "bookkeeping": lambda model: [setattr(each, "_packed_blocks", ()) for each in model.modules()],
}


@pytest.mark.parametrize("when", ["before loading", "after loading"])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_leaves_the_operations_as_they_were_stays_compiled(built, name, when):
    pipe = aotpress.from_config("tiny-flux")
    expected = latents(pipe)
    if when == "before loading":
        HARMLESS[name](pipe.transformer)
    report = aotpress.load(pipe, built("tiny-flux")[0], strict=True)
    if when == "after loading":
        HARMLESS[name](pipe.transformer)
    torch.testing.assert_close(latents(pipe), expected)
    assert report.compiled_calls == 2 * sum(len(each.modules) for each in built("tiny-flux")[1].graphs)


def test_unloading_under_a_step_cache(built):
    report = aotpress.load(pipe := aotpress.from_config("tiny-flux"), built("tiny-flux")[0])
    pipe.transformer.enable_cache(FirstBlockCacheConfig())
    aotpress.unload(pipe)
    with pipe.transformer.cache_context("cond"):
        latents(pipe)
    assert (report.patched, report.compiled_calls, report.eager_calls) == ([], 0, 0)
