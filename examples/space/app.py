"""An inference Space. Its variables MODEL and AOTI_DATASET_REPO name the model and the packages."""

import os

import spaces  # before torch

# isort: split
import gradio as gr
import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

import aotpress

pipe = DiffusionPipeline.from_pretrained(os.environ["MODEL"], dtype=torch.bfloat16)
pipe.to("cuda" if torch.cuda.is_available() else "cpu")
report = aotpress.load(pipe, os.environ["AOTI_DATASET_REPO"])


@spaces.GPU
def generate(prompt: str, size: int) -> tuple[Image, str]:
    picture = pipe(prompt, height=size, width=size).images[0]
    return picture, f"{report.compiled_calls} compiled and {report.eager_calls} eager calls"


gr.Interface(generate, ["text", gr.Number(1024, precision=0)], ["image", "text"]).launch()
