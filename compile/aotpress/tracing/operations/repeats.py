"""An operation on tensors of the same sizes gives the same. A VAE has many such, in several traces."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils._pytree import tree_leaves

from ..autocast import Autocast
from .fakes import is_fake
from .sizes import Detached, Sizes

_ALWAYS_NEW = ("conv1d", "conv2d", "conv3d", "group_norm", "linalg_vector_norm", "pad", "cat", "softmax")
"""With the pointwise operations and upsampling, those whose result shares no memory and has a known size."""


class _Result(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[Detached]
    strides: Sequence[Detached]

    def made_like(self, fake: FakeTensor, sizes: Sizes) -> Tensor:
        shape, strides = (list(map(sizes.attached, each)) for each in (self.shape, self.strides))
        with in_kernel_invocation_manager(fake.fake_mode):
            meta = torch.empty_strided(shape, strides, dtype=self.dtype, device="meta")
        return FakeTensor(fake.fake_mode, meta, fake.fake_device)


class Repeats:
    """For one trace. It also takes the results of others, which had assumed just the same until then."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._own: dict[Hashable, _Result] = {}

    def result(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = func.__name__.partition(".")[0]
        is_new = name in _ALWAYS_NEW or name.startswith("upsample") or torch.Tag.pointwise in func.tags
        if func.namespace != "aten" or func._schema.is_mutable or not is_new:
            return func(*args, **kwargs)
        fakes = list(filter(is_fake, tree_leaves((args, kwargs))))
        if not fakes or any(each.constant is not None or each.requires_grad for each in fakes):
            return func(*args, **kwargs)

        sizes, key = self._sizes, (func, _key(args), _key(list(kwargs.items())), _settings())
        shared = {} if sizes.depend_on_values else _shared(sizes.state())
        if known := self._own.get(key) or shared.get(key):
            self._own[key] = known
            return known.made_like(fakes[0], sizes)
        result = func(*args, **kwargs)
        if is_fake(result) and result._base is None and id(result) not in map(id, fakes):
            layout = (list(map(sizes.detached, each)) for each in (result.shape, result.stride()))
            self._own[key] = shared[key] = _Result(result.dtype, *layout)
        return result


@lru_cache(maxsize=256)
def _shared(_: Hashable) -> dict[Hashable, _Result]:
    return {}


def _settings() -> Hashable:
    """Those of torch that decide a result's dtype. Every fake is on the CPU."""
    return torch.get_default_dtype(), Autocast.on("cpu")


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, _key(value.shape), _key(value.stride()), value.is_conj(), value.is_neg()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value.node.expr if hasattr(value, "node") else repr(value)
