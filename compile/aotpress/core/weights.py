"""From the weights that a `forward` uses to the plain tensors that its graph takes."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ..format.manifest import digest
from ..quantization import is_quantized
from .structure import Structure

_IMMATERIAL = ("hp_value_lb", "kernel_preference")
"""Settings of torchao's that choose a kernel, or keep a row of zeros from becoming NaN."""


class Weights:
    def __init__(self, by_path: Mapping[str, Tensor]) -> None:
        quantized = {path: each for path, each in by_path.items() if is_quantized(each)}
        self._inside = inside = Structure.of(quantized)
        self.quantized = list(quantized.values())
        self.tensors = {path: each for path, each in by_path.items() if path not in quantized}
        """In the graph's order: the plain weights, and then the tensors inside the quantised ones."""
        self.tensors |= {path.removeprefix("self."): each for path, each in inside.bindings.items()}
        entries = inside.fingerprint.entries.items()
        material = {path: each for path, each in entries if not path.endswith(_IMMATERIAL)}
        self.layout = digest(material) if quantized else None
        """A digest of which weights are quantised, and how."""

    def is_unchanged(self) -> bool:
        """Whether the quantised weights still hold the same tensors and settings."""
        return not self.quantized or self._inside.changes.is_unchanged()
