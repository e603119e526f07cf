"""What is compiled by default, and what a build goes on with where the guard cannot serve all of it."""

import pytest
import torch
from torch import nn

import aotpress
import toys
from aotpress.compiler.capture.targets import targets_of
from aotpress.config import read_config, validated
from aotpress.sources.random_weights import make
from subjects import sweep


@pytest.mark.parametrize(
    ("name", "settings", "targets"),
    [
        ("SanaTransformer2DModel", {}, ["transformer_blocks.0", "transformer_blocks.1"]),
        ("HunyuanDiT2DModel", {}, [f"blocks.{index}" for index in range(4)]),
        (
            "SanaTransformer2DModel",
            {"axes": {"height": {"dims": ["hidden_states[2]"], "range": [4, 8]}}},
            [""],
        ),
    ],
)
def test_a_transformer_that_declares_no_blocks_has_them_found(name, settings, targets):
    assert list(targets_of(sweep.made(name)[0], validated({"name": "a"} | settings, ""))) == targets


def test_a_unet_that_declares_no_blocks_stays_whole():
    unet = make({"class": "UNet2DModel"}, torch.float32, "meta")
    assert list(targets_of(unet, read_config("ddpm-cifar10"))) == [""]


class Inspecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(toys.WIDTH, toys.WIDTH)

    def forward(self, x):
        return self.linear(x).sin() if isinstance(self.linear, nn.Linear) else x


def test_a_lora_form_that_cannot_be_served_costs_only_itself(tmp_path, caplog):
    model, x = Inspecting().to(toys.DEVICE), toys.inputs()[0]
    result = aotpress.publish(model, [lambda: model(x)], name="a", to=tmp_path, lora=True)
    assert (result.error, result.manifest.graphs[0].lora_sha256) == (None, None)
    assert "will run eager with a LoRA" in caplog.text
    assert [each.name for each in tmp_path.rglob("*.pt2")] == ["Inspecting.pt2"]


class Comparing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(toys.WIDTH, toys.WIDTH), nn.LayerNorm(toys.WIDTH))

    def forward(self, x, context):
        return self.inner(x) + (context if context is x else context.sin())


def test_a_target_that_the_guard_cannot_serve_is_compiled_in_parts(tmp_path):
    model, x = Comparing().to(toys.DEVICE), toys.inputs()[0]
    package = aotpress.publish(model, [lambda: model(x, x)], name="a", to=tmp_path).manifest
    assert [graph.modules for graph in package.graphs] == [("inner",)]
    assert "is an object that its code compares it with, at test_targets.py" in package.splits[0]
