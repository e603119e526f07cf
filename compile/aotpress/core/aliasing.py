"""Compares where two sets of results lie in memory. A caller that changes one in place can tell."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import Tensor

from .calls.layouts import Layout, telling_strides

Tensors = Mapping[str, Tensor]


def difference(
    actual: Tensors,
    its_inputs: Tensors,
    eager: Tensors,
    eagers_inputs: Tensors,
    any_order: Collection[int] | None,
) -> str | None:
    """In words. Without `any_order`, only memory that eager does not share counts."""
    ours, theirs = _sharers(actual, its_inputs), _sharers(eager, eagers_inputs)
    for index, path in enumerate(eager):
        if ours[path] - theirs[path]:
            return f"{path}: the graph's result shares its memory with {min(ours[path] - theirs[path])}"
        if any_order is None or not eager[path].numel():
            continue
        if theirs[path] - ours[path]:
            return f"{path}: eager's result shares its memory with {min(theirs[path] - ours[path])}"
        found, wanted = (
            (telling_strides(each[path]), each[path].storage_offset()) for each in (actual, eager)
        )
        is_reordered = index in any_order and all(Layout.of(each[path]).is_dense for each in (actual, eager))
        if found != wanted and not is_reordered:
            return f"{path}: the graph's result has the strides and offset {found}, and eager's {wanted}"
    return None


def _sharers(results: Tensors, inputs: Tensors) -> dict[str, set[str]]:
    everything = {f"the input `{path}`": each for path, each in inputs.items()}
    everything |= {f"`{path}`": each for path, each in results.items()}
    storages = {path: each.untyped_storage().data_ptr() for path, each in everything.items() if each.numel()}
    return {
        path: {other for other, each in storages.items() if each == storages.get(f"`{path}`")} - {f"`{path}`"}
        for path in results
    }
