"""What every store offers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .. import manifest
from ..manifest import Manifest


@dataclass(frozen=True)
class Snapshot:
    """A store's packages at one moment."""

    packages: frozenset[tuple[str, str]]
    """Name and variant of each."""
    fetch: Callable[[str], Path]
    """From a file's path in the store to a local copy."""

    def manifest(self, name: str, variant: str) -> Manifest | None:
        if (name, variant) not in self.packages:
            return None
        found = Manifest.read(self.fetch(f"{name}/{variant}/{manifest.FILE}"))
        if found.folder != f"{name}/{variant}":
            raise manifest.DamagedError(
                f"{name}/{variant} holds the package {found.folder}. Move it back, or build it again."
            )
        return found


class Store(Protocol):
    def snapshot(self, revision: str | None = None) -> Snapshot | None:
        """None if the store does not exist yet. One that cannot be reached raises StoreError."""

    def check_writable(self) -> None:
        """Raise StoreError if `publish` would be refused. Changes nothing."""

    def create(self) -> None:
        """Create the store, unless it exists."""

    def publish(self, package: Path, built: Manifest) -> str:
        """Add or replace one variant, all at once. Returns where it went."""
