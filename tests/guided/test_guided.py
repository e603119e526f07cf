import json
import zlib

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import aotpress
import toys
from aotpress import sources
from aotpress.config import Adm, parse_config, read_config
from aotpress.core.modules.forward import forwards_replaced
from aotpress.events import Log
from aotpress.guided.adm import AdmUNet
from aotpress.guided.cutouts import cut, draw_boxes
from aotpress.guided.schedule import Coefficients, Schedule
from aotpress.sources.random_weights import make
from processes import TESTS, cli, printed_json

TINY, IMAGENET = (
    json.loads((TESTS / "guided" / "adm" / f"{name}.json").read_text()) for name in ("tiny", "imagenet512")
)


def drawn(key, shape, scale=1.0):
    return torch.tensor(
        np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape) * scale
    ).float()


def test_the_unet_and_its_step_match_the_reference():
    unet = AdmUNet(Adm(size=8, width=32, multipliers=(1, 2), blocks=1, attention_sizes=(4,), head_width=16))
    shapes = TINY["shapes"].items()
    unet.load_state_dict(
        {key: drawn(key, shape, 0.1) + (len(shape) == 1 and key.endswith("weight")) for key, shape in shapes}
    )
    timesteps, coefficients = Schedule.of_adm().respaced(250)
    assert timesteps.tolist() == TINY["timesteps_250"]

    x, index = drawn("x", (1, 3, 8, 8)), TINY["step_index"]
    output = unet(x, timesteps[index : index + 1])
    x0, mean, log_variance = Coefficients(*coefficients[index]).posterior(x, output)
    guided_mean = mean + log_variance.exp() * drawn("gradient", x.shape)
    found = {
        "unet_output": output,
        "pred_xstart": x0,
        "log_variance": log_variance,
        "guided_mean": guided_mean,
    }
    for key, tensor in found.items():
        torch.testing.assert_close(tensor.flatten(), torch.tensor(TINY[key]), atol=1e-4, rtol=0)


def test_the_full_unet_takes_exactly_the_checkpoints_tensors():
    with torch.device("meta"):
        shapes = {key: list(tensor.shape) for key, tensor in AdmUNet(Adm()).state_dict().items()}
    assert shapes == IMAGENET["shapes"]


@pytest.mark.parametrize("variance", ["fixed_small", "fixed_large"])
def test_a_fixed_variance_steps_as_diffusers_does(variance):
    theirs = diffusers.DDPMScheduler(variance_type=variance, clip_sample=False)
    timesteps, coefficients = Schedule(theirs.betas, variance).respaced(50)
    theirs.set_timesteps(timesteps=timesteps.flip(0).tolist())
    x, prediction = torch.randn(2, 1, 3, 4, 4)
    for index in (0, 20):
        ours = Coefficients(*coefficients[index])
        _, mean, log_variance = ours.posterior(x, prediction)
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        expected = theirs.step(prediction, timesteps[index], x, torch.Generator().manual_seed(0)).prev_sample
        torch.testing.assert_close(
            mean + ours.adds_noise * (log_variance / 2).exp() * noise, expected, atol=1e-3, rtol=0
        )


