"""Quantising a model's linear layers, by the rules that a config or a manifest gives."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from ..errors import SetupError
from ..paths import path_matches
from .linear import set_weight
from .offloading import held_elsewhere
from .schemes import NONE, Rules, scheme

Originals = dict[nn.Linear, Tensor]


def require_weights(modules: Mapping[str, nn.Module], rules: Rules) -> None:
    """That each layer to be quantised has its weight at hand, and keeps the one that it is given."""
    elsewhere = held_elsewhere(modules.values()) if rules else ()
    for path, layer in modules.items():
        if layer in elsewhere and type(layer) is nn.Linear and scheme_of(path, rules) != NONE:
            raise SetupError(
                f"`{path}` is offloaded or cast layer by layer, so its weight cannot be quantised. Use "
                "`enable_model_cpu_offload`, or a package that is not quantised."
            )


def quantize(modules: Mapping[str, nn.Module], rules: Rules, keep: Collection[nn.Module] = ()) -> Originals:
    """Quantise in place. Returns the former weights of the layers in `keep`; the others are freed."""
    originals: Originals = {}
    try:
        for layer, name in covered(modules, rules):
            if layer in keep:
                originals[layer] = layer.weight
            set_weight(layer, scheme(name).quantized(layer.weight))
    except BaseException:
        swap(originals)
        raise
    return originals


def swap(weights: Originals) -> Originals:
    """Give each layer another weight, and return the ones they had."""
    before = {layer: layer.weight for layer in weights}
    for layer, weight in weights.items():
        set_weight(layer, weight)
    return before


@contextmanager
def unquantized(originals: Originals) -> Iterator[None]:
    quantized = swap(originals)
    try:
        yield
    finally:
        swap(quantized)


@contextmanager
def quantized_for_a_while(modules: Mapping[str, nn.Module], rules: Rules) -> Iterator[Originals]:
    """With all that is inside them."""
    layers = {
        path: each for prefix, module in modules.items() for path, each in module.named_modules(prefix=prefix)
    }
    require_weights(layers, rules)
    originals = quantize(layers, rules, keep=set(layers.values()))
    try:
        yield originals
    finally:
        swap(originals)


def covered(modules: Mapping[str, nn.Module], rules: Rules) -> Iterator[tuple[nn.Linear, str]]:
    """The layers that are still to be quantised, each with its scheme."""
    for path, layer in modules.items():
        is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
        name = scheme_of(path, rules) if is_plain else NONE
        if isinstance(layer, nn.Linear) and name != NONE and scheme(name).takes(layer.weight):
            yield layer, name


def _covers(pattern: str, path: str) -> bool:
    return not pattern or path_matches(pattern, ".".join(path.split(".")[: pattern.count(".") + 1]))


def scheme_of(path: str, rules: Rules) -> str:
    """The most specific rule wins. A LoRA's own layers are never quantised."""

    def specificity(pattern: str) -> tuple[int, int, int, str]:
        return len(pattern.split(".")) if pattern else 0, -pattern.count("*"), -pattern.count(":"), pattern

    patterns = [pattern for pattern in rules if _covers(pattern, path)]
    return rules[max(patterns, key=specificity)] if patterns and ".lora_" not in path else NONE
