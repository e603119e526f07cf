"""Refuses to fuse a LoRA into quantised weights, or to unfuse one. Rounding would lose most of it.

The weights refuse that too, but only once peft has changed some of its layers.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from ..errors import LoadError
from ..precision.schemes import is_quantized
from .layers import base_of, lora_slots


def protect_from_fusing(modules: Iterable[nn.Module]) -> None:
    """A pipeline's `fuse_lora` calls that of its denoiser."""
    for module in (each for each in modules if hasattr(type(each), "fuse_lora")):
        vars(module)["fuse_lora"] = partial(_fuse_lora, module)
        for layer in _fused_layers(module):
            vars(layer).update(unmerge=_refuse_to_unfuse, enable_adapters=_refuse_to_disable)
            vars(module)["load_lora_adapter"] = partial(_load_lora_adapter, module)


def _has_quantized_lora(module: nn.Module) -> bool:
    return any(is_quantized(base_of(children[name]).weight) for children, name in lora_slots(module))


def _fused_layers(module: nn.Module) -> list[nn.Module]:
    """peft unfuses all of them or none, so those that are not quantised count too."""
    layers = module.modules() if _has_quantized_lora(module) else ()
    return [layer for layer in layers if vars(layer).get("merged_adapters")]


def _load_lora_adapter(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """peft would unfuse to switch to the new one."""
    if _fused_layers(module):
        _refuse_to_unfuse()
    return type(module).load_lora_adapter(module, *args, **kwargs)


def _fuse_lora(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _has_quantized_lora(module):
        raise LoadError(
            "`aotpress.load` has quantised these weights, and a LoRA that is fused into them would be lost "
            "to rounding. Drop the `fuse_lora` line, since an unfused LoRA runs compiled, or move it before "
            "`load`."
        )
    return type(module).fuse_lora(module, *args, **kwargs)


def _refuse_to_disable(enabled: bool) -> None:
    if not enabled:
        _refuse_to_unfuse()


def _refuse_to_unfuse() -> None:
    raise LoadError(
        "`aotpress.load` has quantised these weights with a LoRA fused into them, so it cannot be taken out",
        "To keep it, call `unload_lora_weights` first. To switch it, drop the `fuse_lora` line.",
    )
