"""Which sizes of a call vary, and calls resized along them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...config import Axis
from ...core.calls.call import Call
from ...errors import BuildError
from ...format.signature import Signature, all_hold, axis_name
from ...paths import path_matches

DimRef = tuple[str, int]
"""An argument's path, and one of its dimensions."""

_ALL_CORNERS_UP_TO = 5
"""Axes. Each one more doubles the corners."""
_SEARCHED_CORNERS = 4096


class AxisError(BuildError):
    """An axis does not fit the model or its examples. The config is at fault, and not the module."""


@dataclass(frozen=True)
class DynamicDim:
    """A dimension that is left to vary. Tracing finds out which of them move together."""

    ref: DimRef
    name: str
    low: int
    high: int
    declared: bool
    follows: str | None = None
    """The declared axis that names it after its first dim."""


def dynamic_dims(
    calls: Sequence[Call], axes: Mapping[str, Axis], unread: Collection[str]
) -> list[DynamicDim]:
    """The declared axes, then the dims that vary with them or differ between the calls."""
    found: dict[DimRef, DynamicDim] = {}
    dependents: dict[DimRef, DynamicDim] = {}
    for name, axis in axes.items():
        refs = [ref for ref in declared_dims(calls[0], axis) if ref[0] not in unread]
        if not refs or axis.per_sample:
            continue
        found[refs[0]] = DynamicDim(refs[0], name, *axis.range, declared=True)
        dependents |= {ref: _dependent(calls, ref, found[refs[0]]) for ref in refs[1:]}
        require_in_range(name, axis, _sizes(calls, refs[0]))

    for ref in ((path, 0) for path in calls[0].size_arguments):
        followed = (each for each in found.values() if len(_distances(calls, ref, each.ref)) == 1)
        if len(_sizes(calls, ref)) > 1 and (leader := next(followed, None)):
            dependents.setdefault(ref, _dependent(calls, ref, leader))

    for path, tensor in calls[0].tensors.items():
        for ref in ((path, dim) for dim in range(tensor.ndim) if path not in unread):
            if len(_sizes(calls, ref)) > 1 or ref in dependents:
                found.setdefault(ref, dependents.get(ref) or _observed(calls, ref))
    return list(found.values())


def require_in_range(name: str, axis: Axis, sizes: Iterable[int]) -> None:
    for reason in _outside(name, axis, sizes):
        raise AxisError(reason)


def out_of_range(calls: Sequence[Call], axes: Mapping[str, Axis]) -> str | None:
    """Why the axes do not cover these calls, if they do not."""
    firsts = {name: ref for name, axis in axes.items() for ref in declared_dims(calls[0], axis)[:1]}
    reasons = [
        each for name, ref in firsts.items() for each in _outside(name, axes[name], _sizes(calls, ref))
    ]
    for call in calls:
        sizes = {name: call.tensors[path].shape[dim] for name, (path, dim) in firsts.items()}
        unmet = (each for each in _products(axes, sizes) if not all_hold([each], sizes))
        reasons += (f"an example has {sizes}, against `{each}`. Raise `max_product`." for each in unmet)
    return next(iter(reasons), None)


def with_products(signature: Signature, axes: Mapping[str, Axis]) -> Signature:
    return signature.model_copy(
        update={"conditions": (*signature.conditions, *_products(axes, signature.axes))}
    )


def _products(axes: Mapping[str, Axis], present: Collection[str]) -> list[str]:
    pairs = ((name, *each) for name, axis in axes.items() for each in axis.max_product.items())
    return [
        f"{name} * {other} <= {most}" for name, other, most in pairs if name in present and other in present
    ]


def declared_integers(call: Call, axes: Mapping[str, Axis]) -> set[str]:
    """The integer arguments that the axes name."""
    patterns = [pattern for axis in axes.values() for pattern, _ in axis.refs]
    return {path for path in call.integers() if any(path_matches(each, path) for each in patterns)}


def with_dependent_dims(dims: Sequence[DynamicDim], call: Call, refs: Iterable[DimRef]) -> list[DynamicDim]:
    known = {each.ref for each in dims}
    return [*dims, *(_observed([call], ref) for ref in refs if ref not in known)]


def declared_dims(call: Call, axis: Axis) -> list[DimRef]:
    """Where an axis is in a call. Nowhere, if the call lacks the axis's first dim."""
    found = [
        [
            (path, dim % tensor.ndim)
            for path, tensor in call.tensors.items()
            if path_matches(pattern, path) and -tensor.ndim <= dim < tensor.ndim
        ]
        for pattern, dim in axis.refs
    ]
    return [ref for refs in found for ref in refs] if found[0] else []


def traceable(calls: Sequence[Call], dims: Sequence[DynamicDim]) -> Call:
    """The call to trace. Tracing takes a size of 1 for a constant, so no dynamic dim should have it."""

    def ones(call: Call) -> list[DimRef]:
        return [each.ref for each in dims if _sizes([call], each.ref) == {1}]

    call = min(calls, key=lambda each: len(ones(each)))
    if not any(each.declared and each.ref in ones(call) for each in dims):
        return call
    shapes = {
        path: tuple(2 if (path, dim) in ones(call) else size for dim, size in enumerate(tensor.shape))
        for path, tensor in call.tensors.items()
    }
    return resized(call, shapes)


