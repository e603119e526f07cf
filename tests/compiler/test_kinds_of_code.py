"""What models do that a plain export gets wrong or refuses. Each compiles, or gets its line and a cure."""

import functools
import inspect
import time

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import aotpress
from aotpress.compiler.graphs.spec import Settings
from aotpress.config import validated
from aotpress.core.calls.call import Call
from aotpress.environment import detect
from aotpress.errors import GuardError


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def published(model, make, sizes, store, **options):
    torch.manual_seed(0)
    examples = [functools.partial(lambda size: model(*make(size)), size) for size in sizes]
    result = aotpress.publish(model.eval(), examples, name="kind", to=store, **options)
    assert result.error is None
    return result.manifest


def served(model, calls, store, **tolerance):
    """How many module calls ran compiled. All do, and their results are eager's."""
    with torch.no_grad():
        expected = [model(*call) for call in calls]
        report = aotpress.load(model, store, strict=True)
        torch.testing.assert_close([model(*call) for call in calls], expected, **tolerance)
    return report.compiled_calls


def rows(size):
    return (torch.randn(size, 8),)


def test_each_side_of_a_branch_on_a_size_gets_the_range_that_it_holds_for(tmp_path):
    model = Function(lambda x: x.sin() if x.shape[0] <= 8 else x.cos())
    graphs = published(model, rows, (4, 12), tmp_path).graphs
    assert [list(graph.signature.axes.values()) for graph in graphs] == [[(4, 8)], [(9, 12)]]
    assert served(model, [rows(size) for size in (5, 8, 9, 11)], tmp_path) == 4


def awkward(x):
    height, width = x.shape
    rounded = x.sin() if round(30 / height * width) == 30 else x.cos()
    return rounded.bfloat16().type_as(x) * 2, torch.view_as_real(torch.fft.fft(x) - torch.fft.fft(x * x))


def test_a_rounded_size_a_cast_and_back_and_a_complex_difference(tmp_path):
    model = Function(awkward)
    (graph,) = published(model, lambda size: [torch.randn(size, size)], (8, 24), tmp_path).graphs
    assert any("round(" in each for each in graph.signature.conditions)
    assert served(model, [[torch.randn(16, 16)]], tmp_path, atol=1e-4, rtol=0) == 1  # bfloat16 rounds by 8e-3


def test_a_graph_from_make_fx(tmp_path):
    model = make_fx(lambda x: x.sin() * 2, tracing_mode="symbolic")(*rows(5))
    published(model, rows, (5, 20), tmp_path)
    assert served(model, [rows(9)], tmp_path) == 1


class Cache:
    def __init__(self):
        self.keys = None

    def store(self, keys):
        self.keys = keys


class Prefill(nn.Module):
    def forward(self, x, prefix, layer, cache):
        cache.store(x[:prefix].cos())
        return torch.cat([x[:prefix] * (1, 2, 3, 4)[layer], x[prefix:].sin()])


def test_an_integer_that_is_a_size_follows_its_axis_and_an_index_stays_a_constant(tmp_path):
    def make(size, layer=2):
        return *rows(size), size - 3, layer, Cache()

    model, axes = Prefill(), {"tokens": {"dims": ["x[0]"], "range": [6, 64]}}
    graphs = published(model, lambda each: make(*each), ((8,), (12,), (7, 3)), tmp_path, axes=axes).graphs
    assert [graph.signature.constants["layer"] for graph in graphs] == ["2", "3"]
    assert graphs[0].signature.axes == {"tokens": (6, 64), "prefix_dim0": (3, 61)}

    with torch.no_grad():
        x, report = *rows(40), aotpress.load(model, tmp_path, strict=True)
        for prefix in (37, 7):
            torch.testing.assert_close(model(x, prefix, 2, Cache()), Prefill()(x, prefix, 2, Cache()))
        assert report.compiled_calls == 2
        model(*(call := make(20)))
        torch.testing.assert_close(call[-1].keys, call[0][:17].cos())
        with pytest.raises(GuardError, match="`prefix` is 0, built for a size"):
            model(*make(3))

        class Other:
            __init__, store = Cache.__init__, lambda self, keys: setattr(self, "keys", -keys)

        Other.__name__ = "Cache"
        with pytest.raises(GuardError, match="other operations"):
            model(*make(20)[:-1], Other())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_gradient_of_a_convolution_whose_input_is_channels_last(tmp_path, device):
    """oneDNN and cuDNN return it channels-last, and the kernels that export traces with do not."""

    class Gradient(nn.Conv3d):
        @torch.enable_grad()
        def forward(self, x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x.sin().movedim(-1, 1)).square().sum(), x)[0]

    def make(size):
        return (torch.randn(2, size, size, size, 8, device=device),)

    model = Gradient(8, 8, 3, padding=1, device=device).requires_grad_(False)
    published(model, make, (6,), tmp_path)
    assert served(model, [make(6)], tmp_path, atol=1e-2, rtol=0) == 1  # cuDNN rounds to TF32


