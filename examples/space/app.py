"""A LoRA gallery. Its variables MODEL, LORAS and AOTI_DATASET_REPO name the repos that it loads."""

import os
from collections.abc import Sequence

import spaces  # before torch

# isort: split
import gradio as gr
import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

import aotpress

pipe = DiffusionPipeline.from_pretrained(os.environ["MODEL"], dtype=torch.bfloat16)
pipe.to("cuda" if torch.cuda.is_available() else "cpu")
aotpress.load(pipe, os.environ["AOTI_DATASET_REPO"])

loras = os.environ.get("LORAS", "").replace(",", " ").split()
for repo in loras:
    aotpress.prepare_lora(pipe, repo)  # downloads and converts it now, outside a visitor's GPU time


def duration(prompt: str, size: int, styles: Sequence[str], scale: float, seed: int) -> float:
    """A short one gets the GPU sooner. A new worker also reads the weights."""
    expected = aotpress.estimate(pipe, prompt, height=size, width=size)
    return 60 if expected.seconds is None else 30 + len(styles) + 1.5 * expected.seconds


@spaces.GPU(duration=duration)
def generate(prompt: str, size: int, styles: Sequence[str], scale: float, seed: int) -> tuple[Image, str]:
    aotpress.set_loras(pipe, dict.fromkeys(styles, scale))
    picture = pipe(prompt, height=size, width=size, generator=torch.Generator().manual_seed(seed)).images[0]
    return picture, str(aotpress.report(pipe))


inputs = [
    gr.Textbox(label="Prompt"),
    gr.Slider(32, 2048, 1024, step=16, label="Size"),
    gr.CheckboxGroup(loras, value=[], label="LoRAs"),
    gr.Slider(0, 2, 1, label="LoRA scale"),
    gr.Number(0, precision=0, label="Seed"),
]
gr.Interface(generate, inputs, [gr.Image(label="Picture", format="png"), gr.Textbox(label="Report")]).launch()
