"""Exports a module so that the axes that were declared or observed stay dynamic."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from ...config import Axis
from ...core.calls.call import Call
from ..shapes.dynamic import AxisError, DynamicDim, dynamic_dims, traceable, with_dependent_dims
from .module import ExportedModule, FixedAxisError


def exported_with_axes(
    trace: Callable[[Call, Sequence[DynamicDim]], ExportedModule],
    calls: Sequence[Call],
    unserved: Sequence[Call],
    axes: Mapping[str, Axis],
    unread: Collection[str],
    autograd: bool,
) -> ExportedModule:
    """All the `calls` give the ranges. The code is traced along the branches that an `unserved` one takes."""
    dims = dynamic_dims(calls, axes, unread)
    declared = [each.ref for each in dims if each.declared]
    if autograd:
        if declared:
            raise AxisError("it runs autograd, which is traced at fixed sizes. Remove `axes`.")
        return trace(unserved[0], ())

    call = traceable(unserved, dims)
    traced = trace(call, dims)
    try:
        traced.signature()
    except FixedAxisError:
        # As a rule, some other dim has to change with the axis. Leaving all of them free shows which.
        everywhere = [
            (path, dim)
            for path, each in call.signature(unread).inputs.items()
            for dim in range(len(each.shape))
        ]
        free = trace(call, with_dependent_dims(dims, call, everywhere))
        free.signature()
        traced = trace(call, with_dependent_dims(dims, call, free.tied_to(declared)))
    return traced