@given(seed=st.integers(0, 999), size=st.integers(2, 40), smallest=st.integers(2, 32))
def test_cutouts_are_antialiased_crops(seed, size, smallest):
    generator = torch.Generator().manual_seed(seed)
    picture, boxes = torch.rand(1, 3, 32, 32, generator=generator), draw_boxes(3, 32, smallest, 1, generator)
    for cutout, (top, left, side) in zip(cut(picture, boxes, size), boxes.tolist(), strict=True):
        crop = picture[..., top : top + side, left : left + side]
        assert crop.shape[2:] == (side, side) and side >= smallest
        torch.testing.assert_close(cutout, F.interpolate(crop, size, mode="bilinear", antialias=True)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"prompts": "one", "steps": 250},
        {"prompts": ["one", "two"], "steps": 50, "guidance_scale": 30, "tv_scale": 0, "range_scale": 0},
        {"prompts": ["one", "two", "three"], "weights": [2, 1, -1], "cutout_power": 0.5, "steps": 50},
        {"prompts": ["one", "two", "three", "four"], "steps": 50},
    ],
)
def test_one_package_serves_any_steps_scales_and_prompts(built, options):
    sampler = aotpress.from_config("tiny-guided")
    report = aotpress.load(sampler, built("tiny-guided")[0], strict=True)

    def compare(step, inputs, output):
        if report.compiled_calls % (options["steps"] // 10) > 1:  # ten pairs of steps, from first to last
            return
        with forwards_replaced({step: None}):
            for actual, expected in zip(output, step.forward(*inputs), strict=True):
                assert (actual - expected).norm() < 1e-3 * expected.norm()

    sampler.step.register_forward_hook(compare)
    assert sampler(**{"tv_scale": 0.003, "range_scale": 0.001} | options).size == (16, 16)
    assert report.compiled_calls == options["steps"]


def test_a_run_that_diverges_is_an_error_and_not_a_black_picture():
    with pytest.raises(aotpress.ConfigError, match="diverged"):
        aotpress.from_config("tiny-guided")("one", steps=50, tv_scale=1e4)


def test_a_sample_with_its_own_prompt_leaves_the_examples_weights_out():
    def picture(more):
        config = parse_config(f"extends = 'tiny-guided'\nexamples = [{{ steps = 2, {more} }}]", "mine")
        workload = sources.prepare(config, Log("mine", print)).load(toys.DEVICE)
        return workload.sample(1, "Gulls").frames[0]

    assert picture("prompts = ['Sun', 'Fog'], weights = [1, -2]") == picture("prompts = ['Gulls']")


def test_an_unused_slot_adds_exactly_nothing():
    sampler = aotpress.from_config("tiny-guided")
    with torch.inference_mode():
        alone = next(sampler.trajectory(["one"], start=0.5))
        padded = next(sampler.trajectory(["one", "two"], weights=[1, 0], start=0.5))
        other = next(sampler.trajectory(["two"], start=0.5))
    torch.testing.assert_close(alone.gradient, padded.gradient, atol=1e-3, rtol=1e-4)
    assert not torch.allclose(alone.gradient, other.gradient, atol=1e-1)


def test_a_checkpoint_on_disk_loads_and_runs_on_the_same_package(built, tmp_path):
    for part in read_config("tiny-guided").random.values():
        make(part, torch.float32, "cpu").save_pretrained(tmp_path / "clip")
    unet = aotpress.from_config("tiny-guided").step.unet
    torch.save(unet.state_dict(), tmp_path / "unet.pt")
    text = "extends = 'tiny-guided'\nmodel = '.'\n[guided]\nbackbone = './clip'\nadm = { file = 'unet.pt' }"
    (tmp_path / "mine.toml").write_text(text)

    sampler = aotpress.from_config(tmp_path / "mine.toml")
    torch.testing.assert_close(sampler.step.unet.state_dict(), unet.state_dict())
    report = aotpress.load(sampler, built("tiny-guided")[0], strict=True)
    sampler("a prompt", steps=3, tv_scale=0, range_scale=0)
    assert report.compiled_calls == 3

    torch.save(unet, tmp_path / "unet.pt")
    with pytest.raises(aotpress.SetupError, match="not a plain state dict"):
        aotpress.from_config(tmp_path / "mine.toml")


@pytest.mark.real_weights
def test_guidance_moves_real_pictures_towards_the_prompt(tmp_path):
    assert (
        printed_json(cli("build", "guided-cifar10", "--to", tmp_path, "--json"))[0]["status"] == "published"
    )
    (manifest,) = tmp_path.glob("*/*/manifest.json")
    assert (json.loads(manifest.read_text())["samples"]["psnr"] or 99) > 35

    sampler, prompt = aotpress.from_config("guided-cifar10"), "a photo of a red car"
    aotpress.load(sampler, tmp_path, strict=True)

    def score(seed, scale):
        *_, last = sampler.trajectory(prompt, steps=25, guidance_scale=scale, tv_scale=0, seed=seed)
        whole = F.interpolate((last.sample.clamp(-1, 1) + 1) / 2, sampler.step.encoder.size, mode="bilinear")
        return float(F.cosine_similarity(sampler.step.encoder(whole), sampler.text([prompt])))

    scores = [(score(seed, 0), score(seed, 100)) for seed in range(3)]
    print("unguided and guided:", scores)
    assert all(unguided < guided for unguided, guided in scores)
