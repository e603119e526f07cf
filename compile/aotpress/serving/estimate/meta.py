"""A mode under which a pipeline's code runs on any machine, and computes only its small tensors.

Timesteps, token ids and masks keep their values, since the code branches on those. The rest are meta tensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SMALL = 4096
_RANDOM = ("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "randperm")
"""They would take draws from the program's generator."""
_FILLING = ("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full")
_MOVING = ("to", "cuda", "cpu", "type_as")


def meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class MetaMode(TorchFunctionMode):
    """Devices that the code names count for nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return func(*args)
        if name in _MOVING:
            return _cast(*args, **kwargs)
        if name == "linear":  # torch would decompose it in Python
            return torch.empty((*args[0].shape[:-1], args[1].shape[0]), dtype=args[0].dtype, device="meta")
        if name in (*_RANDOM, *_FILLING):
            kwargs.pop("generator", None)
            made = func(*args, **kwargs | {"device": "meta"})
            return made if name in _RANDOM or _is_large(made) else func(*args, **kwargs | {"device": "cpu"})
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        indices = args[1:2] if name in ("__getitem__", "__setitem__") else ()
        if not any(map(_has_no_values, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        given = (each if indices and each is indices[0] else _without_values(each) for each in args)
        return func(*given, **{key: _without_values(each) for key, each in kwargs.items()})


def _cast(tensor: Tensor, *others: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtypes = (getattr(each, "dtype", each) for each in others)
    dtype = next((each for each in dtypes if isinstance(each, torch.dtype)), dtype or tensor.dtype)
    if _is_large(tensor) or not tensor.is_cpu:
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
    return tensor.to(dtype)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _SMALL and (tensor.is_floating_point() or tensor.is_complex())


def _has_no_values(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_has_no_values, value))
    return isinstance(value, Tensor) and not value.is_cpu


def _without_values(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_values, value))
    return meta(value) if isinstance(value, Tensor) else value
