"""Joins the groups of calls that differ in integers which the code uses as it would a tensor's size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from ...config import Axis
from ...core.calls.call import Call
from ...format.signature import Signature
from ..capture.calls import CallGroup
from ..capture.summary import TraceSummary
from .dynamic import DynamicDim, declared_integers, dynamic_dims, traceable


def with_size_arguments(
    groups: Iterable[CallGroup], axes_of: Callable[[CallGroup], Mapping[str, Axis]], device: str
) -> list[CallGroup]:
    alike: dict[Hashable, list[CallGroup]] = defaultdict(list)
    for group in groups:
        alike[_kind(group, _candidates(group))].append(group)
    hosts: dict[Hashable, CallGroup] = {}
    for some in alike.values():
        declared = declared_integers(some[0].records[0].call, axes_of(some[0])) - some[0].unread
        paths = declared | _free(some, device)
        for group in some:
            converted = group.with_size_arguments(paths)
            hosts.setdefault(_kind(group, paths), converted).absorb(converted)
    return list(hosts.values())


def _candidates(group: CallGroup) -> set[str]:
    """Tracing takes 0 and 1 for constants."""
    return {path for path, size in group.records[0].call.integers().items() if size > 1} - group.unread


def _kind(group: CallGroup, sizes: Collection[str]) -> Hashable:
    return group.fingerprint, group.code, group.unread, group.records[0].call.kind({*group.unread, *sizes})


def _free(groups: Sequence[CallGroup], device: str) -> set[str]:
    """The integers that vary, and that a trace does not tie to their value, as it does a layer's index."""
    records = [record for group in groups for record in group.records]
    varying = {path for path in _candidates(groups[0]) if len({r.call.scalars[path] for r in records}) > 1}
    if not varying:
        return set()
    calls = [record.call.with_size_arguments(varying) for record in records]
    dims = dynamic_dims(calls, {}, groups[0].unread)
    signature = _with_axes((call := traceable(calls, dims)).signature(groups[0].unread), dims)

    def sizes(each: Call) -> dict[str, int]:
        return signature.sizes(each.tensor_meta())

    trace = TraceSummary.at(records[0].module, call, device, signature, sizes(call)).trace
    served = [] if trace.failure else [each for each in calls if trace.holds_at(sizes(each))]
    return {path for path in varying if len({each.tensors[path].shape for each in served}) > 1}


def _with_axes(signature: Signature, dims: Sequence[DynamicDim]) -> Signature:
    names = {each.ref: each.name for each in dims}
    tensors = {
        path: spec.model_copy(
            update={"shape": tuple(names.get((path, dim), size) for dim, size in enumerate(spec.shape))}
        )
        for path, spec in signature.tensors.items()
    }
    axes = {each.name: (each.low, each.high) for each in dims}
    return signature.model_copy(update={"tensors": tensors, "axes": axes})
