"""A small transformer of Wan's class that draws clips of 64 px. It works on pixels, and has no VAE."""

import os
from pathlib import Path

import torch
from diffusers import ConfigMixin, ModelMixin, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.configuration_utils import register_to_config

from aotpress.sources.random_weights import make

ARCHITECTURE = {"num_layers": 6, "num_attention_heads": 4, "ffn_dim": 2048, "text_dim": 64}
WEIGHTS = "TOY_WEIGHTS"
"""The variable that names the folder of the trained transformer."""


class Pixels(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(
        self,
        z_dim: int = 3,
        scale_factor_temporal: int = 2,
        scale_factor_spatial: int = 1,
        latents_mean: tuple[float, ...] = (0, 0, 0),
        latents_std: tuple[float, ...] = (0.5, 0.5, 0.5),
    ) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def decode(self, latents: torch.Tensor, return_dict: bool = False) -> tuple[torch.Tensor]:
        return (latents * self.gain,)


def pipeline(transformer: WanTransformer3DModel) -> WanPipeline:
    """The text encoder is random, and only tells the prompts apart."""
    encoder = {"class": "UMT5EncoderModel", "vocab_size": 258, "d_model": 64, "d_ff": 64, "num_layers": 1}
    return WanPipeline(
        transformer=transformer,
        vae=Pixels(),
        text_encoder=make(encoder, torch.bfloat16, "cpu"),
        tokenizer=make({"class": "ByteTokenizer"}, torch.bfloat16, "cpu"),
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )


def untrained() -> WanPipeline:
    torch.manual_seed(0)
    return pipeline(WanTransformer3DModel(in_channels=3, out_channels=3, **ARCHITECTURE))


def trained() -> WanPipeline:
    return pipeline(WanTransformer3DModel.from_pretrained(Path(os.environ[WEIGHTS]), dtype=torch.bfloat16))
