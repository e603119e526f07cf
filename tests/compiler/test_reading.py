"""A build is shaped by what the model's code reads, and by nothing else."""

import importlib
import inspect
import sys
import textwrap
import typing
import warnings
from dataclasses import replace

import diffusers
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import aotpress
import toys
from aotpress.building import builders
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.sharing import joined
from aotpress.compiler.capture.summary import TraceSummary
from aotpress.compiler.capture.targets import find_targets
from aotpress.core.calls.call import Call
from aotpress.format.manifest import Manifest
from aotpress.format.operations import SPELLING
from aotpress.sources.random_weights import random_module
from aotpress.tracing import cache
from aotpress.tracing.trace import Subject, first_trace

TABLE = torch.linspace(1, 2, 8, device=toys.DEVICE)


class Awkward(nn.Module):
    """All that once kept a build from being right, in one compile."""

    def __init__(self, layer_id):
        super().__init__()
        self.layer_id = layer_id
        self.embedding = nn.Embedding(100, 8)
        self.pair = (torch.rand(8, device=toys.DEVICE),)

    def forward(self, ids, divisor, prompt, alpha, alpha_prev, tokens, mask):
        x = self.embedding(ids) * TABLE * self.pair[0] + prompt.mean(0)
        sigma = (1 - alpha / alpha_prev).sqrt()
        return torch.stack([x, x * sigma], axis=-1), ids // divisor, TABLE[ids % 16 - 8]


def arguments(tokens, **changes):
    def full(size, value):
        return torch.full(size, value, device=toys.DEVICE)

    return {
        "ids": torch.randint(100, (tokens,), device=toys.DEVICE),
        "divisor": full((1,), 3),
        "prompt": torch.randn(tokens, 8, device=toys.DEVICE),
        "alpha": full((8,), 0.50),
        "alpha_prev": full((8,), 0.51),
        "tokens": tokens,
        "mask": full((tokens,), True),
    } | changes


def layers():
    return nn.ModuleList(map(Awkward, range(3))).to(toys.DEVICE).requires_grad_(False)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    model, store, matmul = layers(), tmp_path_factory.mktemp("awkward"), torch.backends.cuda.matmul
    examples = [lambda tokens=tokens: [each(**arguments(tokens)) for each in model] for tokens in (4, 12)]
    axes = {"tokens": {"dims": ["ids[0]", "prompt[0]", "mask[0]"], "range": [2, 4096]}}
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        built = aotpress.publish(model, examples, name="awkward", to=store, targets=["*"], axes=axes).manifest
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
    return store, built


def test_what_is_not_read_splits_no_graph_and_fixes_no_axis(awkward):
    (graph,) = awkward[1].graphs
    assert (graph.modules, graph.signature.unread) == (("0", "1", "2"), ("mask", "tokens"))
    assert graph.signature.axes == {"tokens": (2, 4096), "prompt_dim0": (2, 4096)}


def test_it_runs_compiled_at_another_size_with_another_global_tensor(awkward, monkeypatch):
    model, call = layers(), arguments(300)
    monkeypatch.setattr(sys.modules[__name__], "TABLE", TABLE * 2)
    expected = [each(**call) for each in model]
    report = aotpress.load(model, awkward[0], strict=True)
    torch.testing.assert_close([each(**call) for each in model], expected)
    assert report.compiled_calls == 3


@pytest.mark.parametrize("argument", ["tokens", "mask"])
def test_code_that_begins_to_read_an_argument_runs_eager(awkward, monkeypatch, argument):
    def forward(self, ids, divisor, prompt, alpha, alpha_prev, tokens, mask):
        given = tokens if argument == "tokens" else mask
        size = given if type(given) is int else 0 if argument == "tokens" else len(given)
        return None if size > 99 else original(self, ids, divisor, prompt, alpha, alpha_prev, tokens, mask)

    original, model = Awkward.forward, layers()
    report = aotpress.load(model, awkward[0])
    monkeypatch.setattr(Awkward, "forward", forward)
    assert model[0](**arguments(300)) is None
    assert f"it reads the argument `{argument}`" in report.reasons[0]


@pytest.mark.skipif(toys.DEVICE == "cuda", reason="there a bad index ends eager's CUDA context, too")
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("ids", 100, IndexError), ("ids", -1, IndexError), ("divisor", 0, RuntimeError)],
)
def test_a_bad_value_raises_as_in_eager(awkward, name, value, error):
    model, call = layers(), arguments(4096)
    report = aotpress.load(model, awkward[0])
    model[0](**call)
    call[name][-1] = value
    with pytest.raises(error, match=r"index out of range|ZeroDivisionError"):
        model[0](**call)
    assert (report.compiled_calls, report.eager_calls) == (1, 1)


