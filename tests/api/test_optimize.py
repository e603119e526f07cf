import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import pytest
import torch
from torch.export import Dim

import aotpress
import toys
from aotpress import report
from aotpress.api import optimize_pipeline
from aotpress.api.dim_specs import denoiser_dims, family_axes, spec_axes
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import find_targets
from aotpress.events import Log
from aotpress.format.manifest import Manifest
from aotpress.serving.guard.guard import Guard
from fakes.loopback import Reply
from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import python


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

    monkeypatch.setattr("aotpress.building.workers.call_in_place", None)
    again = aotpress.optimize_pipeline_(toys.stack(seed=1), *toys.inputs(), **options)
    again(*call)
    assert report(again.blocks[0]).compiled_calls == 3

    monkeypatch.setattr(toys, "pooled", lambda context: context.amax(1, keepdim=True))  # a library upgrade
    with pytest.raises(aotpress.BuildError, match="'NoneType' object is not callable"):  # it goes to build
        aotpress.optimize_pipeline_(toys.stack(), *toys.inputs(), **options)


def test_a_package_published_otherwise_is_used_if_it_serves_the_warm_up(toy_copy):
    model = aotpress.optimize_pipeline_(toys.stack(), *toys.inputs(), store=toy_copy, fail_silently=False)
    assert isinstance(model.blocks[0].forward, Guard)
    assert [path.parent.parent.name for path in toy_copy.glob("*/*/manifest.json")] == ["toy"]


def test_it_keeps_a_build_that_it_could_not_publish_and_never_replaces_a_better_one(hub, monkeypatch, caplog):
    def start():
        model = aotpress.optimize_pipeline_(toys.stack(), *toys.inputs(), store="me/aoti")
        model(*toys.inputs())
        return report(model.blocks[0]).compiled_calls if "forward" in vars(model.blocks[0]) else 0

    hub.intercept = lambda request: Reply(403) if "/commit/" in request.path else None
    assert start() == 3
    assert "The build is kept" in caplog.text

    hub.intercept = None
    monkeypatch.setattr("aotpress.building.workers.call_in_place", None)
    assert start() == 3
    (path,) = (each for each in hub.files("me/aoti") if each.endswith("manifest.json"))
    complete = Manifest.model_validate_json(hub.files("me/aoti")[path])

    def build_a_part(task, time, log):
        folder = task.args[1]
        for name, data in hub.files("me/aoti").items():
            (folder / name.rpartition("/")[2]).write_bytes(data)
        return complete.model_copy(update={"failures": ("Other did not compile.",)})

    stale = complete.model_copy(update={"config_hash": "older", "graphs": ()})
    head = hub.commit("me/aoti", hub.files("me/aoti") | {path: stale.model_dump_json().encode()})
    monkeypatch.setattr("aotpress.building.workers.call_in_place", build_a_part)
    assert start() == 3
    assert hub.head("me/aoti") == head
    assert "The complete package that is published stays as it is" in caplog.text


def test_several_examples_make_their_sizes_dynamic(caplog):
    model = aotpress.optimize_pipeline_(toys.stack(), *toys.inputs(4), examples=[toys.inputs(32)])
    model(*toys.inputs(11))
    assert str(report(model)).endswith(
        "(exact), 3 modules are patched, and 3 of 3 calls ran compiled (100%)."
    )
    assert "only one shape" not in caplog.text


def test_two_starts_at_once_compile_once(tmp_path, monkeypatch, caplog):
    builds, build = [], optimize_pipeline.build
    monkeypatch.setattr(optimize_pipeline, "build", lambda *args: builds.append(1) or build(*args))
    start = partial(aotpress.optimize_pipeline_, store=tmp_path, fail_silently=False)
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(lambda model: start(model, *toys.inputs()), [toys.stack(), toys.stack()]))
    assert all(isinstance(each.blocks[0].forward, Guard) for each in models)
    assert len(builds) == 1
    assert "only one shape is compiled" in caplog.text


def test_on_zerogpu_it_asks_for_no_more_than_can_be_had_and_needs_no_store(tmp_path):
    (tmp_path / "file").touch()
    script = """
import sys, torch, aotpress
torch.cuda.is_available = torch.cuda.is_available if os.path.exists("/dev/nvidiactl") else lambda: False
import toys
model = aotpress.optimize_pipeline_(toys.stack(), *toys.inputs(), duration=3600, store=sys.argv[1])

@spaces.GPU
@torch.no_grad()
def infer():
    model(*toys.inputs())
    return model.blocks[0].forward.report.compiled_calls

print(infer())
"""
    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + script, tmp_path / "file" / "store", **scheduler.variables)
    assert space.stdout.split()[-1:] == ["3"], space.stderr
    assert "The package is not published" in space.stderr
    assert (scheduler.calls[0].seconds, scheduler.calls[0].answer) == (2400, "approved")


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
    axis = family_axes(pipe, [record.call for record in seen.records])["image_tokens"]
    assert (axis.dims[0], axis.range) == ("hidden_states[1]", (64, 16384))


def test_specs_for_the_whole_transformer_are_set_aside_and_those_for_its_blocks_are_not(capsys):
    model = aotpress.from_config("tiny-wan").transformer
    latents = torch.randn(1, model.config.in_channels, 3, 8, 8, device=toys.DEVICE)
    call = (latents, latents.new_ones(1), latents.new_ones(1, 4, model.config.text_dim))
    with denoiser_dims(model) as whole:
        calls = [each.call for each in capture(find_targets(model, None), [lambda: model(*call)]).records]
    frames, side = Dim("frames", min=2, max=21), Dim("side", min=2, max=52)
    assert not spec_axes({"hidden_states": {2: frames, 3: 2 * side}}, calls, whole, log := Log("wan", print))
    assert "set aside" in capsys.readouterr().out
    assert family_axes(model, calls)
    assert spec_axes({"hidden_states": {1: Dim("tokens")}}, calls, whole, log).keys() == {"dim_tokens"}


def test_a_controlnet_is_a_target_too():
    pipe = aotpress.from_config("tiny-flux")
    sizes = {"num_layers": 1, "num_single_layers": 0, "attention_head_dim": 16, "num_attention_heads": 2}
    controlnet = diffusers.FluxControlNetModel(**sizes)
    targets = find_targets(diffusers.FluxControlNetPipeline(**pipe.components, controlnet=controlnet), None)
    assert targets.keys() - find_targets(pipe, None).keys() == {"controlnet.transformer_blocks.0"}


@pytest.mark.cuda
def test_float8_quantises_in_place_and_runs_compiled():
    model, call = toys.stack(dtype=torch.bfloat16), toys.inputs(tokens=32, dtype=torch.bfloat16)
    expected = model(*call)
    aotpress.optimize_pipeline_(model, *call, enable_float8=True, fail_silently=False)
    assert model.blocks[0].up.weight.scheme.label == "FP8"
    assert (model(*call) - expected).norm() < 0.05 * expected.norm()
    assert report(model.blocks[0]).compiled_calls == 3
