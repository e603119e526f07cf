"""The results of the commonest operations. A fake tensor would decompose them, on symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_ACTIVATIONS = (_aten.gelu.default, _aten.silu.default)
_NORMS = (_aten.layer_norm.default, _aten.rms_norm.default)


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
