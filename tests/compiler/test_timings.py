"""What is done with timings. The timings themselves are the benchmark's business."""

import inspect
import itertools
import json
from functools import partial
from unittest import mock

import pytest
import torch

import aotpress
import toys
from aotpress.compiler.attention import AttentionChooser
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import find_targets
from aotpress.compiler.graphs import generator
from aotpress.compiler.verify import gate as verify
from aotpress.core import timing
from aotpress.core.calls.call import Call
from aotpress.environment import detect
from aotpress.events import Log
from aotpress.precision.attention.eight_bit import EightBit
from aotpress.store import open_store
from aotpress.ui.runs.results import ShownResult
from aotpress.ui.runs.run import Item
from aotpress.ui.web import views


def clock(monkeypatch, module, **ms):
    def milliseconds(runs, **_):
        for run in runs.values():
            run()
        return {name: ms[name] for name in runs}

    monkeypatch.setattr(module, "milliseconds", milliseconds)


@pytest.mark.parametrize("tuned", [0.9, 1.1])
def test_max_autotune_is_kept_only_if_it_measures_faster(tmp_path, monkeypatch, tuned):
    clock(monkeypatch, generator, tuned=tuned, plain=1.0)
    model, x = toys.stack().blocks[0].norm, toys.inputs()[0]
    built = aotpress.publish(model, [lambda: model(x)], name="norm", to=tmp_path, max_autotune=True).manifest
    assert (built.max_autotune, built.graphs[0].autotuned) == (True, tuned < 1)
    assert [path.name for path in tmp_path.rglob("*.pt2")] == ["LayerNorm.pt2"]


def test_a_package_slower_than_eager_is_flagged_everywhere(tmp_path, monkeypatch):
    clock(monkeypatch, verify, eager=1.0, aoti=1.2)
    model, x = toys.stack().blocks[0].norm, toys.inputs()[0]
    result = aotpress.publish(model, [lambda: model(x)], name="norm", to=tmp_path)
    folder = tmp_path / result.manifest.folder
    assert json.loads((folder / "manifest.json").read_text())["slower_than_eager"] is True
    assert "slower than eager" in (folder / "build.log").read_text()
    results = [ShownResult(Item("norm", result=result), result.manifest)]
    shown = views.render("results", results=results, store=open_store(tmp_path))
    assert "slower than eager" in shown
    nearly = result.manifest.graphs[0].model_copy(update={"eager_ms": 0.99, "compiled_ms": 1.0})
    assert not result.manifest.model_copy(update={"graphs": (nearly,)}).slower_than_eager


def test_a_second_capture_stops_once_it_has_seen_every_shape():
    model, steps = toys.stack(), []

    def example():
        for tokens in (8, 6, 6, 6):
            steps.append(tokens)
            model(*toys.inputs(tokens))

    first = capture(find_targets(model, None), [example])
    steps.clear()
    assert len(capture(find_targets(model, None), [example], like=first).records) == len(first.records) == 2
    assert steps == [8, 6]


class Attending(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("seconds", "is_kept"),
    [
        (itertools.repeat(0.5), True),
        (itertools.repeat(2), False),
        (itertools.chain([8] * 2, [9] * 2, [7] * 2, [0.5], itertools.cycle([8, 8, 0.5])), True),
        ((1 + 1.2**turn for turn in itertools.count(5)), True),
    ],
    ids=["faster", "slower", "faster beside another process", "never the same twice"],
)
def test_only_a_steady_timing_drops_a_backend_and_each_shape_is_timed_once(monkeypatch, seconds, is_kept):
    backend, log = mock.Mock(label="toy attention", min_speedup=1.05), Log("test", print)
    monkeypatch.setattr(timing, "seconds", lambda run: next(seconds) if isinstance(run, partial) else 1)
    chooser, choices = AttentionChooser(detect("cpu"), log), []
    for module in (Attending(), Attending()):
        call = Call.bind(inspect.signature(module.forward), (torch.randn(1, 2, 8, 4),), {})
        choices.append(chooser.fastest(module, call, False, backend).replaced)
    assert choices == [(0,) * is_kept] * 2
    assert log.text().count("toy attention on 8 keys") == 1


def test_a_package_without_the_attention_that_it_was_to_have_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(EightBit, "min_capability", 0)
    model, x = Attending(), torch.randn(1, 2, 8, 4, device=toys.DEVICE)
    built = aotpress.publish(model, [lambda: model(x)], name="a", to=tmp_path, attention="8bit").manifest
    assert built.label == ""
    assert "Attending runs without the 8-bit attention that the config asks for" in caplog.text
