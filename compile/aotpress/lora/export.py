"""The second form of a graph, which takes a LoRA for each call of a linear layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.modules.forward import forwards_replaced, has_original_forward
from ..errors import BuildError
from .layers import MAX_RANK, RANK_STEP, LoraInputs, add_lora

_TUNED_RANK = 32


def example_inputs(layers: Sequence[nn.Linear]) -> tuple[list[Tensor], list[dict[int, Any]]]:
    """With the dynamic dims of each. Every layer has a rank of its own."""
    tensors: list[Tensor] = []
    dims: list[dict[int, Any]] = []
    for index, layer in enumerate(layers):
        (outputs, inputs), dtype = layer.weight.shape, layer.weight.dtype
        zeros = partial(torch.zeros, device=layer.weight.device)
        rank = torch.export.Dim(f"rank{index}", min=RANK_STEP, max=MAX_RANK)
        tensors += LoraInputs(
            zeros(_TUNED_RANK, inputs, dtype=dtype),
            zeros(outputs, _TUNED_RANK, dtype=dtype),
            zeros(_TUNED_RANK, dtype=torch.float32),
        )
        dims += [{0: rank}, {1: rank}, {0: rank}]
    return tensors, dims


@contextmanager
def lora_applied(layers: Sequence[nn.Linear], tensors: Sequence[Tensor]) -> Iterator[None]:
    """`layers` has one entry for each call, and the code has to make just these calls."""
    waiting = list(zip(layers, map(LoraInputs, tensors[::3], tensors[1::3], tensors[2::3]), strict=True))
    otherwise = BuildError("it calls its linear layers otherwise while it is exported")

    def forward(layer: nn.Linear, input: Tensor) -> Tensor:  # the name that `nn.Linear` has
        if not waiting or waiting[0][0] is not layer:
            raise otherwise
        updated: Tensor = add_lora(nn.Linear.forward(layer, input), input, *waiting.pop(0)[1])
        return updated

    if not all(map(has_original_forward, layers)):
        raise BuildError("something has replaced the `forward` of one of its linear layers")
    with forwards_replaced({layer: partial(forward, layer) for layer in layers}):
        yield
    if waiting:
        raise otherwise
