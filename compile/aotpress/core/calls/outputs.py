"""A module's result, taken apart into its layout and its tensors, and put together again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ...errors import GuardError
from ...format.signature import Output
from .containers import SCALARS, Assignment, Stateful, assemble, is_plain_class, is_record, items_of


def split_output(value: Any, path: str = "output") -> tuple[Output, dict[str, Tensor]]:
    """The layout of a module's result, and its tensors by path."""
    if isinstance(value, Tensor):
        return Output(kind="tensor"), {path: value}
    if type(value) in SCALARS:
        return Output(kind="constant", value=value), {}
    if type(value) is Stateful:
        return _split_stateful(value, path)
    items = None if type(value) is slice or is_plain_class(type(value)) else items_of(value)
    if items is None or (type(value) is dict and not all(isinstance(key, str) for key in value)):
        raise GuardError(
            f"`{path}` is a {type(value).__name__}, which a graph cannot return",
            "Return tensors, in a tuple, a dict or a dataclass.",
        )

    nodes, tensors = [], {}
    for key, item in items:
        node, found = split_output(item, f"{path}.{key}")
        nodes.append((str(key), node))
        tensors.update(found)
    cls = type(value)
    if cls in (tuple, list, dict):
        return Output.model_validate({"kind": cls.__name__, "items": nodes}), tensors
    return Output(kind="record", value=f"{cls.__module__}:{cls.__qualname__}", items=tuple(nodes)), tensors


def is_state(path: str) -> bool:
    """Whether a tensor of `split_output` was assigned to an argument, and not returned."""
    return path.partition(".")[0] != "output"


def output_builder(layout: Output, owner: type) -> Callable[[Iterator[Tensor]], Any]:
    """The inverse of `split_output`, for a module of class `owner`."""
    if layout.kind == "tensor":
        return next
    if layout.kind == "constant":
        return lambda _: layout.value
    if layout.kind == "stateful":
        return _stateful_builder(layout, owner)
    cls = {"tuple": tuple, "list": list, "dict": dict}.get(layout.kind) or _record_class(
        str(layout.value), owner
    )
    builders = [(key, output_builder(node, owner)) for key, node in layout.items]
    return lambda tensors: assemble(cls, [(key, build(tensors)) for key, build in builders])


def _split_stateful(outcome: Stateful, path: str) -> tuple[Output, dict[str, Tensor]]:
    result, tensors = split_output(outcome.result, path)
    nodes = [("", result)]
    for container, key, value in outcome.assignments:
        node, found = split_output(value, f"{container}.{key}")
        nodes.append((container, Output(kind="assignment", value=key, items=(("", node),))))
        tensors.update(found)
    return Output(kind="stateful", items=tuple(nodes)), tensors


def _stateful_builder(layout: Output, owner: type) -> Callable[[Iterator[Tensor]], Stateful]:
    (_, result), *rest = layout.items
    build_result = output_builder(result, owner)
    assigned: list[Any] = [(path, node.value, output_builder(node.items[0][1], owner)) for path, node in rest]
    return lambda tensors: Stateful(
        build_result(tensors), [Assignment(path, key, build(tensors)) for path, key, build in assigned]
    )


def _record_class(reference: str, owner: type) -> type:
    """Looks only at what is already imported: a manifest does not get to import anything."""
    module, _, name = reference.partition(":")
    for home in (module, owner.__module__):  # a script's classes move when it is imported
        found: Any = sys.modules.get(home)
        for part in name.split("."):
            found = getattr(found, part, None)
        if isinstance(found, type) and is_record(found):
            return found
    raise GuardError(f"the output class {name} is not defined at the top level of {module}")
