"""The shipped configs that have no tiny twin, made narrow. `make test-models` runs these."""

import json

import pytest
import torch

from aotpress import sources
from aotpress.building import workflow
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import targets_of
from aotpress.compiler.quantize import quantized
from aotpress.config import parse_config, read_config
from aotpress.events import Log
from aotpress.sources.random_weights import make
from aotpress.store import open_store
from processes import SUPPORT, printed_json, python
from without_gpu import sm120

pytestmark = pytest.mark.models

VAE = "block_out_channels = [32, 32, 32, 32], layers_per_block = 1"
QWEN3 = "hidden_size = 32, intermediate_size = 32"
NARROW = {
    "flux-schnell": f"""
        examples = [{{ prompt = "a", height = 64, width = 64, max_sequence_length = 16, num_inference_steps = 2 }}]
        axes = {{ image_tokens = {{ range = [16, 128] }} }}
        [random]
        vae = {{ {VAE} }}
        text_encoder_2 = {{ d_model = 32 }}
        transformer = {{ num_layers = 1, num_single_layers = 1, num_attention_heads = 1, joint_attention_dim = 32 }}
    """,
    "qwen-image-edit-2511": """
        examples = [{ prompt = "a", image = [{ drawing = [64, 64] }], height = 64, width = 64, num_inference_steps = 2 }]
        axes = { image_tokens = { range = [256, 4200] }, text_tokens = { range = [2, 600] } }
        [random]
        vae = { base_dim = 4, num_res_blocks = 1 }
        transformer = { num_layers = 1, num_attention_heads = 1 }
    """,
    "z-image-turbo": f"""
        examples = [
            {{ prompt = "a", height = 64, width = 64, guidance_scale = 0.0, num_inference_steps = 2 }},
            {{ prompt = ["a", "{"b" * 40}"], height = 64, width = 64, guidance_scale = 0.0 }},
        ]
        axes = {{ tokens = {{ range = [32, 256] }} }}
        [random]
        vae = {{ {VAE} }}
        text_encoder = {{ {QWEN3} }}
        transformer = {{ dim = 384, n_heads = 3, n_kv_heads = 3, n_layers = 2, n_refiner_layers = 1, cap_feat_dim = 32 }}
    """,
    "flux2-klein": f"""
        examples = [
            {{ prompt = "a", height = 64, width = 64, max_sequence_length = 16, num_inference_steps = 2 }},
            {{ prompt = "a", height = 64, width = 64, max_sequence_length = 16, image = [{{ drawing = [64, 64] }}] }},
        ]
        axes = {{ image_tokens = {{ range = [16, 256] }}, text_tokens = {{ range = [8, 32] }} }}
        [random]
        vae = {{ {VAE} }}
        text_encoder = {{ {QWEN3} }}
        transformer = {{ num_layers = 1, num_single_layers = 1, num_attention_heads = 1, joint_attention_dim = 96 }}
    """,
    "qwen-image-2.1": """
        examples = [
            { prompt = "a longer one", height = 96, width = 96, num_inference_steps = 3 },
            { prompt = "a", height = 64, width = 64 },
        ]
        axes = { tokens = { range = [16, 256] }, cached_tokens = { range = [4, 96] }, prompt_tokens = { range = [4, 96] } }
        [random]
        vae = { base_dim = 4, decoder_base_dim = 4, num_res_blocks = 1 }
        text_encoder = { text_config = { hidden_size = 32 }, vision_config = { out_hidden_size = 32 } }
        transformer = { num_layers = 1, num_attention_heads = 1, context_in_dim = 32 }
    """,
    "wan22-t2v": """
        examples = [{ prompt = "a", height = 32, width = 32, num_frames = 5, num_inference_steps = 2 }]
        auxiliary = []
        quantize = {}
        axes = { video_tokens = { range = [4, 64] } }
        [random]
        vae = { base_dim = 4, num_res_blocks = 1 }
        text_encoder = { d_model = 32 }
        transformer = { num_layers = 1, num_attention_heads = 1, ffn_dim = 64, text_dim = 32 }
        transformer_2 = { num_layers = 1, num_attention_heads = 1, ffn_dim = 64, text_dim = 32 }
    """,
    "sdxl": f"""
        examples = [{{ prompt = "a", height = 64, width = 64, num_inference_steps = 2 }}]
        axes = {{ image_tokens = {{ range = [4, 64] }} }}
        [random]
        vae = {{ {VAE} }}
        unet = {{ block_out_channels = [32, 32, 64], attention_head_dim = [1, 1, 2], transformer_layers_per_block = 1 }}
    """,
    "ltx2": """
        axes = { video_tokens = { range = [4, 64] }, audio_tokens = { range = [4, 32] } }
        [[examples]]
        prompt = "a"
        height = 64
        width = 64
        num_frames = 9
        max_sequence_length = 128
        num_inference_steps = 2
        spatio_temporal_guidance_blocks = [1]
        [random]
        text_encoder = { text_config = { hidden_size = 32, num_attention_heads = 1, num_key_value_heads = 1 } }
        vae = { block_out_channels = [8, 16, 32, 64], decoder_block_out_channels = [16, 32, 64] }
        vocoder = { hidden_channels = 32 }
        [random.connectors]
        caption_channels = 32
        video_connector_num_attention_heads = 1
        video_connector_attention_head_dim = 32
        audio_connector_num_attention_heads = 1
        audio_connector_attention_head_dim = 32
        [random.transformer]
        num_layers = 2
        caption_channels = 32
        num_attention_heads = 2
        cross_attention_dim = 256
        audio_num_attention_heads = 2
        audio_cross_attention_dim = 128
    """,
}
OTHER_CALL = {
    "flux-schnell": {"width": 96, "num_images_per_prompt": 2},
    "qwen-image-edit-2511": {"width": 96, "prompt": "A longer one"},
    "z-image-turbo": {"width": 160, "prompt": ["A", "b" * 70, "c"]},
    "flux2-klein": {"width": 96, "num_images_per_prompt": 2, "image": [{"drawing": [96, 64]}] * 2},
    "qwen-image-2.1": {"width": 160, "prompt": "Of a third length, and longer"},
    "wan22-t2v": {"width": 48, "num_frames": 9},
    "sdxl": {"width": 96, "num_images_per_prompt": 2},
    "ltx2": {"width": 96, "num_frames": 17},
}


