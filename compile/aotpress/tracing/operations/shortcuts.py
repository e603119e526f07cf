"""The results of the commonest operations. A fake tensor would decompose them, on symbolic sizes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_ACTIVATIONS = (_aten.gelu.default, _aten.silu.default)
_NORMS = (_aten.layer_norm.default, _aten.rms_norm.default)
_ALWAYS_NEW = ("conv1d", "conv2d", "conv3d", "group_norm", "linalg_vector_norm", "pad", "cat", "softmax")
"""With the pointwise operations and upsampling, those whose result shares no memory and has a known size."""


class Repeats:
    """Within one trace, an operation on tensors of the same sizes gives the same. A VAE has many of those."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Tensor] = {}

    def result(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = func.__name__.partition(".")[0]
        is_new = name in _ALWAYS_NEW or name.startswith("upsample") or torch.Tag.pointwise in func.tags
        if func.namespace != "aten" or func._schema.is_mutable or not is_new:
            return func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(getattr(each, "constant", None) is not None or each.requires_grad for each in tensors):
            return func(*args, **kwargs)
        if (like := self._known.get(key := (func, _key(args), _key(list(kwargs.items()))))) is not None:
            return like.new_empty_strided(like.shape, like.stride())
        result = func(*args, **kwargs)
        if (
            isinstance(result, Tensor)
            and result._base is None
            and all(result is not each for each in tensors)
        ):
            self._known[key] = result.detach()  # the code may yet change the result's own strides
        return result


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, _key(value.shape), _key(value.stride()), value.is_conj(), value.is_neg()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value.node.expr if hasattr(value, "node") else repr(value)


def plain_result(func: Any, given: Mapping[str, Any], is_contiguous: bool) -> Tensor | None:
    """For a contiguous input or result, and weights of its dtype that fit it. The rest is left to torch."""
    if func not in (*_ACTIVATIONS, *_NORMS, _aten.linear.default, _aten.group_norm.default):
        return None
    x, *weights = (each for each in given.values() if isinstance(each, Tensor))
    if not (x.ndim and x.is_floating_point() and all(each.dtype == x.dtype for each in weights)):
        return None
    shapes, width = [each.shape for each in weights], x.shape[-1:]
    if func in _NORMS:
        fits = all(_are_equal(each, width) for each in (given["normalized_shape"], *shapes))
    elif func is _aten.group_norm.default:
        channels = x.shape[1:2]
        fits = x.ndim > 1 and all(_are_equal(each, channels) for each in (channels, *shapes))
        fits = fits and given["num_groups"] > 0 and channels[0] % given["num_groups"] == 0
    elif func is _aten.linear.default:
        (matrix, *biases), inputs = shapes, width
        width = matrix[:1]
        fits = _are_equal(matrix[1:], inputs) and all(_are_equal(each, width) for each in biases)
    else:
        fits = True
    return x.new_empty((*x.shape[:-1], *width)) if fits and (is_contiguous or x.is_contiguous()) else None


def _are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return all(type(size) is int for size in (*a, *b)) and tuple(a) == tuple(b)