def resized(call: Call, shapes: Mapping[str, tuple[int, ...]]) -> Call:
    return call.with_tensors({path: _resized(call.tensors[path], shape) for path, shape in shapes.items()})


def _resized(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Cut short, or extended with slices of itself, so that the values stay realistic."""
    for dim, size in enumerate(shape):
        present = tensor.shape[dim]
        if size != present:
            extra = torch.randint(
                present, (max(size - present, 0),), generator=torch.Generator().manual_seed(dim)
            )
            tensor = tensor.index_select(
                dim, torch.cat([torch.arange(min(size, present)), extra]).to(tensor.device)
            )
    return tensor


def corners(axes: Mapping[str, tuple[int, int]]) -> Iterator[tuple[dict[str, int], bool]]:
    """Sizes at the ends of the ranges, and whether they have to be probed.

    With many axes, the required ones are those where at most one axis is at another end than the rest. They
    still have each pair of axes at all four of its corners. The others serve where conditions rule those out.
    """
    count = len(axes)
    every = itertools.islice(itertools.product((0, 1), repeat=count), _SEARCHED_CORNERS if axes else 0)
    pairwise = [
        tuple(end ^ (index == odd) for index in range(count)) for end in (0, 1) for odd in range(-1, count)
    ]
    required = list(every) if count <= _ALL_CORNERS_UP_TO else pairwise
    for index, ends in enumerate(itertools.chain(required, every)):
        yield {axis: axes[axis][end] for axis, end in zip(axes, ends, strict=True)}, index < len(required)


def probed_sizes(signature: Signature) -> Iterator[tuple[dict[str, int], bool]]:
    """The `corners`. If a condition rules out the greatest, each axis in turn gives way as far as it must."""
    yield from corners(signature.axes)
    greatest = {axis: high for axis, (_, high) in signature.axes.items()}
    for axis, (low, high) in () if all_hold(signature.conditions, greatest) else signature.axes.items():
        smaller = (greatest | {axis: size} for size in range(high - 1, low, -1))
        if found := next((each for each in smaller if all_hold(signature.conditions, each)), None):
            yield found, True


def accepts(signature: Signature, call: Call) -> bool:
    """Without the leeway of the guard, which traces a call that is spelt otherwise before it trusts it."""
    call = call.with_size_arguments(signature.size_arguments)
    is_alike = signature.masked(call.constants) == signature.masked(signature.constants)
    return is_alike and signature.mismatch(call.constants, call.tensor_meta()) is None


def narrowed(signature: Signature, served: Mapping[str, int]) -> Signature:
    """With each axis cut to where the conditions hold, but no further than to the sizes `served`."""
    axes = dict(signature.axes)

    def is_reached(axis: str, size: int) -> bool:
        ends = [each for each, _ in corners({name: axes[name] for name in axes if name != axis})] or [{}]
        return any(all_hold(signature.conditions, each | {axis: size}) for each in ends)

    for axis, (low, high) in signature.axes.items():
        inwards = (range(low, served[axis]), range(high, served[axis], -1))
        low, high = (next(filter(partial(is_reached, axis), each), served[axis]) for each in inwards)
        axes[axis] = low, high
    return signature.model_copy(update={"axes": axes})


def _dependent(calls: Sequence[Call], ref: DimRef, axis: DynamicDim) -> DynamicDim:
    """Where tracing does not tie it to its axis, it gets the same range, at its distance from that axis."""
    observed, distances = _observed(calls, ref), _distances(calls, ref, axis.ref)
    if observed.high == 1 and distances != {0}:  # it broadcasts
        return observed
    if len(distances) == 1:
        (distance,) = distances
        observed = replace(observed, low=max(axis.low + distance, 1), high=axis.high + distance)
    return replace(observed, follows=axis.name)


def _distances(calls: Sequence[Call], a: DimRef, b: DimRef) -> set[int]:
    return {call.tensors[a[0]].shape[a[1]] - call.tensors[b[0]].shape[b[1]] for call in calls}


def _outside(name: str, axis: Axis, sizes: Iterable[int]) -> Iterator[str]:
    for size in sizes:
        if not axis.range[0] <= size <= axis.range[1]:
            yield f"an example has {name} = {size}, outside {list(axis.range)}. Widen the range."


def _observed(calls: Sequence[Call], ref: DimRef) -> DynamicDim:
    sizes = _sizes(calls, ref)
    return DynamicDim(ref, axis_name(f"{ref[0]}_dim{ref[1]}"), min(sizes), max(sizes), declared=False)


def _sizes(calls: Sequence[Call], ref: DimRef) -> set[int]:
    return {call.tensors[ref[0]].shape[ref[1]] for call in calls}
