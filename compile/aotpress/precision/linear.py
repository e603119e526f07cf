"""A linear layer that keeps its quantised weight in plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .emulation import needs_plain_tensors
from .schemes.base import Scheme
from .weight import QuantizedWeight


class QuantizedLinear(nn.Linear):
    """`set_weight` turns an `nn.Linear` into one, so its hooks and all references to it stay valid.

    Its state dict is that of an `nn.Linear`. So what `save_pretrained` writes loads anywhere.
    """

    weight: QuantizedWeight
    _scheme: Scheme
    _dtype: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        if needs_plain_tensors():
            return F.linear(input, self._scheme.dequantize(self._buffers, self._dtype), self.bias)
        return nn.Linear.forward(self, input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._scheme.label}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            set_weight(self, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"weight": self.weight.parts}  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_view(state["weight"])

    def _make_view(self, parts: tuple[str, ...]) -> None:
        tensors = {name: self.get_buffer(name) for name in parts}
        shape = self.out_features, self.in_features
        vars(self)["weight"] = QuantizedWeight(self._scheme, tensors, shape, self._dtype)
        self.weight.buffers = self._buffers

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes the dtype that the layer computes in, and not its quantised tensors."""
        tensors = self.weight.tensors
        like = fn(torch.empty(0, dtype=self._dtype, device=self.weight.qdata.device))
        for name, tensor in tensors.items():
            moved = tensor.to(like.device) if fn(tensor[:0]).dtype != tensor.dtype else fn(tensor)
            if torch._has_compatible_shallow_copy_type(tensor, moved):
                tensor.data = moved  # as for a parameter, so that a guard holds nothing on the old device
            else:
                tensors[name] = moved
        self._buffers.update(dict.fromkeys(tensors))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(tensors)
        if like.dtype != self._dtype:
            self._dtype = like.dtype
            self._make_view(self.weight.parts)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if (given := state.pop(key := f"{prefix}weight", None)) is None:
            missing.append(key)
        elif given.shape != self.weight.shape:
            rest[-1].append(f"size mismatch for {key}: {given.shape}, and the model has {self.weight.shape}.")
        else:
            device = given.device if metadata.get("assign_to_params_buffers") else self.weight.device
            self._buffers.update(self._scheme.quantized(given.to(device, self._dtype)).tensors)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


LINEARS = (nn.Linear, QuantizedLinear)
"""The classes that are known to compute a linear layer. Another subclass may do anything."""
SETTINGS = ("_scheme", "_dtype")
"""The attributes that a `QuantizedLinear` has besides its weight."""


def set_weight(layer: nn.Linear, weight: Tensor) -> None:
    """Gives `layer` a quantised weight or an ordinary one. The one that it had stays valid."""
    state = vars(layer)
    if isinstance(layer, QuantizedLinear):
        parts = state["weight"].parts
        state["_buffers"] = {name: each for name, each in layer._buffers.items() if name not in parts}
        state["_non_persistent_buffers_set"] = layer._non_persistent_buffers_set - {*parts}
        parameters = {"weight": None} | layer._parameters
        layer._parameters.clear()  # in place, since a guard has read this very dict
        layer._parameters.update(parameters)
        for name in ("weight", *SETTINGS):
            del state[name]
        layer.__class__ = nn.Linear  # type: ignore[assignment]
    if isinstance(weight, QuantizedWeight):
        del layer._parameters["weight"]
        weight.buffers.update(layer._buffers)
        state.update(weight=weight, _buffers=weight.buffers, _scheme=weight.scheme, _dtype=weight.dtype)
        layer._non_persistent_buffers_set.update(weight.parts)
        layer.__class__ = QuantizedLinear
    else:
        layer.weight = weight
