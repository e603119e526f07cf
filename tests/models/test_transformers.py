"""Recent diffusers transformers, narrow, at a size between their examples. `make test-models` runs these."""

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_flux2 as flux2
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

import aotpress
from aotpress.sources.random_weights import random_module
from toys import DEVICE

pytestmark = pytest.mark.models
HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


def made(cls, **sizes):
    return random_module(lambda: getattr(diffusers, cls)(**sizes), torch.float32, DEVICE)


def hunyuan_video():
    model = made(
        "HunyuanVideoTransformer3DModel",
        **HEADS,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_single_layers=1,
        **{
            "num_refiner_layers": 1,
            "text_embed_dim": 8,
            "pooled_projection_dim": 8,
            "rope_axes_dim": (4, 6, 6),
        },
    )

    def run(side, text):
        mask = (torch.arange(text, device=DEVICE) < text - 1).long()[None]
        latents = randn(1, 4, 2, side, side)
        return model(latents, tensor(5), randn(1, text, 8), mask, randn(1, 8), tensor(6.0)).sample

    return model, run


def helios():
    model = made(
        "HeliosTransformer3DModel",
        **HEADS,
        **{
            "in_channels": 4,
            "out_channels": 4,
            "num_layers": 1,
            "text_dim": 8,
            "freq_dim": 16,
            "ffn_dim": 32,
        },
        rope_dim=(4, 6, 6),
    )

    def run(side, text):
        side *= 2
        history = {}
        for name, first, frames in (("long", 0, 4), ("mid", 4, 2), ("short", 6, 2)):
            history[f"latents_history_{name}"] = randn(1, 4, frames, side, side)
            history[f"indices_latents_history_{name}"] = torch.arange(first, first + frames)[None]
        indices = torch.arange(8, 10)[None]
        latents = randn(1, 4, 2, side, side)
        return model(latents, tensor(5), randn(1, text, 8), indices_hidden_states=indices, **history).sample

    return model, run


def qwen_image_21():
    model = made(
        "QwenImage21Transformer2DModel",
        **HEADS,
        **{
            "in_channels": 4,
            "out_channels": 4,
            "num_layers": 2,
            "context_in_dim": 8,
            "axes_dims_rope": (4, 6, 6),
        },
    )

    def run(side, text):
        cache, prompt = QwenImage21KVCache(2), randn(1, text, 8)
        is_image = (torch.arange(text + side * side // 4, device=DEVICE) >= text)[None]

        def step(mode):
            inputs = (randn(1, side * side, 4), prompt, tensor(0.5), [[(1, side, side)]], is_image)
            return model(*inputs, kv_cache=cache, kv_cache_mode=mode).sample

        return step("extract"), step("cached")

    return model, run


def flux_2():
    model = made(
        "Flux2Transformer2DModel",
        **HEADS,
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=8,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    model.transformer_blocks[0].attn.set_processor(flux2.Flux2KVAttnProcessor())
    model.single_transformer_blocks[0].attn.set_processor(flux2.Flux2KVParallelSelfAttnProcessor())

    def run(side, text):
        def step(tokens, **options):
            ids = (randn(count, 4).abs().round() for count in (tokens, text))
            return model(randn(1, tokens, 4), prompt, tensor(0.5), *ids, **options)

        prompt, reference = randn(1, text, 8), side + 2
        first = step(side * side + reference, kv_cache_mode="extract", num_ref_tokens=reference)
        return first.sample, step(side * side, kv_cache_mode="cached", kv_cache=first.kv_cache).sample

    return model, run


def easy_animate():
    model = made(
        "EasyAnimateTransformer3DModel",
        **HEADS,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        mmdit_layers=1,
        patch_size=2,
        text_embed_dim=8,
        time_embed_dim=8,
    )

    def run(side, text):
        return model(randn(1, 4, 2, side, side), tensor(5), encoder_hidden_states=randn(1, text, 8)).sample

    return model, run


def kandinsky_5():
    model = made(
        "Kandinsky5Transformer3DModel",
        in_visual_dim=4,
        out_visual_dim=4,
        in_text_dim=8,
        in_text_dim2=8,
        time_dim=8,
        **{
            "model_dim": 32,
            "ff_dim": 32,
            "num_text_blocks": 1,
            "num_visual_blocks": 1,
            "axes_dims": (4, 6, 6),
        },
        patch_size=(1, 2, 2),
    )

    def run(side, text):
        positions = [torch.arange(count, device=DEVICE) for count in (2, side // 2, side // 2, text)]
        inputs = (randn(1, 2, side, side, 4), randn(1, text, 8), tensor(5.0), randn(1, 8))
        return model(*inputs, positions[:3], positions[3]).sample

    return model, run


def hidream():
    model = made(
        "HiDreamImageTransformer2DModel",
        **HEADS,
        patch_size=2,
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        text_emb_dim=8,
        caption_channels=[8, 8],
        axes_dims_rope=(8, 4, 4),
        llama_layers=(0, 1),
    )

    def run(side, text):
        texts = (randn(1, text, 8), randn(2, 1, text, 8), randn(1, 8))
        return model(randn(1, 4, side, side), tensor(5), *texts).sample

    return model, run


# Kandinsky rounds q and k to bfloat16, so one float32 rounding before that can move a value by 2 ** -8.
@pytest.mark.parametrize(
    ("family", "tolerance"),
    [
        *((each, 1e-4) for each in (hunyuan_video, helios, qwen_image_21, flux_2, easy_animate, hidream)),
        (kandinsky_5, 1e-3),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_it_equals_eager_and_runs_compiled_between_its_examples(family, tolerance, tmp_path):
    def between():
        torch.manual_seed(7)
        with torch.no_grad():
            return run(8, 9)

    model, run = family()
    result = aotpress.publish(
        model, [lambda: run(4, 5), lambda: run(12, 13)], name="m", to=tmp_path, lora=False
    )
    expected, report = between(), aotpress.load(model, tmp_path, strict=True)
    print(result.manifest.coverage, report.patched, *result.manifest.splits, sep="\n")
    torch.testing.assert_close(between(), expected, atol=tolerance, rtol=0)
    assert (result.error, report.eager_calls) == (None, 0)
    assert report.compiled_calls >= len(report.patched) - 4 * (family is hidream) > 0  # experts may be idle
    if family is hidream:
        inside = {path.partition(".block.")[2] for path in report.patched}
        assert inside >= {"attn1", "ff_t", "ff_i.shared_experts", "ff_i.experts.0"}
        assert 0 < result.manifest.coverage < 1
