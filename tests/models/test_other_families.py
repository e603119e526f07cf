"""Families that no config names, and that the engine knows nothing about."""

import inspect

import diffusers
import pytest
import torch

import aotpress
from aotpress.building import workflow
from aotpress.config import read_config
from aotpress.core import accuracy
from aotpress.core.calls.call import Call
from aotpress.sources.random_weights import random_module
from aotpress.store import open_store
from processes import SUPPORT
from toys import DEVICE

pytestmark = pytest.mark.models

STABLE_DIFFUSION = f"""
extends = "{SUPPORT / "narrow-sd.toml"}"
dtype = "float32"
examples = [
    {{ prompt = "a", height = 16, width = 16, num_inference_steps = 2 }},
    {{ prompt = "a", height = 48, width = 48 }},
]

[random.unet]
block_out_channels = [32, 32]
down_block_types = ["DownBlock2D", "CrossAttnDownBlock2D"]
up_block_types = ["CrossAttnUpBlock2D", "UpBlock2D"]
"""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def test_stable_diffusion_from_a_toml_file(tmp_path):
    (file := tmp_path / "sd.toml").write_text(STABLE_DIFFUSION)
    (result,) = workflow.run([read_config(file)], open_store(tmp_path / "store"), print)
    assert (result.status, result.error) == ("published", None)

    def picture():
        generator = torch.Generator().manual_seed(0)
        return pipe(
            "b", height=24, width=32, num_inference_steps=2, generator=generator, output_type="pt"
        ).images

    pipe = aotpress.from_config(file)
    expected = picture()
    report = aotpress.load(pipe, tmp_path / "store", strict=True)
    torch.testing.assert_close(picture(), expected, atol=1e-3, rtol=0)
    assert report.compiled_calls == 8


def test_sd3_whose_last_block_differs_with_an_axis_whose_dependent_dims_are_found(tmp_path):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    model = random_module(
        lambda: diffusers.SD3Transformer2DModel(num_layers=3, **sizes), torch.float32, DEVICE
    )

    def call(batch, side):
        return randn(batch, 16, side, side), randn(batch, 5, 4096), randn(batch, 2048), randn(batch)

    examples = [lambda: model(*call(2, 4)), lambda: model(*call(2, 12))]
    axes = {"batch": {"dims": ["hidden_states[0]"], "range": [1, 4]}}
    result = aotpress.publish(
        model, examples, name="sd3", to=tmp_path, targets=["transformer_blocks.*"], axes=axes, lora=False
    )
    assert [len(graph.modules) for graph in result.manifest.graphs] == [2, 1]

    with torch.no_grad():
        expected = model(*(between := call(3, 8))).sample
        report = aotpress.load(model, tmp_path, strict=True)
        torch.testing.assert_close(model(*between).sample, expected)
    assert report.compiled_calls == 3


def test_dit_as_a_whole_which_returns_a_dataclass(tmp_path):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "sample_size": 8}
    model = random_module(
        lambda: diffusers.DiTTransformer2DModel(num_layers=1, **sizes), torch.float32, DEVICE
    )

    def call():
        return randn(1, 4, 8, 8), *torch.randint(1000, (2, 1), device=DEVICE)

    aotpress.publish(model, [lambda: model(*call())], name="dit", to=tmp_path, targets=[""], lora=False)
    with torch.no_grad():
        expected = model(*(fresh := call()))
        precise = accuracy._float64_run(model, Call.bind(inspect.signature(model.forward), fresh, {}))
        report = aotpress.load(model, tmp_path, strict=True)
        actual = model(*fresh)
    assert (report.patched, report.compiled_calls, type(actual)) == ([""], 1, type(expected))
    # One rounding of the sinusoid's argument, which is up to 1000, moves eager by more than 1e-5.
    error, eager_error = ((each.sample - precise["output.sample"]).abs().max() for each in (actual, expected))
    print(error, eager_error)
    assert error <= 2 * eager_error < 1e-4


def test_cogvideox_which_does_not_trace_as_a_whole_gets_its_blocks_compiled(tmp_path):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "text_embed_dim": 8, "max_text_seq_length": 4}
    model = random_module(
        lambda: diffusers.CogVideoXTransformer3DModel(num_layers=2, **sizes), torch.float32, DEVICE
    )

    def call(side):
        return randn(1, 2, 16, side, side), randn(1, 4, 8), randn(1)

    examples = [lambda: model(*call(4)), lambda: model(*call(12))]
    assert aotpress.publish(model, examples, name="cog", to=tmp_path, lora=False).error is None
    with torch.no_grad():
        expected = model(*(between := call(8))).sample
        report = aotpress.load(model, tmp_path, strict=True)
        torch.testing.assert_close(model(*between).sample, expected)
    assert report.patched == ["transformer_blocks.0", "transformer_blocks.1"]