with warnings.catch_warnings(action="ignore"):  # both are deprecated, and still common

    @torch.jit.script
    def scripted(x):
        return x * x.sigmoid()

    REFUSED = {
        "is a TorchScript module": torch.jit.script(nn.Linear(16, 16)),
        "it changes `self.0.weight`": nn.utils.weight_norm(nn.Linear(16, 16)),
    }


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trace_of(layer):
    model = nn.Sequential(layer).to(toys.DEVICE).eval()
    call = Call.bind(inspect.signature(model.forward), toys.inputs()[:1], {})
    return TraceSummary.of(model, call, toys.DEVICE).trace


def digest_for_a_gpu(function):
    model = Calls(function)
    call = Call.bind(inspect.signature(model.forward), toys.inputs()[:1], {})
    on_gpu = {"x": call.signature().tensors["x"].model_copy(update={"device": "cuda"})}
    signature = call.signature().model_copy(update={"tensors": on_gpu})
    return first_trace(Subject(model, call, signature, "cuda", SPELLING), {}).digest


def silu(x):
    return x * x.sigmoid()


@pytest.mark.parametrize(
    "function",
    [scripted, torch.compile(silu, backend="eager"), torch.compiler.disable(silu)],
    ids=["torch.jit.script", "torch.compile", "torch.compiler.disable"],
)
def test_a_wrapped_function_shows_its_operations(function):
    for _ in range(3):  # TorchScript optimises a function once it has run a few times
        function(toys.inputs()[0])
    assert trace_of(Calls(function)).digest == trace_of(Calls(silu)).digest != trace_of(Calls(abs)).digest
    assert digest_for_a_gpu(function) == digest_for_a_gpu(silu)


def gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(silu(silu(x)).mT.square().sum(), x)[0]


def test_a_trace_with_autograd_is_the_same_from_the_cache_of_fake_tensors():
    FakeTensorMode.cache_clear()
    first, misses = digest_for_a_gpu(gradient), FakeTensorMode.cache_misses
    assert (digest_for_a_gpu(gradient), FakeTensorMode.cache_misses) == (first, misses)
    assert misses and first != digest_for_a_gpu(lambda x: gradient(x.mT))


def test_a_hook_on_saved_tensors_does_not_run_unseen():
    def doubled(tensor):
        return 2 * tensor

    with torch.autograd.graph.saved_tensors_hooks(doubled, torch.Tensor.detach):
        assert "it runs `doubled`" in trace_of(Calls(gradient)).failure.cause


@pytest.mark.parametrize("before", [abs, gradient])
def test_a_write_through_a_composite_operation_is_found_each_time(before):
    for _ in range(2):
        found = trace_of(Calls(lambda x: before(x) + torch.einsum("bij->bji", x).add_(1).sum()))
        assert "in place" in found.failure.cause


def test_an_object_whose_dict_is_hidden_can_be_read():
    hidden = typing.TypeVar("hidden")
    assert trace_of(Calls(lambda x: x * len(str(hidden)) * next(iter([x])).ndim)).failure is None


def test_a_reshape_is_known_by_its_result():
    def digests(*functions):
        return {trace_of(Calls(each)).digest for each in functions}

    alike = digests(
        lambda x: x.unflatten(-1, (2, -1)),  # as diffusers 0.39 splits heads
        lambda x: x.unflatten(-1, (-1, 8)),  # and as 0.43 does
        lambda x: x.view(1, -1, 2, 8),
        lambda x: x.reshape(*x.shape[:2], 2, 8),
    )
    others = digests(lambda x: x.unflatten(-1, (8, 2)), lambda x: x.view_as(x), lambda x: x.view(torch.int32))
    assert (len(alike), len(alike | others)) == (1, 4)


def changed_afterwards(copy):
    def function(x):
        y = x.sin().mT
        copy(y).add_(1)
        return y

    return function


@pytest.mark.parametrize(
    ("code", "is_alike"),
    [
        (lambda copy: lambda x: copy(x.mT).sin(), True),  # diffusers 0.43 has such a copy, and 0.35 has not
        (changed_afterwards, False),
        (lambda copy: lambda x: copy(x.sin().mT).as_strided((2, 2), (1, 2)), False),
    ],
    ids=["values", "in place", "strides"],
)
def test_a_contiguous_copy_counts_only_where_it_could_show(code, is_alike):
    copied, plain = (trace_of(Calls(code(copy))) for copy in (lambda x: x.contiguous(), lambda x: x))
    assert (copied.failure, plain.failure) == (None, None)
    assert (copied.digest == plain.digest) == is_alike


