"""How each tensor of a trace was made, and patterns to match against that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

CASTS = ("float", "to", "type_as")
RESHAPES = ("flatten", "reshape", "unflatten", "view")
HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Origin:
    name: str
    args: Sequence[Any]
    """They start with `input` or `tensors`, also if the call has named it."""
    kwargs: Mapping[str, Any]
    index: int
    """Among the operation's results."""
    tensors: list[Tensor]
    """The result, then the arguments. Holding them keeps their ids from being used again."""
    versions: list[int]


class Op:
    """A pattern. Among its arguments a string is a variable, which stands for one value throughout."""

    def __init__(self, name: str, *args: Any, **kwargs: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs


class History:
    def __init__(self) -> None:
        self._origins: dict[tuple[int, str], Origin] = {}

    def record(
        self, result: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> None:
        kwargs = dict(kwargs or {})
        args = args or [kwargs.pop(key) for key in ("input", "tensors") if key in kwargs]
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        for index, each in enumerate(result if isinstance(result, tuple) else [result]):
            if isinstance(each, Tensor) and not any(map(Tensor.is_inference, tensors := [each, *inputs])):
                self._origins[id(each), name] = Origin(name, args, kwargs, index, tensors, _versions(tensors))

    def origin(self, tensor: Any, name: str) -> Origin | None:
        """The call of `name` that made `tensor`, if nothing has been changed in place since."""
        origin = self._origins.get((id(tensor), name))
        return origin if origin and origin.versions == _versions(origin.tensors) else None

    def before(self, tensor: Any, names: Collection[str], exact: bool = False) -> Any:
        """`tensor` before any operations among `names`. With `exact`, none that round."""
        for origin in filter(None, (self.origin(tensor, name) for name in names)):
            source = origin.args[0]
            is_cast = origin.name in CASTS and {source.dtype, tensor.dtype} <= {torch.float32, *HALF_DTYPES}
            keeps_values = source.dtype == tensor.dtype or (is_cast and not (exact and tensor.itemsize < 4))
            if source.device == tensor.device and keeps_values:
                return self.before(source, names, exact)
        return tensor

    def concatenated(self, tensor: Tensor) -> tuple[Sequence[Tensor], int]:
        """The parts that `cat` joined to make `tensor`, if any, and its `dim` as the call gave it."""
        if origin := self.origin(tensor, "cat"):
            parts, dim, *_ = *origin.args, origin.kwargs.get("dim", 0)
            if all(part.ndim == tensor.ndim for part in parts):  # `cat` skips an empty vector
                return parts, dim
        return (), 0

    def match(self, pattern: Any, value: Any) -> dict[str, Any] | None:
        """The pattern's variables. It looks through casts, whose rounding Inductor leaves out as well."""
        variables: dict[str, Any] = {}

        def fits(pattern: Any, value: Any) -> bool:
            value = self.before(value, CASTS, exact=isinstance(pattern, str))
            if isinstance(pattern, str):
                return variables.setdefault(pattern, value) is value
            if isinstance(pattern, tuple):
                return (
                    isinstance(value, tuple) and len(pattern) == len(value) and all(map(fits, pattern, value))
                )
            if not isinstance(pattern, Op):
                return type(pattern) is type(value) and bool(pattern == value)
            origin = self.origin(value, pattern.name)
            return (
                origin is not None
                and pattern.kwargs.keys() == origin.kwargs.keys()
                and fits(pattern.args, tuple(origin.args))
                and all(fits(each, origin.kwargs[key]) for key, each in pattern.kwargs.items())
            )

        return variables if fits(pattern, value) else None


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]
