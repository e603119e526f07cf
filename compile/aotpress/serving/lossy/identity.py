"""What a plan was tuned on: the weights of the denoisers, and the kind of their calls."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...core.modules.components import components
from ...lora.hooks import has_loras
from ...precision.schemes import is_quantized

_VALUES = 64


def weights_digest(model: Any, denoisers: Iterable[str]) -> str:
    """From the first values of each matrix, which any fine-tune or LoRA changes. It takes milliseconds."""
    parts = components(model)
    rows, states = list[Tensor](), [name for name, each in parts.items() if has_loras(each)]
    for module in (each for name in denoisers if name in parts for each in parts[name].modules()):
        weight = module._parameters.get("weight", module._buffers.get("qdata"))
        if weight is not None and weight.ndim > 1 and not (weight.is_meta or is_quantized(weight)):
            rows.append(weight.detach()[0].reshape(-1)[:_VALUES].contiguous().view(torch.uint8))
        if "base_layer" in module._modules:
            states.append(_adapters(module))
    values = torch.cat([each.to(rows[0].device) for each in rows]).tolist() if rows else []
    return hashlib.sha256(bytes(values) + repr(states).encode()).hexdigest()


def tensor_arguments(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """A ControlNet or an IP-Adapter adds to them."""
    return tuple(
        sorted(name for name, each in arguments.items() if any(map(torch.is_tensor, tree_leaves(each))))
    )


def _adapters(layer: nn.Module) -> str:
    return repr([getattr(layer, name, None) for name in ("active_adapters", "disable_adapters", "scaling")])
