"""Holds the module paths and arguments that a config names against the outline of its model."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

from torch import nn

from ...compiler.capture.targets import find, find_auxiliary, targets_of
from ...compiler.quantize import quantization_rules
from ...config import Config
from ...core.modules.components import named_modules
from ...errors import ConfigError
from ...sources.base import ModelSource
from ...sources.pipeline import PipelineSource
from ...sources.random_weights import weight_bytes
from .tuning import require_options


def checked_weight_bytes(config: Config, source: ModelSource) -> int:
    """The paths are checked on the same outline, since making one takes up to a second."""
    if not isinstance(source, PipelineSource):
        return source.weight_bytes()
    require_paths(config, outline := source.outline())
    return weight_bytes(outline.components.values())


def require_paths(config: Config, model: Any) -> None:
    modules = named_modules(model)
    find_auxiliary(model, config)
    quantization_rules(config, modules, targets_of(model, config))
    for name, axis in config.axes.items():
        if axis.targets:
            find(axis.targets, modules, f"The `targets` of the axis `{name}`")
    _require_spelt_dims(config, {type(each) for each in modules.values()})
    require_options(config, model)


def _require_spelt_dims(config: Config, classes: set[type[nn.Module]]) -> None:
    """An optional axis may be in no call, and so may any dim but the first. A typo would go unseen."""
    arguments = {name for cls in classes for name in inspect.signature(cls.forward).parameters}
    for name, axis in config.axes.items():
        for written in {path.partition(".")[0] for path, _ in axis.refs} - arguments:
            if near := difflib.get_close_matches(written, arguments, n=1, cutoff=0.9):
                raise ConfigError(
                    f"{config.name} in `axes.{name}`: no module takes `{written}`. Did you mean `{near[0]}`?"
                )
