"""Refuses to fuse a LoRA into weights that the loader has quantised. Rounding would lose most of it."""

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
    for module in modules:
        if hasattr(type(module), "fuse_lora"):
            vars(module)["fuse_lora"] = partial(_fuse_lora, module)


def _fuse_lora(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(is_quantized(base_of(children[name]).weight) for children, name in lora_slots(module)):
        raise LoadError(
            "`aotpress.load` has quantised these weights, and a LoRA that is fused into them would be lost "
            "to rounding. Drop the `fuse_lora` line, since an unfused LoRA runs compiled, or move it before "
            "`load`."
        )
    return type(module).fuse_lora(module, *args, **kwargs)
