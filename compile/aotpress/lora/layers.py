"""peft's LoRA layers, and the hooks of `set_loras`. Traces look through both."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from ..core.modules.bindings import Slot
from ..precision.linear import LINEARS

RANK_STEP = 8
"""A graph gets ranks that are multiples of this, which keeps their rows aligned."""
MAX_RANK = 1024
"""Summed over the active adapters of one layer."""
HOOK = "aotpress.lora"
"""The key of a `LoraHook` among the forward hooks of a linear layer."""


class Adapter(NamedTuple):
    """It adds `up(down(x)) * scale` to a layer's result."""

    down: Tensor
    up: Tensor
    scale: float | Tensor
    """A tensor once the model is prepared for hot-swapping."""
    bias: Tensor | None = None
    """That of `up`."""


class LoraInputs(NamedTuple):
    """What a graph takes for one call of a linear layer. Several adapters are joined along the rank."""

    down: Tensor  # (rank, in_features)
    up: Tensor  # (out_features, rank)
    scales: Tensor  # (rank,) in float32


@wrap_torch_function(lambda *tensors: tensors)  # type: ignore[untyped-decorator]
def add_lora(result: Tensor, x: Tensor, down: Tensor, up: Tensor, scales: Tensor) -> Tensor:
    """`result` is the base layer's for `x`. It is a torch function, so that a pass can replace it whole."""
    # As a matrix, because tracing is slow to order strides that are products of the tokens and the rank.
    low_rank = F.linear(x.reshape(-1, x.shape[-1]), down)
    return result + F.linear((low_rank * scales).to(low_rank.dtype), up).view(result.shape)


def base_of(value: Any) -> Any:
    """For a LoRA around an `nn.Linear`, that layer. Anything else is returned as it is."""
    cls: Any = type(value)
    if _is_lora_class(cls) and type(base := value._modules.get("base_layer")) in LINEARS:
        return base
    return value


def is_lora_hook(hooks: Any) -> bool:
    """Whether these are a linear layer's forward hooks, and hold nothing but its LoRAs."""
    return type(hooks) is OrderedDict and len(hooks) == 1 and HOOK in hooks


def lora_slots(module: nn.Module) -> list[Slot]:
    """Where `module` and its descendants keep LoRA layers."""
    return [
        Slot(parent._modules, name)
        for parent in module.modules()
        for name, child in parent._modules.items()
        if base_of(child) is not child
    ]


def without_lora(module: nn.Module) -> nn.Module:
    """`module`, or a copy of it if it has LoRAs, since other threads may be using those."""
    return copied(module) if lora_slots(module) or _hooked(module) else module


def copied(module: nn.Module) -> nn.Module:
    """Without its LoRAs. The copy shares all with `module` but the modules that have children or a LoRA."""
    copies: dict[nn.Module, nn.Module] = {}

    def copy(each: Any) -> Any:
        if each is not None and (each._modules or is_lora_hook(each._forward_hooks)) and each not in copies:
            copies[each] = twin = object.__new__(type(each))
            children = {name: copy(base_of(child)) for name, child in each._modules.items()}
            vars(twin).update(vars(each), _modules=type(each._modules)(children))
            if is_lora_hook(each._forward_hooks):
                twin._forward_hooks = OrderedDict()
        return copies.get(each, each)

    twin: nn.Module = copy(module)
    return twin


@contextmanager
def lora_removed(*modules: nn.Module) -> Iterator[None]:
    """In place, for a while."""
    layers = [(slot, slot.container[slot.key]) for module in modules for slot in lora_slots(module)]
    hooks = {each: each._forward_hooks[HOOK] for module in modules for each in _hooked(module)}
    try:
        for (children, name), layer in layers:
            children[name] = base_of(layer)
        for each in hooks:
            each._forward_hooks.clear()
        yield
    finally:
        for (children, name), layer in layers:
            children[name] = layer
        for each, hook in hooks.items():
            each._forward_hooks[HOOK] = hook


def _hooked(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if is_lora_hook(each._forward_hooks)]


@lru_cache(maxsize=1024)
def _is_lora_class(cls: Any) -> bool:
    return issubclass(cls, nn.Module) and cls.__module__.startswith("peft.tuners.lora.")
