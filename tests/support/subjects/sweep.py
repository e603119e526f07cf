"""diffusers transformers that no config names, each with tiny settings and a call at any size."""

import inspect

import diffusers
import torch

from aotpress.sources.random_weights import random_module
from toys import DEVICE

_ONE_NUMBER = {
    2: "num_layers num_single_layers num_mmdit_layers num_single_dit_layers depth num_attention_heads "
    "num_heads num_cross_attention_heads num_kv_heads num_key_value_attention_heads",
    1: "num_refiner_layers",
    4: "in_channels out_channels io_channels audio_in_channels",
    8: "joint_attention_dim caption_channels text_embed_dim text_dim cap_feat_dim context_in_dim "
    "condition_dim pooled_projection_dim time_embed_dim text_in_dim",
    16: "attention_head_dim cross_attention_head_dim freq_dim sample_size",
    32: "cross_attention_dim caption_projection_dim hidden_size ffn_dim ffn_hidden_size ff_inner_dim",
}
TINY = {name: value for value, names in _ONE_NUMBER.items() for name in names.split()}
"""Each class takes those that it has a parameter for."""


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


def count(start, stop):
    return torch.arange(start, stop, device=DEVICE)


def common(side, text):
    sizes = tensor([64.0, 64.0])
    return {
        "hidden_states": randn(1, 4, side, side),
        "encoder_hidden_states": randn(1, text, 8),
        "encoder_attention_mask": (count(0, text) < text - 1).long()[None],
        "pooled_projections": randn(1, 8),
        "timestep": tensor(500.0),
        "img_ids": randn(side * side, 3).abs().round(),
        "txt_ids": randn(text, 3).abs().round(),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), sizes),
    }


def picture(side, text):
    return {}


def tokens(side, text):
    return {"hidden_states": randn(1, side * side, 4)}


def video(side, text):
    return {"hidden_states": randn(1, 4, 2, side, side)}


def audio(side, text):
    return {"hidden_states": randn(1, 4, side * side)}


def also(call, **more):
    """Each of `more` is a value, or a function of the two sizes."""
    return lambda *sizes: (
        call(*sizes) | {name: each(*sizes) if callable(each) else each for name, each in more.items()}
    )


def packed(side, text):
    counts = (text, side * side, side)
    ends = torch.tensor(counts).cumsum(0).tolist()
    tags = torch.cat(
        [torch.full((each,), tag, device=DEVICE) for tag, each in zip((1, 0, 2), counts, strict=True)]
    )
    return {
        "hidden_states": randn(1, side * side, 16),
        "audio_hidden_states": randn(1, side, 4),
        "timestep": tensor(0.5, 0.2),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": randn(ends[2], 3).abs().round(),
        **{
            "text_indices": count(0, ends[0]),
            "video_indices": count(*ends[:2]),
            "audio_indices": count(*ends[1:]),
        },
    }


