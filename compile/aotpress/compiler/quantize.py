"""Quantises a model as its config says, before anything is captured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..config import Config
from ..core.modules.components import named_modules
from ..errors import ConfigError
from ..paths import with_wildcards
from ..precision.apply import Originals, quantize, require_weights, scheme_of, swap
from ..precision.schemes import NONE, Rules, is_quantized
from .capture.targets import find, targets_of


@dataclass(frozen=True)
class Quantized:
    rules: dict[str, str]
    originals: Originals
    """The former weights of one target for each layout of layers, to measure what quantising costs."""


@contextmanager
def quantized(model: Any, config: Config, restore: bool) -> Iterator[Quantized]:
    """Without `restore`, most of the former weights are freed, and the model stays quantised."""
    modules, targets = named_modules(model), targets_of(model, config)
    rules = quantization_rules(config, modules, targets)
    require_weights(modules, rules)
    if restore:
        keep = set(modules.values())
    else:
        keep = {layer for each in one_of_each_layout(targets, rules).values() for layer in each.modules()}
    originals = quantize(modules, rules, keep)
    try:
        if rules and not any(map(is_quantized, _weights(modules))):
            limits = (f"{each.label} takes {each.layers}." for each in config.plan.schemes)
            raise ConfigError(f"`quantize` changes no layer. {' '.join(limits) or 'Name a scheme in it.'}")
        yield Quantized(rules, originals)
    finally:
        if restore:
            swap(originals)


def unquantized_among(some: Mapping[str, nn.Module], model: Any, config: Config) -> dict[str, nn.Module]:
    """Those that have no layer which the config quantises."""
    rules = quantization_rules(config, named_modules(model), targets_of(model, config))
    return {
        path: module
        for path, module in some.items()
        if all(scheme_of(inner, rules) == NONE for inner, _ in module.named_modules(prefix=path))
    }


def quantization_rules(
    config: Config, modules: dict[str, nn.Module], targets: Mapping[str, nn.Module]
) -> dict[str, str]:
    """With the word `targets` spelt out, so that a loader can follow them."""
    target_patterns = config.targets or list(dict.fromkeys(map(with_wildcards, targets)))
    rules: dict[str, str] = {}
    for pattern, scheme in config.quantize.items():
        head, _, rest = pattern.partition(".")
        patterns = (
            [f"{target}.{rest}".strip(".") for target in target_patterns] if head == "targets" else [pattern]
        )
        find(patterns, modules, f"`quantize` names {pattern!r}, which")
        rules |= dict.fromkeys(patterns, scheme)
    return rules


def one_of_each_layout(targets: Mapping[str, nn.Module], rules: Rules) -> dict[str, nn.Module]:
    layouts: dict[object, str] = {}
    for path, target in targets.items():
        layers = tuple(
            (with_wildcards(name), scheme_of(name, rules)) for name, _ in target.named_modules(prefix=path)
        )
        layouts.setdefault(layers, path)
    return {path: targets[path] for path in layouts.values()}


def _weights(modules: Mapping[str, nn.Module]) -> list[Tensor]:
    return [layer.weight for layer in modules.values() if isinstance(layer, nn.Linear)]
