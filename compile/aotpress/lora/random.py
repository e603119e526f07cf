"""Random LoRAs in peft's own layers, for the gate and the benchmark."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..precision import schemes
from .layers import lora_slots


def add_random_loras(
    module: nn.Module, adapters: Mapping[str, tuple[int, Sequence[str]]], strength: float
) -> None:
    """`adapters` has the rank and the layers of each. They become the active ones."""
    import peft

    trained = [each for each in module.parameters() if each.requires_grad]
    adapters = {name: each for name, each in adapters.items() if each[0]}
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # about a second adapter, and about merging into quantised weights
        for name, (rank, paths) in adapters.items():
            config = peft.LoraConfig(
                r=rank, lora_alpha=rank / 2, target_modules="|".join(map(re.escape, paths))
            )
            peft.inject_adapter_in_model(config, module, name)
    for each in trained:  # peft has frozen them
        each.requires_grad_()
    for seed, (children, key) in enumerate(lora_slots(module)):
        layer = children[key]
        layer.set_adapter(list(adapters))
        weight = schemes.reference(layer.weight) if schemes.is_quantized(layer.weight) else layer.weight
        spread, generator = weight.detach().float().square().mean().sqrt(), torch.Generator(weight.device)
        generator.manual_seed(seed)
        for name in (each for each in adapters if each in layer.lora_A):
            down, up = (each[name].weight.requires_grad_(False) for each in (layer.lora_A, layer.lora_B))
            down.normal_(0, down.shape[1] ** -0.5, generator=generator)
            up.normal_(0, (down.shape[1] / len(down)) ** 0.5, generator=generator)
            up.mul_(spread * strength / layer.scaling[name])
