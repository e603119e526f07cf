"""`set_loras`: another set of LoRAs for each request, without peft's layers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import nn

from ..core.modules.components import components
from ..errors import LoraError
from .files import Lora, file_of, layers_of, read
from .hooks import set_hooks
from .layers import Adapter


def set_loras(pipe: Any, loras: Mapping[Any, float]) -> None:
    """Make `pipe` run with these LoRAs, each at its scale, in place of those of an earlier call.

    A key is a repo, a link, a file, or what `prepare_lora` returned. A LoraError changes nothing.
    """
    if not isinstance(loras, Mapping):
        raise LoraError(f"Expected a dict, not a {type(loras).__name__}", 'Write it as {"owner/ink": 0.8}.')
    layers, adapters = layers_of(pipe), defaultdict[nn.Module, list[Adapter]](list)
    for source, scale in loras.items():
        lora = source if isinstance(source, Lora) else Lora(str(source))
        if not (isinstance(scale, Real) and math.isfinite(scale)):
            raise LoraError(f"The scale of {lora.source} is {scale!r}", "Give a number, such as 0.8.")
        file = file_of(pipe, layers, lora)
        for path, adapter in read(file, pipe._execution_device, float(scale)) if scale else ():
            adapters[layers[path]].append(adapter)
    for component in components(pipe).values():
        set_hooks(component, adapters)
