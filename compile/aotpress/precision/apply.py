"""Quantising a model's linear layers with torchao, by the rules that a config or a manifest gives."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from ..errors import SetupError
from ..paths import path_matches
from .offloading import held_elsewhere
from .schemes import NONE, Rules, scheme

Originals = dict[nn.Linear, Tensor]


def require_weights(modules: Mapping[str, nn.Module], rules: Rules) -> None:
    """That each layer to be quantised has its weight at hand, and keeps the one that it is given."""
    elsewhere = held_elsewhere(modules.values()) if rules else ()
    for path, layer, _ in _covered(modules, rules):
        if layer in elsewhere:
            raise SetupError(
                f"`{path}` is offloaded or cast layer by layer, so its weight cannot be quantised. Use "
                "`enable_model_cpu_offload`, or a package that is not quantised."
            )


def quantize(modules: Mapping[str, nn.Module], rules: Rules, keep: Collection[nn.Module] = ()) -> Originals:
    """Quantise in place. Returns the former weights of the layers in `keep`; the others are freed."""
    originals: Originals = {}
    try:
        for _, layer, name in _covered(modules, rules):
            if (weight := scheme(name).quantize(layer.weight.detach())) is not None:
                if layer in keep:
                    originals[layer] = layer.weight
                layer.weight = nn.Parameter(weight, requires_grad=False)
    except BaseException:
        swap(originals)
        raise
    return originals


def swap(weights: Originals) -> Originals:
    """Give each layer another weight, and return the ones they had."""
    before = {layer: layer.weight for layer in weights}
    for layer, weight in weights.items():
        layer.weight = weight
    return before


@contextmanager
def unquantized(originals: Originals) -> Iterator[None]:
    quantized = swap(originals)
    try:
        yield
    finally:
        swap(quantized)


def _covered(modules: Mapping[str, nn.Module], rules: Rules) -> Iterator[tuple[str, nn.Linear, str]]:
    """The layers that are not quantised yet, each with its path and its scheme."""
    for path, layer in modules.items():
        is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
        if isinstance(layer, nn.Linear) and is_plain and (name := scheme_of(path, rules)) != NONE:
            yield path, layer, name


def _covers(pattern: str, path: str) -> bool:
    return not pattern or path_matches(pattern, ".".join(path.split(".")[: pattern.count(".") + 1]))


def scheme_of(path: str, rules: Rules) -> str:
    """The most specific rule wins. A LoRA's own layers are never quantised."""

    def specificity(pattern: str) -> tuple[int, int, int, str]:
        return len(pattern.split(".")) if pattern else 0, -pattern.count("*"), -pattern.count(":"), pattern

    patterns = [pattern for pattern in rules if _covers(pattern, path)]
    return rules[max(patterns, key=specificity)] if patterns and ".lora_" not in path else NONE
