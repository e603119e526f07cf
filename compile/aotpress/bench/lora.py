"""A random LoRA on the attention and MLP layers of a model's targets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ..lora.layers import base_of, lora_slots
from ..lora.random import add_random_loras
from ..precision.linear import LINEARS

_STRENGTH = 0.05


class RandomLora:
    def __init__(
        self, denoiser: nn.Module, targets: Iterable[nn.Module], step: Callable[[], object], rank: int
    ) -> None:
        """It goes on the linear layers that get tokens. The others, for modulation, get one row."""
        chosen: set[nn.Module] = set()

        def note(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
            if args[0].ndim > 2:
                chosen.add(layer)

        with ExitStack() as hooks:
            for layer in (each for target in targets for each in target.modules() if type(each) in LINEARS):
                hooks.enter_context(layer.register_forward_pre_hook(note))
            step()
        self._denoiser = denoiser
        self._layers = [path for path, each in denoiser.named_modules() if each in chosen]
        self._rank = rank
        self._loaded = 0
        self.switch()

    def switch(self) -> None:
        """Unload it, and load another under a new name."""
        for children, name in lora_slots(self._denoiser):
            children[name] = base_of(children[name])
        vars(self._denoiser).pop("peft_config", None)
        self._loaded += 1
        add_random_loras(self._denoiser, {f"style{self._loaded}": (self._rank, self._layers)}, _STRENGTH)

    def scalings(self) -> dict[Any, dict[str, Any]]:
        layers = (children[name] for children, name in lora_slots(self._denoiser))
        return {layer: layer.scaling for layer in layers}