@pytest.mark.skipif(toys.DEVICE == "cuda", reason="the digests are of a CPU's packages")
def test_operations_are_written_as_the_published_packages_have_them(built, toy_store, monkeypatch):
    """Where a digest changes, every published package of format 2 runs eager."""
    (toy,) = Manifest.read(next(toy_store.glob("toy/*/manifest.json"))).graphs
    digests = [graph.operations[0].digest[:16] for graph in (toy, *built("tiny-flux")[1].graphs)]
    assert digests == ["a322a6f7c9f4af6e", "a7a8764355b26ed2", "12de9d12fc5f6638"]

    def in_both_spellings(subject, sizes, options, expected):
        first.add(original(replace(subject, spelling=1), sizes, options, None).digest[:16])
        return original(subject, sizes, options, expected)

    first, original = set(), cache.trace
    monkeypatch.setattr(cache, "trace", in_both_spellings)
    monkeypatch.setattr(cache, "_found", lambda *_: None)  # other tests have traced these
    aotpress.load(aotpress.from_config("tiny-flux"), built("tiny-flux")[0], name="tiny-flux")
    aotpress.load(model := toys.stack(), toy_store, name="toy")
    with torch.no_grad():
        model(*toys.inputs())
    assert first == {"238a232b4060f741", "ecc13b69c5c16798", "5c7b7d9fc7e66f9c"}


@pytest.mark.parametrize(
    "layer",
    [
        nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
        nn.LSTM(16, 16),
        nn.BatchNorm1d(8),
        nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_torchs_own_layers_are_traced_with_all_their_parameters(layer):
    trace = trace_of(layer)
    assert trace.failure is None
    assert len(set(trace.uses)) >= len(list(layer.parameters()))


@pytest.mark.parametrize(
    ("reason", "layer"),
    [
        *REFUSED.items(),
        ("it calls `cond`", Calls(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))),
    ],
)
def test_what_cannot_be_traced_is_named(reason, layer):
    assert reason in trace_of(layer).failure.cause


class FixesItsSecondInput(nn.Module):
    def forward(self, x, y):
        return x + y.view(2, 4, toys.WIDTH).sum((0, 1))


def test_an_axis_that_is_fixed_in_one_of_its_dims_fails_the_build(tmp_path):
    model, axes = FixesItsSecondInput(), {"n": {"dims": ["x[1]", "y[1]"], "range": [4, 64]}}
    with pytest.raises(aotpress.BuildError, match=r"`n` did not stay dynamic: .* dim 1 of `y` at 8"):
        aotpress.publish(model, [lambda: model(*toys.inputs(8, context=8))], name="n", to=tmp_path, axes=axes)


def test_z_image_at_its_full_depth_has_one_group_for_each_kind_of_block():
    sizes = {"dim": 48, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8, "axes_dims": [8, 8, 8]}
    model = random_module(lambda: diffusers.ZImageTransformer2DModel(**sizes), torch.float32, toys.DEVICE)
    latent, step, prompt = (torch.rand(each, device=toys.DEVICE) for each in ((16, 1, 8, 8), 1, (10, 8)))
    seen = capture(find_targets(model, None), [lambda: model([latent], step, [prompt])])
    assert len(seen.groups) >= 32
    assert sorted(len(each.paths) for each in joined(seen.groups.values(), toys.DEVICE)) == [2, 32]


def test_an_edited_and_reloaded_file_runs_eager_and_is_built_again(tmp_path, monkeypatch):
    def written(expression):
        source = f"""
            import torch
            class Block(torch.nn.Module):
                def forward(self, x):
                    return {expression}"""
        (tmp_path / "edited.py").write_text(textwrap.dedent(source))
        return importlib.reload(importlib.import_module("edited")).Block()

    def publish(model):
        return aotpress.publish(model, [lambda: model(x)], name="edited", to=tmp_path / "store")

    monkeypatch.syspath_prepend(tmp_path)
    x = toys.inputs()[0]
    assert [publish(written("x + 1")).status for _ in range(2)] == ["published", "skipped"]

    report = aotpress.load(model := written("x - 300"), tmp_path / "store")
    torch.testing.assert_close(model(x), x - 300)
    assert report.compiled_calls == 0
    monkeypatch.setattr(builders.LiveBuilder, "build", lambda *_: 1 / 0)
    with pytest.raises(aotpress.BuildError, match="ZeroDivisionError"):  # it has got as far as building
        publish(model)
