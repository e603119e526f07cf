"""`set_loras` against a twin that has the same LoRAs through `load_lora_weights` and `set_adapters`."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
from huggingface_hub import hf_api
from torch import nn

import aotpress
import loras
from aotpress.config import read_config
from aotpress.core.modules.components import named_modules
from aotpress.lora import files
from aotpress.precision.apply import quantize
from aotpress.tracing import cache as traces
from loras import Twins, saved
from processes import SMALL_WAN


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AOTPRESS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def twins(built):
    twins = Twins("tiny-flux")
    aotpress.load(twins.ours, built("tiny-flux")[0])
    return twins


def switch(twins, scales, **options):
    aotpress.set_loras(
        twins.ours,
        {aotpress.prepare_lora(twins.ours, file, **options): each for file, each in scales.items()},
    )
    twins.eager.unload_lora_weights()
    for file in scales:
        twins.eager.load_lora_weights(file.parent, weight_name=file.name, adapter_name=file.stem, **options)
    if scales:
        twins.eager.set_adapters([file.stem for file in scales], list(scales.values()))


def everywhere(pipe, components, kinds=nn.Linear, rank=4):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for path, layer in named_modules(pipe).items():
        if isinstance(layer, kinds) and path.startswith(components):
            outputs, inputs, *kernel = layer.weight.shape
            for side, shape in (("A", (rank, inputs, *kernel)), ("B", (outputs, rank, *[1] * len(kernel)))):
                tensors[f"{path}.lora_{side}.weight"] = 0.2 * torch.randn(shape, generator=generator)
    return tensors


def kohya(rank=4, alpha=1.0):
    """As trainers of FLUX write it."""
    tensors = {}
    for name, outputs in (("img_attn_proj", 32), ("txt_mlp_0", 128)):
        key = f"lora_unet_double_blocks_0_{name}"
        tensors |= {f"{key}.lora_down.weight": torch.randn(rank, 32), f"{key}.alpha": torch.tensor(alpha)}
        tensors[f"{key}.lora_up.weight"] = torch.randn(outputs, rank)
    return tensors


def test_each_switch_gives_pefts_picture_and_runs_compiled(twins, tmp_path, monkeypatch):
    denoiser = twins.eager.transformer
    ink = saved(loras.state_dict(denoiser, 0, ranks=(3, 16)), tmp_path / "ink.safetensors")
    film = saved(loras.state_dict(denoiser, 1, every=2, biases=True), tmp_path / "film.safetensors")
    oil = saved(kohya(), tmp_path / "oil.safetensors")
    whole = saved(everywhere(twins.eager, ("transformer.", "text_encoder.")), tmp_path / "whole.safetensors")
    pictures, keys = [twins.runs_compiled()], list(twins.ours.transformer.state_dict())
    monkeypatch.setattr(traces, "trace", None)
    for scales in ({ink: 0.8}, {ink: 0.8, film: -0.3}, {oil: 1, ink: 0}, {whole: 0.5}, {}):
        switch(twins, scales)
        pictures.append(twins.runs_compiled())
        assert np.abs(pictures[-1] - pictures[-2]).max() > 0.01
        assert list(twins.ours.transformer.state_dict()) == keys
    np.testing.assert_array_equal(pictures[0], pictures[-1])
    assert not any(
        each._forward_hooks or each._forward_pre_hooks for each in named_modules(twins.ours).values()
    )


def test_before_load_in_eager_in_a_copy_and_beside_peft(built, tmp_path):
    twins = Twins("tiny-flux")
    ink = saved(loras.state_dict(twins.eager.transformer, 0), tmp_path / "ink.safetensors")
    switch(twins, {ink: 0.7})
    twins.compare()
    aotpress.load(twins.ours, built("tiny-flux")[0])
    twins.runs_compiled(num_images_per_prompt=2)
    assert twins.compare(height=144, width=144)[1] == 0  # beyond the graph's range
    twins.load_lora("kept", seed=2)
    twins.eager.set_adapters(["ink", "kept"], [0.7, 1])
    twins.runs_compiled()
    aotpress.set_loras(twins.ours, {str(ink): 0.2})
    twins.eager.set_adapters(["ink", "kept"], [0.2, 1])
    twins.runs_compiled()
    twins.ours.transformer = copy.deepcopy(twins.ours.transformer)
    twins.compare()


def test_another_hook_on_a_layer_with_a_lora_is_not_overlooked(twins, tmp_path):
    switch(twins, {saved(loras.state_dict(twins.eager.transformer, 0), tmp_path / "ink.safetensors"): 1})
    twins.runs_compiled()
    twins.do(
        lambda pipe: pipe.transformer.transformer_blocks[0].attn.to_v.register_forward_hook(
            lambda *call: 2 * call[2]
        )
    )
    assert twins.compare()[2] > 0


def test_the_second_expert_of_a_quantised_wan(built, tmp_path):
    twins = Twins("tiny-wan")
    file = saved(loras.state_dict(twins.eager.transformer, 0, biases=True), tmp_path / "fast.safetensors")
    aotpress.load(twins.ours, built(SMALL_WAN)[0], strict=True)
    quantize(named_modules(twins.eager), read_config("tiny-wan").quantize)
    plain = twins.runs_compiled(num_inference_steps=4)
    lora = pickle.loads(pickle.dumps(aotpress.prepare_lora(twins.ours, file, load_into_transformer_2=True)))
    aotpress.set_loras(twins.ours, {lora: 1})
    twins.eager.load_lora_weights(tmp_path, weight_name=file.name, load_into_transformer_2=True)
    assert np.abs(plain - twins.runs_compiled(num_inference_steps=4)).max() > 0.01


def test_convolutions(tmp_path):
    from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

    def made():
        torch.manual_seed(0)
        blocks = {
            "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D"] * 2,
        }
        unet = UNet2DConditionModel(
            **blocks, block_out_channels=[32, 32], layers_per_block=1, cross_attention_dim=8
        )
        return StableDiffusionPipeline(None, None, None, unet, DDIMScheduler(), None, None)

    ours, eager = made(), made()
    tensors = everywhere(eager, ("unet.down_blocks.",), (nn.Linear, nn.Conv2d))
    aotpress.set_loras(ours, {saved(tensors, tmp_path / "locon.safetensors"): 1})
    call = torch.randn(1, 4, 8, 8), 3, torch.randn(1, 2, 8)
    plain = eager.unet(*call).sample
    eager.load_lora_weights(tensors)
    torch.testing.assert_close(actual := ours.unet(*call).sample, eager.unet(*call).sample)
    assert (actual - plain).abs().max() > 0.01


Q = "transformer.transformer_blocks.0.attn.to_q"
FITTING = {f"{Q}.lora_A.weight": torch.ones(4, 32), f"{Q}.lora_B.weight": torch.ones(32, 4)}
MISFITS = {
    "size mismatch": FITTING | {f"{Q}.lora_B.weight": torch.ones(16, 4)},
    "has 1 of its 2 layers": FITTING
    | {key.replace(".0.", ".9."): each.clone() for key, each in FITTING.items()},
    "has none of its layers": {key.replace("transformer.", "unet."): each for key, each in FITTING.items()},
    "a DoRA": FITTING | {f"{Q}.lora_magnitude_vector": torch.ones(32)},
    "NaN": FITTING | {f"{Q}.lora_B.weight": torch.full((32, 4), torch.nan)},
    "replaces weights": FITTING | {"transformer.transformer_blocks.0.attn.norm_q.weight": torch.ones(16)},
    "as a Control LoRA": {
        "transformer.x_embedder.lora_A.weight": torch.ones(4, 32),
        "transformer.x_embedder.lora_B.weight": torch.ones(32, 4),
    },
    "Invalid LoRA checkpoint": {"weight": torch.ones(2)},
}


@pytest.mark.parametrize("cause", [*MISFITS, "no such file", "cannot be used"])
def test_a_file_that_does_not_fit_leaves_the_loras_as_they_were(twins, tmp_path, cause):
    good, bad = saved(FITTING, tmp_path / "good.safetensors"), tmp_path / "bad.safetensors"
    switch(twins, {good: 0.1})
    if cause in MISFITS:
        saved(MISFITS[cause], bad)
    elif cause == "cannot be used":
        bad.write_bytes(good.read_bytes()[:-9])
    with pytest.raises(aotpress.LoraError, match=cause) as raised:
        aotpress.set_loras(twins.ours, {good: 1, bad: 1})
    assert "bad.safetensors" in str(raised.value)
    twins.runs_compiled()


def test_scales_that_would_be_lost_are_refused(twins, tmp_path):
    file = saved(FITTING, tmp_path / "ink.safetensors")
    for loras_, cause in (
        ({file: "0.8"}, "Give a number"),
        ({file: np.nan}, "Give a number"),
        ([file], "a dict"),
    ):
        with pytest.raises(aotpress.LoraError, match=cause):
            aotpress.set_loras(twins.ours, loras_)
    switch(twins, {file: 0.1})
    twins.runs_compiled(joint_attention_kwargs={"scale": 1.0})
    with pytest.raises(aotpress.LoraError, match="`scale` in `joint_attention_kwargs`"):
        twins.compare(joint_attention_kwargs={"scale": 0.5})


def test_a_file_is_converted_once_and_again_when_it_changes(twins, tmp_path, monkeypatch):
    converted, calls = files.converted, []
    monkeypatch.setattr(files, "converted", lambda *each: calls.append(each) or converted(*each))
    monkeypatch.setattr(files, "MAX_BYTES", 1)
    for seed in (0, 1):
        file = saved(loras.state_dict(twins.eager.transformer, seed), tmp_path / "ink.safetensors")
        for scale in (1, 0.5):
            switch(twins, {file: scale})
            twins.runs_compiled()
    (kept,) = (tmp_path / "cache" / "loras").iterdir()
    os.truncate(kept, 100)
    switch(twins, {file: 0.3})
    twins.runs_compiled()
    assert len(calls) == 3


def test_a_repo_is_read_once(twins, tmp_path, hub, monkeypatch):
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)  # diffusers has this client's methods
    file = saved(FITTING, tmp_path / "ink.safetensors")
    hub.commit("me/ink", {file.name: file.read_bytes()})
    aotpress.prepare_lora(twins.ours, "me/ink")
    hub.requests.clear()
    aotpress.set_loras(twins.ours, {"me/ink": 1})
    twins.eager.load_lora_weights(dict(FITTING))
    twins.runs_compiled()
    assert hub.requests == []
    aotpress.set_loras(twins.ours, {"https://huggingface.co/me/ink/blob/main/ink.safetensors": 1})
    twins.runs_compiled()
    with pytest.raises(aotpress.LoraError, match="me/inc cannot be used"):
        aotpress.set_loras(twins.ours, {"me/inc": 1})
