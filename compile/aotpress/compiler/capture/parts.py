"""The largest parts inside a module that does not compile as a whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from ...config import Axis, Config
from ...paths import contains
from .calls import CallGroup, Capture


def largest_parts(modules: Mapping[str, nn.Module], paths: Iterable[str]) -> dict[str, nn.Module]:
    """The parts of the modules at `paths`. Each has several layers, since one alone gains nothing."""
    found: dict[str, nn.Module] = {}
    for path in paths:
        found |= blocks_of(modules, path) or dict(_children(path, modules[path]))
    return {path: each for path, each in found.items() if path in modules and _has_layers(each)}


def axes_of_part(group: CallGroup, config: Config, traced: Capture) -> dict[str, Axis]:
    """The config's axes are written for the targets' arguments, so a part has only those that name it."""
    record = group.records[0]
    axes = {name: axis for name, axis in config.axes_of(record.path).items() if axis.targets}
    rows = Counter(example for example, _ in {(each.example, each.shapes) for each in group.records})
    if axes or not record.routed or max(rows.values()) == 1:
        return axes
    # Its rows vary within one example, as an expert's do. It may get one token, or all of them.
    tensors = (each for other in traced.records for each in other.call.inputs() if each.ndim in (2, 3))
    most = max(each.shape[:-1].numel() for each in tensors)
    return {"rows": Axis(dims=(f"{record.routed}[0]",), range=(1, most))}


def blocks_of(modules: Mapping[str, nn.Module], path: str) -> dict[str, nn.Module]:
    """The modules in a whole component's outermost lists. The rest takes little of a step's time."""
    if any(contains(other, path) for other in modules):
        return {}
    component = modules[path]
    lists = {name: each for name, each in component.named_modules(prefix=path) if type(each) is nn.ModuleList}
    outermost = (name for name in lists if not any(contains(other, name) for other in lists))
    return {
        key: each for name in outermost for key, each in _children(name, lists[name]) if _has_layers(each)
    }


def _children(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        inner = f"{path}.{name}".lstrip(".")
        is_called = type(child).forward is not nn.Module.forward
        yield from [(inner, child)] if is_called else _children(inner, child)


def _has_layers(module: nn.Module) -> bool:
    return sum(next(each.parameters(recurse=False), None) is not None for each in module.modules()) > 1