@pytest.mark.parametrize("name", NARROW)
def test_it_builds_with_loras_and_serves_another_call(name, tmp_path):
    (file := tmp_path / "narrow.toml").write_text(f"extends = '{name}'\ndtype = 'float32'\n{NARROW[name]}")
    (result,) = workflow.run([read_config(file).randomised()], open_store(tmp_path / "store"), print)
    assert (result.status, result.error, result.manifest.splits) == ("published", None, ())
    assert all(graph.lora_sha256 for graph in result.manifest.graphs)

    arguments = (file, tmp_path / "store", json.dumps(OTHER_CALL[name]), "random")
    trip = printed_json(python(SUPPORT / "round_trip.py", *arguments, HF_HUB_OFFLINE=1))
    assert trip["compiled_calls"] > trip["eager_calls"] == 0
    assert trip["maxdiff"] <= 1 < trip["contrast"]


@pytest.mark.parametrize(
    ("name", "matmuls"),
    {
        "qwen-image-edit-2511": {("transformer_blocks", 12)},
        "z-image-turbo": {("noise_refiner", 7), ("context_refiner", 0), ("layers", 7)},
        "flux2-klein": {("transformer_blocks", 12), ("single_transformer_blocks", 2)},
        "ltx2": {("transformer_blocks", 10)},
    }.items(),
)
def test_its_fp8_twin_exports_with_the_layers_that_it_names(name, matmuls, monkeypatch):
    config = parse_config(f"extends = '{name}-fp8'\n{NARROW[name]}", "narrow").randomised()
    workload = sources.prepare(config, Log("narrow", print)).load("cpu")
    groups = capture(targets_of(workload.model, config), workload.examples(seed=1)).groups.values()
    with quantized(workload.model, config, restore=False):
        found = set()
        for group in groups:
            traced = sm120.traced(monkeypatch, group, config)
            assert traced.signature().axes
            found |= {(path.split(".")[1], traced.matches.get("fp8_matmul", 0)) for path in group.paths}
    assert found == matmuls


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "flux-schnell": 11.9,
        "qwen-image-edit-2511": 20.4,
        "z-image-turbo": 6.2,
        "flux2-klein": 3.9,
        "qwen-image-2.1": 7.1,
        "wan22-t2v": 14.3,
        "sdxl": 2.6,
        "ltx2": 18.9,
    }.items(),
)
def test_the_random_denoiser_has_the_size_of_the_published_one(name, billions):
    parts = read_config(name).random
    denoiser = make(parts.get("transformer") or parts["unet"], torch.bfloat16, "meta")
    assert sum(map(torch.numel, denoiser.parameters())) / 1e9 == pytest.approx(billions, abs=0.06)
