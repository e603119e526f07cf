"""The forward hooks through which `set_loras` applies LoRAs wherever no graph does.

A hook leaves the modules and the state dict as they are, so peft, offloading and saving never meet it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import LoraError
from ..precision.linear import LINEARS
from .layers import HOOK, Adapter

_UNSERVED = f"{HOOK}.eager"
"""The key on a layer whose LoRAs no graph takes. A trace sees the hook there."""
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


class LoraHook:
    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters

    def __call__(
        self, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any], result: Tensor
    ) -> Tensor:
        """In peft's order of operations."""
        x = args[0] if args else kwargs["input"]
        for down, up, scale, bias in (_moved(each, x.device, x.dtype) for each in self.adapters):
            if convolution := _CONVOLUTIONS.get(down.ndim):
                update = convolution(convolution(x, down, None, layer.stride, layer.padding), up, bias)
            else:
                update = F.linear(F.linear(x, down), up, bias)
            result = (result + update * scale).to(result.dtype)
        return result

    def on(self, device: torch.device | None) -> Sequence[Adapter]:
        """They follow the model to a device once a graph needs them there."""
        if device and self.adapters[0].down.device != device:
            self.adapters = [_moved(each, device, each.down.dtype) for each in self.adapters]
        return self.adapters


def set_hooks(component: nn.Module, adapters: Mapping[nn.Module, Sequence[Adapter]]) -> None:
    """Each layer of `component` gets these adapters, and loses those that it had."""
    has_any = False
    for layer in component.modules():
        key, found = HOOK if type(layer) in LINEARS else _UNSERVED, adapters.get(layer)
        _set(layer._forward_hooks, layer._forward_hooks_with_kwargs, key, found and LoraHook(found))
        has_any |= bool(found)
    _set(
        component._forward_pre_hooks,
        component._forward_pre_hooks_with_kwargs,
        HOOK,
        has_any and _refuse_scale,
    )


def has_loras(component: Any) -> bool:
    """From `set_loras`."""
    return HOOK in component._forward_pre_hooks


def _set(hooks: Any, with_kwargs: Any, key: str, hook: object) -> None:
    if hook:
        with_kwargs[key], hooks[key] = True, hook
        hooks.move_to_end(key, last=False)  # other hooks see the result with its LoRAs
    elif key in hooks:
        del hooks[key], with_kwargs[key]


def _refuse_scale(_: nn.Module, __: object, kwargs: dict[str, Any]) -> None:
    """diffusers passes a call's `scale` to peft's layers alone."""
    for name, value in kwargs.items():
        if name.endswith("attention_kwargs") and value and value.get("scale") not in (None, 1):
            raise LoraError(
                f"The `scale` in `{name}` does not reach the LoRAs of `set_loras`",
                "Drop it, and give each LoRA its scale there.",
            )


def _moved(adapter: Adapter, device: torch.device, dtype: torch.dtype) -> Adapter:
    down, up, scale, bias = adapter
    return Adapter(
        down.to(device, dtype), up.to(device, dtype), scale, None if bias is None else bias.to(device, dtype)
    )
