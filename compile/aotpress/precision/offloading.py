"""Offloading that keeps a layer's weight elsewhere. Quantising such a layer would read the wrong values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def held_elsewhere(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those whose weights a hook brings back from a copy of its own, or that have no values now.

    Hooks that only call `to` on a module move whatever weights it has then, and are harmless.
    """
    found = set[nn.Module]()
    for module in modules:
        if not all(map(_has_values, module.parameters(recurse=False))):
            found.add(module)
        for holder in _restored_by_hooks(module):
            found.update(holder.modules())
    return found


def _has_values(weight: nn.Parameter) -> bool:
    return weight.device.type != "meta" and (weight.numel() > 0 or type(weight) is not nn.Parameter)


def _restored_by_hooks(module: nn.Module) -> Iterator[nn.Module]:
    for name, hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).items():
        group = getattr(hook, "group", None)
        if group is not None and (group.offload_to_disk_path is not None or group.stream is not None):
            yield from group.modules
        elif name == "layerwise_casting":
            yield module
    outer: Any = vars(module).get("_hf_hook")
    if any(getattr(each, "offload", False) for each in getattr(outer, "hooks", [outer])):
        yield module
