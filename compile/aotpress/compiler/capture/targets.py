"""Which modules of a model get compiled."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from torch import nn

from ...config import Config, suggestion
from ...core.modules.components import components, named_modules
from ...errors import ConfigError, SetupError
from ...events import Log
from ...lora.layers import lora_slots
from ...paths import contains, path_matches, with_wildcards
from .parts import blocks_of

_DENOISERS = ("transformer", "unet", "prior", "controlnet")


def targets_of(model: Any, config: Config) -> dict[str, nn.Module]:
    """Axes without `targets` are for the arguments of a whole denoiser, if that declares no blocks."""
    return find_targets(model, config.targets, finds_blocks=not config.axes)


def find_targets(
    model: Any, patterns: Sequence[str] | None, finds_blocks: bool = True
) -> dict[str, nn.Module]:
    """By default, each denoiser's repeated blocks, or all of a denoiser that has none."""
    modules = named_modules(model)
    if patterns is None:
        paths = _defaults(model, finds_blocks)
    else:
        paths = [path for each in patterns for path in find([each], modules, f"The target {each!r}")]
    # A graph includes all that is inside its module.
    outermost = {path for path in paths if not any(contains(other, path) for other in paths)}
    return {path: module for path, module in modules.items() if path in outermost}


def find_auxiliary(model: Any, config: Config) -> dict[str, nn.Module]:
    """Without those that overlap a target, as inherited ones may."""
    targets = targets_of(model, config)
    return {
        path: module
        for path, module in find_targets(model, config.auxiliary).items()
        if not any(path == each or contains(path, each) or contains(each, path) for each in targets)
    }


def lora_targets(
    model: Any, targets: Mapping[str, nn.Module], switch: bool | None, log: Log
) -> Collection[str]:
    """The targets whose graphs are to serve LoRAs. `switch` is the config's `lora`."""
    able = {name for name, each in denoisers(model).items() if hasattr(each, "load_lora_adapter")}
    usual = (
        path for path, each in targets.items() if able & {"", path.partition(".")[0]} or lora_slots(each)
    )
    wanted = set(usual if switch is None else targets if switch else ())
    if wanted and find_spec("peft") is None:
        if switch:
            raise SetupError(
                "`lora = true` needs peft, to verify the graphs. Install it: `pip install peft`."
            )
        log.info("peft is not installed, so the package will not serve LoRAs")
        return ()
    return wanted


def find(patterns: Sequence[str], modules: dict[str, nn.Module], label: str) -> list[str]:
    """The paths that any of the patterns matches. `label` starts the error if there are none."""
    if found := [path for path in modules if any(path_matches(pattern, path) for pattern in patterns)]:
        return found
    shallow = {with_wildcards(path) for path in modules if path.count(".") <= max(patterns[0].count("."), 2)}
    raise ConfigError(f"{label} matches no module. {suggestion(patterns[0], shallow)}")


def denoisers(model: Any) -> dict[str, nn.Module]:
    parts = components(model).items()
    return {name: each for name, each in parts if not name or not set(_DENOISERS).isdisjoint(name.split("_"))}


def _defaults(model: Any, finds_blocks: bool) -> list[str]:
    parts = components(model)
    paths = []
    # A ControlNet is made of its transformer's blocks, and does not say so.
    repeated = {
        name for each in denoisers(model).values() for name in getattr(each, "_repeated_blocks", None) or ()
    }
    for name, part in denoisers(model).items():
        blocks = [path for path, each in part.named_modules(prefix=name) if type(each).__name__ in repeated]
        if finds_blocks and not blocks and _is_a_transformer(part):
            blocks = list(blocks_of(named_modules(model), name))
        paths += blocks or [name]
    if not paths:
        raise ConfigError(
            f"The pipeline has no transformer or UNet. Set `targets` to any of: {', '.join(parts)}."
        )
    return paths


def _is_a_transformer(denoiser: nn.Module) -> bool:
    """One of diffusers' models. A UNet's blocks all differ, and each would need a graph of its own."""
    names = (each.__name__ for each in type(denoiser).__mro__)
    return hasattr(denoiser, "_repeated_blocks") and any(
        "Transformer" in name or "DiT" in name for name in names
    )
