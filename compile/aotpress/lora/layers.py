"""peft's LoRA layers. Traces look through them, and a graph takes their matrices as inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from ..core.modules.bindings import Slot

RANK_STEP = 8
"""A graph gets ranks that are multiples of this, which keeps their rows aligned."""
MAX_RANK = 1024
"""Summed over the active adapters of one layer."""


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
    if _is_lora_class(cls) and type(base := value._modules.get("base_layer")) is nn.Linear:
        return base
    return value


def lora_slots(module: nn.Module) -> list[Slot]:
    """Where `module` and its descendants keep LoRA layers."""
    return [
        Slot(parent._modules, name)
        for parent in module.modules()
        for name, child in parent._modules.items()
        if base_of(child) is not child
    ]


def without_lora(module: nn.Module) -> nn.Module:
    """`module`, or a copy of it if it has LoRA layers, since other threads may be using those."""
    return copied(module) if lora_slots(module) else module


def copied(module: nn.Module) -> nn.Module:
    """Without its LoRA layers. The copy shares all with `module` but the modules that have children."""
    copies: dict[nn.Module, nn.Module] = {}

    def copy(each: Any) -> Any:
        if each is not None and each._modules and each not in copies:
            copies[each] = twin = object.__new__(type(each))
            children = {name: copy(base_of(child)) for name, child in each._modules.items()}
            vars(twin).update(vars(each), _modules=type(each._modules)(children))
        return copies.get(each, each)

    twin: nn.Module = copy(module)
    return twin


@contextmanager
def lora_removed(*modules: nn.Module) -> Iterator[None]:
    """In place, for a while."""
    layers = [(slot, slot.container[slot.key]) for module in modules for slot in lora_slots(module)]
    try:
        for (children, name), layer in layers:
            children[name] = base_of(layer)
        yield
    finally:
        for (children, name), layer in layers:
            children[name] = layer


@lru_cache(maxsize=1024)
def _is_lora_class(cls: Any) -> bool:
    return issubclass(cls, nn.Module) and cls.__module__.startswith("peft.tuners.lora.")
