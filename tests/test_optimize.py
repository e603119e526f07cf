import logging

import pytest
import torch
from torch.export import Dim

import aotpress
import toys
from aotpress.compiler.capture import capture
from aotpress.compiler.specs import family_axes
from aotpress.compiler.targets import find_targets
from aotpress.serving.guard import Guard


def report(module):
    return vars(module)["forward"].report


def test_it_compiles_in_place_publishes_and_the_next_start_loads(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "aotpress")
    options = {
        "dynamic_shape_specs": {"x": {1: Dim("tokens", min=2, max=64)}, "img_ids": {0: Dim("tokens")}},
        "inductor_configs": {"epilogue_fusion": False, "triton.cudagraphs": True},
        "store": tmp_path,
        "fail_silently": False,
    }
    model, call = toys.stack(), toys.inputs(tokens=50)
    expected = model(*call)
    assert aotpress.optimize_pipeline_(model, *toys.inputs(), **options) is model
    torch.testing.assert_close(model(*call), expected)
    assert report(model.blocks[0]).compiled_calls == 3
    assert "`img_ids` in dynamic_shape_specs is skipped" in caplog.text

    monkeypatch.setattr("aotpress.workers.call_once", None)
    again = aotpress.optimize_pipeline_(toys.stack(seed=1), *toys.inputs(), **options)
    again(*call)
    assert report(again.blocks[0]).compiled_calls == 3


def test_a_package_published_otherwise_is_used_if_it_serves_the_warm_up(toy_copy):
    model = aotpress.optimize_pipeline_(toys.stack(), *toys.inputs(), store=toy_copy, fail_silently=False)
    assert isinstance(model.blocks[0].forward, Guard)
    assert [path.parent.parent.name for path in toy_copy.glob("*/*/manifest.json")] == ["toy"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inductor_configs": {"max_autotun": True}}, "Did you mean `max_autotune`"),
        ({"dynamic_shape_specs": {"x": {2: Dim("width", min=2, max=64)}}}, "did not stay dynamic"),
        ({"enable_float8": True}, "FP8"),
    ],
)
def test_a_failure_leaves_the_pipeline_as_it_was(caplog, options, message):
    model = toys.stack()
    before = list(model.parameters())
    assert aotpress.optimize_pipeline_(model, *toys.inputs(), **options) is model
    assert message in caplog.text
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert "forward" not in vars(model.blocks[0])
    with pytest.raises(aotpress.Error, match=message):
        aotpress.optimize_pipeline_(model, *toys.inputs(), fail_silently=False, **options)


def test_a_known_family_gets_its_configs_axes():
    pipe = aotpress.from_config("tiny-flux")
    seen = capture(find_targets(pipe, None), [lambda: pipe("a", height=32, width=32, num_inference_steps=1)])
    (axis,) = family_axes(pipe, [record.call for record in seen.records]).values()
    assert (axis.dims[0], axis.range) == ("hidden_states[1]", (64, 16384))


@pytest.mark.cuda
def test_float8_quantises_in_place_and_runs_compiled():
    model, call = toys.stack(dtype=torch.bfloat16), toys.inputs(tokens=32, dtype=torch.bfloat16)
    expected = model(*call)
    aotpress.optimize_pipeline_(model, *call, enable_float8=True, fail_silently=False)
    assert type(model.blocks[0].up.weight).__name__ == "Float8Tensor"
    assert (model(*call) - expected).norm() < 0.05 * expected.norm()
    assert report(model.blocks[0]).compiled_calls == 3
