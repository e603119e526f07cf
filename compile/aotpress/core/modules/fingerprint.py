"""What decides whether two modules can share a graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ...format.manifest import digest

QUANTIZED = "#"
"""Marks the path of an entry that lies inside a quantised tensor."""


@dataclass(frozen=True)
class Fingerprint:
    """Manifests store the digests, so the entries and their spelling are part of the package format."""

    entries: dict[str, str]
    """By attribute path: classes, plain values, and the dtype and shape of each tensor."""

    @cached_property
    def digest(self) -> str:
        return digest(self.entries)

    @cached_property
    def unquantized_digest(self) -> str:
        """The digest that the module had before its weights were quantised."""
        return digest({path: entry for path, entry in self.entries.items() if QUANTIZED not in path})