@pytest.mark.cuda
def test_a_custom_operation_and_an_integer_that_is_a_size_on_a_gpu(tmp_path):
    @torch.library.custom_op("kinds::attend", mutates_args=())
    def attend(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return (q @ k.mT).softmax(-1) @ k

    attend.register_fake(lambda q, k: torch.empty_like(q))

    def make(size, prefix=None):
        return torch.randn(size, 8, device="cuda"), prefix or size - 3

    model = Function(lambda x, prefix: attend(x.sin(), x[:prefix].cos()) * 2)
    (graph,) = published(model, make, (8, 40), tmp_path).graphs
    assert graph.custom_operations == ("kinds::attend",)
    assert served(model, [make(20), make(33, prefix=7)], tmp_path) == 2


def test_an_argument_that_refers_to_itself_is_refused():
    (cache := Cache()).store([cache, cache])
    with pytest.raises(GuardError, match="`cache` refers to itself"):
        Call.bind(inspect.signature(lambda cache: None), (cache,), {})


def feed_forward():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.feed_forward, self.out = feed_forward(), nn.Linear(8, 8)

    def forward(self, x, mask):
        time.sleep(0.3)  # as attention that is not compiled takes most of a step
        return self.out(self.feed_forward(x)) * mask.seq_lengths[0]


def test_around_a_block_mask_the_largest_parts_compile_and_a_small_share_is_flagged(tmp_path, caplog):
    def make(size):
        return *rows(size), create_block_mask(lambda b, h, q, k: q >= k, None, None, size, size, "cpu")

    package = published(model := Masked(), make, (4, 12), tmp_path, lora=False)
    assert [graph.modules for graph in package.graphs] == [("feed_forward",)]
    (split,) = package.splits
    assert "`mask.mask_mod` is a function, which a graph cannot take, in the `forward` at test_kinds" in split
    assert package.covers_little
    assert "covers less than half of a step" in caplog.text
    assert served(model, [make(8)], tmp_path) == 1
    assert (
        aotpress.publish(
            model, [lambda: model(*make(4)), lambda: model(*make(12))], name="kind", to=tmp_path, lora=False
        ).status
        == "skipped"
    )


@functools.cache
def table(size):
    return torch.arange(size).float().cos()[:, None]


def cached(x):
    return x * table(x.shape[0])


def counts(x):
    return x * int(x.argmax(-1).bincount().cpu().numpy()[0])


@pytest.mark.parametrize(
    ("function", "line", "cure"),
    [(cached, "return x * table(", "without the cache"), (counts, "return x * int(", "Keep those values")],
)
def test_a_refusal_names_the_line_and_a_cure(tmp_path, function, line, cure):
    with pytest.raises(aotpress.BuildError, match=r"at test_kinds_of_code\.py:\d+") as refusal:
        published(Function(function), rows, (4, 12), tmp_path)
    assert line in str(refusal.value)
    assert cure in str(refusal.value)
    assert len(str(refusal.value)) < 500


def test_a_target_without_parts_that_fails_runs_eager_and_the_others_are_published(tmp_path):
    model = nn.Sequential(Function(counts), nn.Tanh())
    result = aotpress.publish(model, [lambda: model(*rows(4))], name="some", to=tmp_path, targets=["*"])
    (failure,) = result.manifest.failures
    assert failure == result.error
    assert result.manifest.staleness(result.manifest) == "some blocks did not compile"
    report = aotpress.load(model, tmp_path)
    assert report.patched == ["1"]
    assert failure in report.reasons[0]


def test_fp8_weights_on_a_cpu_are_refused_before_the_c_plus_plus(tmp_path):
    quantize_(model := nn.Sequential(nn.Linear(8, 32, bias=False)).bfloat16(), Float8WeightOnlyConfig())
    with pytest.raises(aotpress.BuildError, match=r"in FP8.*`forward` at .*Load the model on a GPU"):
        published(model, lambda size: [rows(size)[0].bfloat16()], (4, 16), tmp_path)


def test_max_autotune_among_the_options_tunes_one_graph(tmp_path):
    config = validated({"name": "tuned", "inductor": {"max_autotune": True}}, "")
    settings = Settings.of(config, detect(), max_autotune=True)
    assert [each.get("max_autotune") for each in (settings.untuned_options, settings.options)] == [None, True]
