"""LoRAs as people download them, and a pipeline beside its eager twin."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import aotpress
from aotpress.lora.layers import base_of

CALLS = {
    "tiny-fibo2": {"prompt": "A copper kettle", "height": 32, "width": 32},
    "tiny-flux": {"prompt": "A lighthouse", "height": 32, "width": 32, "max_sequence_length": 16},
    "tiny-qwen": {"prompt": "A bakery window", "height": 64, "width": 64},
    "tiny-wan": {
        **{"prompt": "Clouds", "image": Image.linear_gradient("L").convert("RGB")},
        **{"height": 32, "width": 48, "num_frames": 5, "max_sequence_length": 24},
    },
}


def linear_layers(denoiser):
    """Those of its blocks, by the paths that they have without a LoRA."""
    return {
        f"{path}.{name}": base_of(layer)
        for path, block in denoiser.named_modules()
        if type(block).__name__ in denoiser._repeated_blocks
        for name, layer in block.named_modules()
        if isinstance(base_of(layer), nn.Linear) and "lora_" not in name and "base_layer" not in name
    }


def state_dict(denoiser, seed, ranks=(4,), every=1, biases=False):
    """A LoRA on every `every`th layer, which take the `ranks` in turn."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for index, (path, layer) in enumerate(list(linear_layers(denoiser).items())[seed % every :: every]):
        (outputs, inputs), rank = layer.weight.shape, ranks[index % len(ranks)]
        for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = torch.randn(shape, generator=generator)
            tensors[f"transformer.{path}.lora_{part}.weight"] = 0.5 * values / shape[1] ** 0.5
        if biases:
            tensors[f"transformer.{path}.lora_B.bias"] = 0.3 * torch.randn(outputs, generator=generator)
    return tensors


def saved(tensors, file):
    save_file(tensors, file)
    return file


class Twins:
    """Two equal pipelines, of which the first is for `aotpress.load`."""

    def __init__(self, name):
        self.name = name
        self.ours, self.eager = self.both = [aotpress.from_config(name) for _ in range(2)]
        for pipe in self.both:
            pipe.set_progress_bar_config(disable=True)

    def do(self, action):
        for pipe in self.both:
            action(pipe)

    def load_lora(self, name, seed=0, **how):
        tensors = state_dict(self.eager.transformer, seed, **how)
        self.do(lambda pipe: pipe.load_lora_weights(dict(tensors), adapter_name=name))

    def compare(self, **changes):
        """The eager result, given that both agree, and how many calls ran compiled and eager."""
        report = aotpress.report(self.ours)
        before = report.compiled_calls, report.eager_calls
        actual, expected = (latents(pipe, CALLS[self.name] | changes) for pipe in self.both)
        np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())
        return expected, report.compiled_calls - before[0], report.eager_calls - before[1]

    def runs_compiled(self, **changes):
        result, compiled, eager = self.compare(**changes)
        assert compiled > eager == 0, aotpress.report(self.ours)
        return result


def latents(pipe, call):
    torch.manual_seed(0)
    return pipe(**{"num_inference_steps": 2, "output_type": "latent"} | call)[0].float().cpu().numpy()
