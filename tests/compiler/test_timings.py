"""What is done with timings. The timings themselves are the benchmark's business."""

import json

import pytest

import aotpress
import toys
from aotpress.compiler import graphs
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import find_targets
from aotpress.compiler.verify import gate as verify
from aotpress.store import open_store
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
    clock(monkeypatch, graphs, tuned=tuned, plain=1.0)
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
    shown = views.render(
        "results", items=[Item("norm", result=result)], may_read=True, store=open_store(tmp_path)
    )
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
