"""Holds the module paths that a config names against its model, as far as the config files give that."""

from __future__ import annotations

from ...compiler.capture.targets import find, find_auxiliary, targets_of
from ...compiler.quantize import quantization_rules
from ...config import Config
from ...core.modules.components import named_modules
from ...sources.base import ModelSource
from ...sources.pipeline import PipelineSource


def require_paths(config: Config, source: ModelSource) -> None:
    if not isinstance(source, PipelineSource):
        return
    modules = named_modules(model := source.outline())
    find_auxiliary(model, config)
    for architecture in config.architectures or [""]:
        quantization_rules(config.on(architecture), modules, targets_of(model, config))
    for name, axis in config.axes.items():
        if axis.targets:
            find(axis.targets, modules, f"The `targets` of the axis `{name}`")
