"""`aotpress init`: from a Hub id alone to a package."""

import pytest
import torch

import aotpress
from aotpress.building import workflow
from aotpress.config import read_config
from aotpress.store import open_store
from fakes import real_models
from processes import SUPPORT


def test_the_package_serves_a_size_and_a_batch_that_nobody_typed(hub, call, tmp_path, monkeypatch):
    def latents():
        options = {"height": 8, "width": 24, "num_images_per_prompt": 3, "num_inference_steps": 1}
        return pipe("Snow", **options, generator=torch.Generator().manual_seed(0), output_type="latent")[0]

    monkeypatch.chdir(tmp_path)
    (pipe := aotpress.from_config(SUPPORT / "narrow-sd.toml")).save_pretrained("saved")
    hub.upload_folder("me/Tiny-SD", tmp_path / "saved")

    assert call("init", "https://huggingface.co/me/Tiny-SD")[:2] == (0, "tiny-sd.toml\n")
    assert not any(each.path.endswith(".safetensors") for each in hub.requests)
    assert "tiny-sd.toml exists" in call("init", "me/Tiny-SD")[2]
    (result,) = workflow.run([read_config("tiny-sd.toml")], open_store("./store"), print)
    assert (result.status, result.error) == ("published", None)

    expected, report = latents(), aotpress.load(pipe, "./store", strict=True)
    assert (latents() - expected).float().norm() < 0.02 * expected.float().norm()  # in bfloat16
    assert report.compiled_calls == 1


@pytest.mark.parametrize(
    ("name", "size", "first", "heights"),
    [
        ("flux-kontext", "large", {"height": 1024, "image": {"drawing": [1024, 1024]}}, {512, 1024, 1536}),
        ("wan22-i2v", "xlarge", {"height": 480, "width": 832, "num_frames": 81}, {256, 480}),
        ("ddpm-cifar10", "large", {"num_inference_steps": 50}, {None}),
    ],
)
def test_the_examples_follow_the_pipeline(hub, call, tmp_path, monkeypatch, name, size, first, heights):
    monkeypatch.chdir(tmp_path)
    real_models.put_on(hub, shipped := read_config(name))
    config = read_config(call("init", shipped.model, "--prompt", 'A "fox"\n')[1].strip())
    assert (config.model, config.gpu.size) == (shipped.model, size)
    assert first.items() <= config.examples[0].items()
    assert config.examples[0].get("prompt", 'A "fox"') == 'A "fox"'
    assert {each.get("height") for each in config.examples} == heights
