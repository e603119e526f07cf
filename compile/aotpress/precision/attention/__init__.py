"""The registry of attention backends, which compute attention otherwise than torch does."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name

from .base import AttentionBackend

BACKENDS = {
    "8bit": "eight_bit:EightBit",
    "sparse": "sparse:BlockSparse",
}
"""From the name that configs and manifests use to `module:Class` in this package."""
FULL = "full"
"""In place of a backend's name, it leaves attention to torch."""


@cache
def backend(name: str) -> AttentionBackend:
    found: AttentionBackend = resolve_name(f"{__name__}.{BACKENDS[name]}")()
    return found
