"""What `layer.weight` gives for a quantised layer: a read-only view that looks like the former weight.

It has no values of its own and is no parameter, so whatever moves, packs or offloads a model never meets it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import LoadError
from .emulation import is_emulating, with_values

if TYPE_CHECKING:
    from .schemes.base import Scheme

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
"""Otherwise each look at a quantised weight's shape or dtype runs Python code."""

_META: Any = "meta"
_METADATA = frozenset(
    (
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "layout"),
        *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "storage_offset"),
        *("requires_grad", "grad", "grad_fn", "is_leaf", "is_inference", "_version", "__hash__"),
        *("is_sparse", "is_nested", "is_quantized", "is_conj", "is_neg"),
    )
)
_LOCATION = frozenset(("device", "is_cpu", "is_cuda", "is_meta", "get_device", "untyped_storage"))
_UNCHANGED = frozenset(("data", "detach", "requires_grad_"))
_IN_PLACE = frozenset(
    ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
)


class QuantizedWeight(Tensor):
    """A function that reads its values gets them dequantised, and one that would change them raises."""

    scheme: Scheme
    buffers: dict[str, Any]
    """The layer's own dict, so that the view follows the layer's tensors wherever they go."""
    parts: tuple[str, ...]
    """The names of the scheme's tensors in that dict."""

    @staticmethod
    def __new__(
        cls: Any, scheme: Scheme, tensors: Mapping[str, Tensor], shape: tuple[int, ...], dtype: torch.dtype
    ) -> QuantizedWeight:
        with torch.inference_mode(False):
            weight: QuantizedWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_META)
        weight.scheme, weight.buffers, weight.parts = scheme, dict(tensors), tuple(tensors)
        return weight

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: self.buffers[name] for name in self.parts}

    @property
    def qdata(self) -> Tensor:
        return self.tensors["qdata"]

    @property
    def scale(self) -> Tensor:
        return self.tensors["scale"]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.qdata.device if is_emulating() else super().device

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.scheme.dequantize(self.tensors, dtype or self.dtype)

    def is_contiguous(self, *_: Any, **__: Any) -> bool:
        """So that code which reads a tensor's memory, as safetensors does, asks for a real one first."""
        return False

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.scheme.label}, shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if func is not F.linear and args and isinstance(first := args[0], cls):
            if name in _METADATA:
                with without_subclass_dispatch():
                    return func(*args, **kwargs)
            if name in _LOCATION:
                return func(first.qdata)
            if name in _UNCHANGED:
                return first
            if name == "data_ptr":
                raise LoadError("A quantised weight has no memory of its own", "Use `weight.dequantize()`.")
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _refuse() if func._schema.is_mutable else _on_values(func, args, kwargs or {})

    def _values(self) -> Tensor:
        tensors = {name: with_values(each) for name, each in self.tensors.items()}
        return self.scheme.dequantize(tensors, self.dtype)


class _View(Tensor):
    """Of a dequantised copy. Writing to it would change nothing in the model."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if _name(func) in _UNCHANGED else _on_values(func, args, kwargs or {})

    def _values(self) -> Tensor:
        return self.as_subclass(Tensor)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, ours = getattr(func, "__name__", ""), (QuantizedWeight, _View)
    is_in_place = (
        name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    )
    if isinstance(next(iter((*args, *kwargs.values())), None) if is_in_place else kwargs.get("out"), ours):
        _refuse()
    copies: list[Tensor] = []

    def values(each: Any) -> Tensor:
        copies.append(each._values())
        return copies[-1]

    def protected(result: Tensor) -> Tensor:
        bases = (each if each._base is None else each._base for each in copies)
        is_a_view = type(result) is Tensor and any(result._base is each for each in bases)
        return result.as_subclass(_View) if is_a_view else result

    with without_subclass_dispatch():
        args, kwargs = tree_map_only(ours, values, (args, kwargs))
        return tree_map_only(Tensor, protected, func(*args, **kwargs))


def _name(func: Any) -> str:
    """For a property's getter, the property's."""
    name = getattr(func, "__name__", "")
    if name == "__set__" and func.__self__.__name__ == "requires_grad":
        return "requires_grad_"
    return str(getattr(func.__self__, "__name__", "") if name == "__get__" else name)


def _refuse() -> NoReturn:
    raise LoadError(
        "These weights are quantised, so they cannot be changed in place, as fusing or unfusing a LoRA does",
        "Leave the LoRA unfused, or call `fuse_lora` and then `unload_lora_weights` before `aotpress.load`.",
    )