ROPE = {"axes_dims_rope": (4, 6, 6)}
CLASSES = {
    "AllegroTransformer3DModel": ({"sample_height": 16, "sample_width": 16}, video),
    "AuraFlowTransformer2DModel": ({"pos_embed_max_size": 64}, picture),
    "BriaFiboTransformer2DModel": (
        ROPE | {"text_encoder_dim": 8},
        also(tokens, text_encoder_layers=lambda _, text: list(randn(4, 1, text, 8))),
    ),
    "BriaTransformer2DModel": (ROPE, tokens),
    "ChromaTransformer2DModel": (
        ROPE | {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1},
        tokens,
    ),
    "ChronoEditTransformer3DModel": ({}, video),
    "CogVideoXTransformer3DModel": (
        {"use_rotary_positional_embeddings": True},
        also(video, hidden_states=lambda side, _: randn(1, 2, 4, side, side)),
    ),
    "CogView3PlusTransformer2DModel": ({}, picture),
    "CogView4Transformer2DModel": ({}, picture),
    "CosmosTransformer3DModel": ({"adaln_lora_dim": 4, "concat_padding_mask": False}, video),
    "DiTTransformer2DModel": ({}, also(picture, class_labels=lambda *_: tensor(3))),
    "ErnieImageTransformer2DModel": (
        {"rope_axes_dim": (4, 6, 6)},
        also(picture, text_bth=lambda _, text: randn(1, text, 8), text_lens=lambda _, text: tensor(text - 1)),
    ),
    "GlmImageTransformer2DModel": (
        {"prior_vq_quantizer_codebook_size": 8},
        also(
            picture,
            prior_token_id=lambda side, _: count(0, side * side // 4)[None] % 8,
            prior_token_drop=lambda *_: tensor(False),
        ),
    ),
    "HunyuanDiT2DModel": (
        {"patch_size": 2, "num_layers": 4, "cross_attention_dim": 8, "cross_attention_dim_t5": 8}
        | {"text_len": 4, "text_len_t5": 4, "use_style_cond_and_image_meta_size": False},
        also(
            picture,
            **dict.fromkeys(("encoder_hidden_states", "encoder_hidden_states_t5"), lambda *_: randn(1, 4, 8)),
            **dict.fromkeys(
                ("text_embedding_mask", "text_embedding_mask_t5"), lambda *_: tensor([1, 1, 1, 0])
            ),
        ),
    ),
    "HunyuanImageTransformer2DModel": ({"rope_axes_dim": (8, 8)}, picture),
    "LTXVideoTransformer3DModel": (
        {},
        also(tokens, num_frames=1, height=lambda side, _: side, width=lambda side, _: side),
    ),
    "LatteTransformer3DModel": (
        {"patch_size": 2, "norm_type": "ada_norm_single", "video_length": 2, "num_embeds_ada_norm": 1000},
        also(video, encoder_attention_mask=None),
    ),
    "LongCatImageTransformer2DModel": (ROPE, tokens),
    "Lumina2Transformer2DModel": (
        {"axes_dim_rope": (4, 6, 6), "multiple_of": 8},
        also(picture, encoder_attention_mask=lambda _, text: (count(0, text) < text - 1)[None]),
    ),
    "MiniMaxH3Transformer3DModel": ({"time_embed_hidden_dim": 8, "rope_freq_dim": 2}, packed),
    "MiniMaxMusic3Transformer1DModel": (
        {"rotary_dim": 8, "fourier_embedding_dim": 8},
        also(audio, encoder_hidden_states=lambda side, _: randn(1, side * side, 8)),
    ),
    "MochiTransformer3DModel": ({"pooled_projection_dim": 16}, video),
    "OvisImageTransformer2DModel": (ROPE, tokens),
    "PRXTransformer2DModel": ({"axes_dim": [8, 8]}, picture),
    "PixArtTransformer2DModel": ({"use_additional_conditions": False}, picture),
    "SD3Transformer2DModel": (
        {"num_layers": 3, "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        picture,
    ),
    "SanaTransformer2DModel": ({}, picture),
    "SanaVideoTransformer3DModel": ({}, video),
    "SkyReelsV2Transformer3DModel": ({}, video),
    "StableAudioDiTModel": (
        {"cross_attention_input_dim": 8, "global_states_input_dim": 8, "time_proj_dim": 8},
        also(audio, global_hidden_states=lambda *_: randn(1, 1, 8), encoder_attention_mask=None),
    ),
}


def made(name):
    """The model, and a function that calls it with a picture's side and a text's length."""
    cls, (settings, call) = getattr(diffusers, name), CLASSES[name]
    model = random_module(lambda: cls(**_taken_by(cls.__init__, TINY) | settings), torch.float32, DEVICE)
    return model, lambda *sizes: model(
        **_taken_by(cls.forward, common(*sizes)) | call(*sizes), return_dict=False
    )


def _taken_by(function, values):
    return {name: each for name, each in values.items() if name in inspect.signature(function).parameters}
