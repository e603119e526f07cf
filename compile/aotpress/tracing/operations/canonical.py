"""One form for the ways to write an operation that compute the same, bit for bit. This is spelling 2.

A view is no line of the log. It is part of its tensor's name, so views merge, cancel, and come in any order.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

RESHAPING = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
"""The shape of the result says all that they do, however it was spelt."""
_PERMUTING = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT", "numpy_T")
_SPLITTING = ("chunk", "split", "split_with_sizes")
_ALIASES = {
    **{"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "negative": "neg"},
    **{"absolute": "abs", "clip": "clamp", "concat": "cat", "concatenate": "cat", "special_expit": "sigmoid"},
}
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var", "std", "var_mean", "std_mean", "logsumexp")
"""The order of their dims does not matter."""
_ALONG_A_DIM = (
    *(*_REDUCTIONS, *_SPLITTING, "cat", "stack", "softmax", "log_softmax", "cumsum", "glu", "slice"),
    *("narrow", "select", "unbind", "gather", "index_select", "repeat_interleave", "max", "min", "topk"),
)


class View(NamedTuple):
    source: View | str
    kind: str
    where: tuple[Any, ...]


Name = View | str


class Operation(NamedTuple):
    name: str
    arguments: dict[str, Any]


def operation(func: Any, given: Mapping[str, Any], outputs: Sequence[Tensor]) -> Operation:
    """With every default filled in, and without the overload, which the arguments tell."""
    if func.namespace != "aten":
        return Operation(str(func), dict(given))
    name = func.__name__.partition(".")[0]
    defaults = {each.name: each.default_value for each in func._schema.arguments if each.has_default_value()}
    name, arguments = _ALIASES.get(name, name), defaults | dict(given)
    first = arguments.get("self", next(iter(arguments.get("tensors", ())), None))
    if name in _ALONG_A_DIM and isinstance(first, Tensor) and first.ndim and arguments.get("dim") is not None:
        rank, dim = first.ndim + (name == "stack"), arguments["dim"]
        if name != "cat" or all(each.ndim == rank for each in arguments["tensors"]):  # it skips empty vectors
            arguments["dim"] = dim % rank if isinstance(dim, int) else sorted(each % rank for each in dim)
    if name == "square":
        name, arguments = "pow", arguments | {"exponent": 2}
    if name == "pow" and repr(arguments["exponent"]) == "2" and outputs[0].is_floating_point():
        arguments["exponent"] = 2.0
    if name in ("to", "type_as"):  # the dtype is that of the output
        return Operation("to", {"self": first, "memory_format": arguments.get("memory_format")})
    return Operation(name, arguments)


def commutes(each: Operation) -> bool:
    """Not with a scalar, which a CPU rounds to half precision only if it comes first."""
    operands = each.arguments.get("self"), each.arguments.get("other")
    is_symmetric = each.name == "mul" or (each.name == "add" and repr(each.arguments["alpha"]) == "1")
    return is_symmetric and all(isinstance(operand, Tensor) and operand.ndim for operand in operands)


def views(
    func: Any, each: Operation, outputs: Sequence[Tensor], spelt: Callable[[Any], str]
) -> list[Callable[[Name], Name]] | None:
    """For each output, a function from the input's name to its own. None for an operation that is no view."""
    name, arguments = each
    x = arguments.get("self")
    if not isinstance(x, Tensor) or not x.ndim:
        return None
    if name == "alias" or (name == "slice" and _is_whole(arguments)):
        return [lambda source: source]
    if name in RESHAPING and "dtype" not in arguments:
        return [lambda source: _reshaped(source, spelt(x.shape), spelt(outputs[0].shape))]
    if name in _PERMUTING:
        _, *rest = (arguments[each.name] for each in func._schema.arguments)
        probe = func(torch.empty(tuple(range(2, x.ndim + 2)), device="meta"), *rest)
        return [lambda source: _permuted(source, tuple(size - 2 for size in probe.shape))]
    if name in ("expand", "expand_as", "broadcast_to"):
        shape = spelt(outputs[0].shape)
        return [lambda source: source if shape == spelt(x.shape) else View(source, "expand", (shape,))]
    if name not in ("select", "unbind", "slice", "narrow", *_SPLITTING):
        return None
    length = x.shape[dim := arguments["dim"]]
    parts = _parts(each, length, [output.shape for output in outputs]) if type(length) is int else None
    return None if parts is None else [_part(dim, part, length) for part in parts]


def _is_whole(arguments: Mapping[str, Any]) -> bool:
    """By their text, since comparing a size that varies would make it a condition of the trace."""
    start, end, step = (repr(arguments[key]) for key in ("start", "end", "step"))
    return start in ("None", "0") and end in ("None", str(sys.maxsize)) and step == "1"


def _parts(each: Operation, length: int, shapes: Sequence[torch.Size]) -> Sequence[int | range] | None:
    """The index or the indices of each output along the dim. None if any depends on a size that varies."""
    name, arguments = each
    numbers = [arguments.get(key) for key in ("index", "start", "end", "step", "length")]
    if not all(number is None or type(number) is int for number in numbers):
        return None
    if name == "select":
        return [arguments["index"] % length]
    if name == "unbind":
        return range(length)
    if name == "slice":
        return [range(length)[arguments["start"] : arguments["end"] : arguments["step"]]]
    sizes = [shape[arguments["dim"]] for shape in shapes]
    if not all(type(size) is int for size in sizes):
        return None
    first = arguments.get("start", 0)
    starts = accumulate(sizes, initial=first + length * (first < 0))
    return [range(start, start + size) for start, size in zip(starts, sizes, strict=False)]


def _part(dim: Any, indices: int | range, length: int) -> Callable[[Name], Name]:
    return lambda source: source if indices == range(length) else View(source, "part", (dim, indices))


def _reshaped(source: Name, before: str, after: str) -> Name:
    if isinstance(source, View) and source.kind == "reshape":
        before, source = source.where[0], source.source
    return source if before == after else View(source, "reshape", (before, after))


def _permuted(source: Name, order: tuple[int, ...]) -> Name:
    if isinstance(source, View) and source.kind == "permute":
        order, source = tuple(map(source.where.__getitem__, order)), source.source
    return source if order == tuple(range(len(order))) else View(source, "permute", order)
