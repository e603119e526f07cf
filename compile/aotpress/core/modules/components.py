"""Finding modules in a pipeline or a module, by path."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...errors import ConfigError


def components(model: Any) -> dict[str, nn.Module]:
    """A pipeline's modules by name. A plain module is its own only component, named ""."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None)
    if not isinstance(parts, dict):
        held = [name for name, each in getattr(model, "__dict__", {}).items() if isinstance(each, nn.Module)]
        raise ConfigError(
            f"Expected a diffusers pipeline or a torch.nn.Module, not a {type(model).__name__}",
            f"Pass its `{'` or `'.join(held)}`." if held else "Pass the pipeline, or its transformer.",
        )
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def named_modules(model: Any) -> dict[str, nn.Module]:
    seen: set[nn.Module] = set()
    return {
        path: module
        for name, component in components(model).items()
        for path, module in component.named_modules(seen, name)
    }
