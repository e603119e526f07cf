"""Which modules of a model get compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..config import suggestion
from ..errors import ConfigError
from ..serving.modules import components, generalised, matches, named_modules

_DENOISERS = ("transformer", "unet", "prior")


def find_targets(model: Any, patterns: Sequence[str] | None) -> dict[str, nn.Module]:
    """By default, each denoiser's repeated blocks, or all of a denoiser that declares none."""
    modules = named_modules(model)
    paths = (
        _defaults(model) if patterns is None else [path for each in patterns for path in _find(each, modules)]
    )
    # A graph includes all that is inside its module.
    outermost = {path for path in paths if not any(_contains(other, path) for other in paths)}
    return {path: module for path, module in modules.items() if path in outermost}


def _defaults(model: Any) -> list[str]:
    parts = components(model)
    paths = []
    for name, part in parts.items():
        if name == "" or any(word in name.split("_") for word in _DENOISERS):
            repeated = getattr(part, "_repeated_blocks", None) or ()
            blocks = [
                path for path, each in part.named_modules(prefix=name) if type(each).__name__ in repeated
            ]
            paths += blocks or [name]
    if not paths:
        raise ConfigError(
            f"The pipeline has no transformer or UNet. Set `targets` to any of: {', '.join(parts)}."
        )
    return paths


def _find(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    if found := [path for path in modules if matches(pattern, path)]:
        return found
    shallow = {generalised(path) for path in modules if path.count(".") <= max(pattern.count("."), 2)}
    raise ConfigError(f"The target {pattern!r} matches no module. {suggestion(pattern, shallow)}")


def _contains(outer: str, inner: str) -> bool:
    return outer != inner and (not outer or inner.startswith(f"{outer}."))
