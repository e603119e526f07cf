"""What `load` tells the author of a Space."""

import copy
import inspect
import re
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn

import aotpress
import toys
from aotpress.environment import detect

CONTROLNET_SETTINGS = inspect.signature(diffusers.FluxControlNetModel).parameters


def experts():
    """The second does not fit the package."""
    model = nn.ModuleDict({"first": toys.stack(), "second": toys.stack(1)})
    for block in model.second.blocks:
        block.activation = nn.SiLU()
    return model


@pytest.mark.parametrize("one_by_one", [True, False])
def test_an_expert_that_runs_eager_is_counted_and_no_share_is_claimed(toy_store, one_by_one):
    model = experts()
    for part in model.values() if one_by_one else [model]:
        aotpress.load(part, toy_store)
    report = aotpress.report(model)
    for expert in model.values():
        expert(*toys.inputs())
    assert report.patched == [f"first.blocks.{index}" for index in range(3)]
    assert report.unserved == [f"second.blocks.{index}" for index in range(3)]
    summary, reason = str(report).splitlines()
    assert "3 modules are patched, 3 more run eager, and 3 of 3 calls ran compiled in the patched" in summary
    assert "not patched" in reason
    before = copy.deepcopy(report)

    for block in model.second.blocks:
        block.activation = nn.GELU()
    model.second(*toys.inputs())
    assert str(report).startswith(
        "aotpress: with toy (exact), 6 modules are patched, and 6 of 6 calls ran compiled (100%)."
    )
    assert (before.compiled_calls, len(before.unserved)) == (3, 3)
    aotpress.unload(model)
    assert report.patched == report.unserved == []


def test_a_load_that_failed_is_forgotten_once_another_has_patched_the_model(toy_store, tmp_path):
    model = nn.ModuleDict({"first": toys.stack()})
    aotpress.load(model.first, tmp_path / "nowhere")
    assert aotpress.load(model, toy_store) is aotpress.report(model)


def test_a_package_for_another_torch_is_named_with_its_pin(toy_package):
    folder, _ = toy_package
    folder.rename(folder.with_name(folder.name.replace(f"torch{detect().torch}", "torch2.7.1")))
    (reason,) = aotpress.load(toys.stack(), folder.parents[1]).reasons
    assert "Run `aotpress build toy`" in reason
    assert reason.endswith("or pin torch==2.7.1.")


def test_without_a_source_or_a_model_it_says_what_to_pass(toy_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (reason,) = aotpress.load(toys.stack()).reasons
    assert 'aotpress.load(pipe, "owner/dataset-repo")' in reason
    with pytest.raises(aotpress.ConfigError, match="Pass its `transformer`"):
        aotpress.load(SimpleNamespace(transformer=toys.stack(), steps=4), toy_store)


@pytest.mark.parametrize("fits", [True, False])
def test_a_controlnet_of_the_packages_blocks_is_patched_or_counted(built, fits):
    def picture():
        control = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        size = {"height": 32, "width": 32, "max_sequence_length": 16, "num_inference_steps": 2}
        torch.manual_seed(0)
        return pipe("a", control_image=control, output_type="latent", **size).images

    parts = aotpress.from_config("tiny-flux").components
    settings = {key: each for key, each in parts["transformer"].config.items() if key in CONTROLNET_SETTINGS}
    controlnet = diffusers.FluxControlNetModel(**settings | {"num_layers": 1, "num_single_layers": 0}).eval()
    nn.init.normal_(controlnet.controlnet_blocks[0].weight, std=0.1)
    if not fits:
        controlnet.transformer_blocks[0].norm2 = nn.Identity()
    pipe = diffusers.FluxControlNetPipeline(**parts, controlnet=controlnet.to(toys.DEVICE))
    eager, report = picture(), aotpress.load(pipe, built("tiny-flux")[0], strict=True)
    torch.testing.assert_close(picture(), eager, atol=1e-4, rtol=1e-4)
    assert "controlnet.transformer_blocks.0" in (report.patched if fits else report.unserved)
    assert (report.compiled_calls, "100%" in str(report)) == (2 * len(report.patched), fits)


def taylorseer(**options):
    config = diffusers.TaylorSeerCacheConfig(cache_interval=2, disable_cache_before_step=1, **options)
    return lambda pipe: pipe.transformer.enable_cache(config)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (taylorseer(), "cached by TaylorSeer.*use_lite_mode=True.*FirstBlockCacheConfig"),
        (
            lambda pipe: pipe.transformer.enable_layerwise_casting(),
            "`enable_layerwise_casting`.*Drop that line",
        ),
        (taylorseer(use_lite_mode=True), None),
        (lambda pipe: pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig()), None),
    ],
)
def test_a_hook_inside_the_blocks_is_named_and_its_cures_work(built, change, reason):
    change(pipe := aotpress.from_config("tiny-flux"))
    report = aotpress.load(pipe, built("tiny-flux")[0])
    pipe("a boat", height=32, width=32, num_inference_steps=3, max_sequence_length=24, output_type="latent")
    if reason:
        assert re.search(reason, report.reasons[0])
    else:
        assert report.compiled_calls > report.eager_calls == len(report.unserved) == 0
