"""The registry of quantisation schemes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from .base import Scheme

if TYPE_CHECKING:
    from torch import Tensor

SCHEMES = {
    "int8": "int8:Int8",
    "fp8": "fp8:Fp8",
}
"""From the name that configs and manifests use to `module:Class` in this package."""

NONE = "none"
"""In a rule, it leaves the layers unquantised."""

_OURS = ("aotpress.precision.weight", "QuantizedWeight")
"""By name, since this module does not import torch."""

Rules = Mapping[str, str]
"""From a pattern of module paths to a scheme's name. A rule covers all that is below its module."""


@cache
def scheme(name: str) -> Scheme:
    found: Scheme = resolve_name(f"{__name__}.{SCHEMES[name]}")()
    return found


def names_for(weights: Iterable[Tensor]) -> frozenset[str]:
    """The schemes that these weights are in, whoever quantised them."""
    return frozenset(name for weight in weights for name in SCHEMES if scheme(name).owns(weight))


def is_quantized(weight: object) -> bool:
    """Whether it is a `QuantizedWeight`, or one of torchao's tensors in whatever scheme."""
    return (type(weight).__module__, type(weight).__name__) == _OURS or is_torchaos(weight)


def is_torchaos(weight: object) -> bool:
    return type(weight).__module__.startswith("torchao.")


def reference(weight: Any) -> Tensor:
    """The float32 weight that a graph with this quantised one is verified against."""
    import torch

    values: Tensor = weight.dequantize(torch.float32)
    return values
