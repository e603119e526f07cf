"""The shipped families, through their tiny configs."""

import json

import imageio
import numpy as np
import pytest
import torch
from diffusers.models.transformers.transformer_bria_fibo2 import BriaFibo2Attention

import aotpress
from aotpress.building import workflow
from aotpress.building.state import state_of
from aotpress.config import read_config
from aotpress.environment import detect
from aotpress.sources.arguments import arguments
from aotpress.sources.samples import drawing
from aotpress.store import open_store
from processes import SMALL_WAN, SUPPORT, printed_json, python

WAN_CHANGES = {"height": 48, "num_frames": 17, "max_sequence_length": 31}


def build(folder, text):
    (folder / "mine.toml").write_text(text)
    config, store = read_config(folder / "mine.toml"), open_store(folder / "store")
    (result,) = workflow.run([config], store, print)
    assert result.status == "published", result.error
    return result, state_of(config.build_key(), store.listing(), detect())


def latents(pipe, **call):
    return pipe(
        **call, num_inference_steps=2, output_type="latent", generator=torch.Generator().manual_seed(0)
    )[0]


@pytest.mark.parametrize(
    ("name", "changes", "graphs", "modules"),
    [
        pytest.param(SMALL_WAN, WAN_CHANGES, 5, 7, id="small wan"),
        pytest.param("tiny-wan", WAN_CHANGES | {"width": 32}, 8, 8, marks=pytest.mark.models),
        ("tiny-guided", {"steps": 10}, 1, 1),
        pytest.param(
            "tiny-qwen",
            {"width": 96, "prompt": ["A", "A longer one"], "negative_prompt": [" ", "blur"]},
            2,
            2,
            marks=pytest.mark.models,
        ),
        pytest.param("tiny-fibo2", {"width": 48, "prompt": "Another length"}, 5, 6, marks=pytest.mark.models),
    ],
)
def test_other_weights_at_another_size_match_eager_in_a_fresh_process(built, name, changes, graphs, modules):
    store, package = built(name)
    trip = printed_json(python(SUPPORT / "round_trip.py", name, store, json.dumps(changes), HF_HUB_OFFLINE=1))
    assert (len(package.graphs), len(trip["patched"]), trip["eager_calls"]) == (graphs, modules, 0)
    assert trip["compiled_calls"] > 0
    assert trip["maxdiff"] <= 1 < trip["contrast"]


@pytest.mark.models
def test_qwens_package_also_serves_the_edit_pipeline(built, tmp_path):
    edit = read_config("qwen-image-edit").text
    processor = edit[edit.index("[random.processor]") :]
    (tmp_path / "edit.toml").write_text(
        f"extends = 'tiny-qwen'\npipeline = 'QwenImageEditPlusPipeline'\n{processor}"
    )
    pipe, call = aotpress.from_config(tmp_path / "edit.toml"), {"prompt": "Snow", "height": 64, "width": 64}
    expected = latents(pipe, image=[drawing(64, 64)], **call)
    report = aotpress.load(pipe, built("tiny-qwen")[0], strict=True)
    torch.testing.assert_close(latents(pipe, image=[drawing(64, 64)], **call), expected)
    assert report.compiled_calls == 4


@pytest.mark.models
def test_a_whole_qwen_from_a_saved_folder_is_guarded_to_the_sizes_it_saw(tmp_path):
    pipe = aotpress.from_config("tiny-qwen")
    pipe.save_pretrained(tmp_path / "saved")
    text = """model = './saved'
    dtype = 'float32'
    targets = ['transformer']
    lora = false
    examples = [{ prompt = 'a', height = 64, width = 96, num_inference_steps = 2 }]"""
    assert build(tmp_path, text)[0].manifest.weights == "real"

    calls = [{"prompt": "b", "height": height, "width": width} for height, width in ((64, 96), (96, 64))]
    expected = [latents(pipe, **call) for call in calls]
    report = aotpress.load(pipe, tmp_path / "store")
    torch.testing.assert_close([latents(pipe, **call) for call in calls], expected)
    assert (report.patched, report.compiled_calls, report.eager_calls) == (["transformer"], 2, 2)
    assert "`img_shapes.0.0.1` is 6, built for 4" in report.reasons[0]


def test_loading_wan_quantises_what_the_manifest_names(built):
    store, package = built(SMALL_WAN)
    pipe = aotpress.from_config("tiny-wan")
    aotpress.load(pipe, store, strict=True)
    for expert in (pipe.transformer, pipe.transformer_2):
        kinds = [type(block.attn1.to_q.weight).__name__ for block in expert.blocks]
        assert kinds == ["Parameter", "QuantizedWeight", "QuantizedWeight"]
    assert pipe.text_encoder.encoder.block[0].layer[0].SelfAttention.q.weight.scheme.label == "int8"
    plain, quantized = package.graphs[:2]
    assert plain.quantization_error is None
    assert 1e-4 < quantized.quantization_error < 0.05
    assert len(imageio.mimread(store / package.folder / "samples" / package.samples.aoti)) == 9


def test_one_expert_alone_is_quantised_and_served_too(built):
    expert = aotpress.from_config("tiny-wan").transformer_2
    assert aotpress.load(expert, built(SMALL_WAN)[0], strict=True).patched == [
        "blocks.0",
        "blocks.1",
        "blocks.2",
    ]
    assert type(expert.blocks[2].ffn.net[2].weight).__name__ == "QuantizedWeight"


def test_a_videos_frames_are_aligned_and_its_picture_is_padded():
    config = read_config("wan22-i2v")
    call = arguments(config.examples[0], config, "cpu", frame_step=4)
    picture = np.asarray(call["image"])
    assert (call["num_frames"], picture.shape) == (77, (480, 784, 3))
    assert not picture[:, :72].any()
    assert (picture[:, 72:712] == np.asarray(drawing(640, 480))).all()


@pytest.mark.models
def test_a_block_that_does_not_compile_whole_is_compiled_in_parts(tmp_path, monkeypatch):
    original = BriaFibo2Attention.forward

    def branching(self, x, encoder_hidden_states=None, **rest):
        if encoder_hidden_states is not None and x.isnan().any():
            raise ValueError
        return original(self, x, encoder_hidden_states, **rest)

    monkeypatch.setattr(BriaFibo2Attention, "forward", branching)
    result, found = build(
        tmp_path, "extends = 'tiny-fibo2'\ntargets = ['transformer.layers.*']\nlora = false"
    )
    block, attention = result.manifest.splits
    assert "transformer.layers.1: it branches on a tensor's values, at test_families.py" in block
    assert attention in (tmp_path / "store" / result.manifest.folder / "build.log").read_text()
    assert (found.status, result.error) == ("published", None)

    pipe, call = aotpress.from_config("tiny-fibo2"), {"prompt": "A", "height": 32, "width": 32}
    expected = latents(pipe, **call)
    report = aotpress.load(pipe, tmp_path / "store", strict=True)
    assert [path for path in report.patched if path[-1].isdigit()] == [
        "transformer.layers.0",
        "transformer.layers.2",
    ]
    assert {"transformer.layers.1.attention", "transformer.layers.1.feed_forward"} < set(report.patched)
    torch.testing.assert_close(latents(pipe, **call), expected)
    assert report.compiled_calls > report.eager_calls == len(report.reasons) == 0
