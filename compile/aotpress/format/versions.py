"""The version of each stored format, and how data in an older one is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""From the data of one format to that of the next."""


class UnknownFormatError(ValueError):
    """No release has ever written this number."""


class FutureFormatError(ValueError):
    """A later release writes this number."""


@dataclass(frozen=True)
class Format:
    """A new format is one more upgrade function, so no number can be left without a way to read it."""

    upgrades: tuple[Upgrade, ...] = ()
    """The first reads format 1."""

    @property
    def current(self) -> int:
        return len(self.upgrades) + 1

    def upgraded(self, data: dict[str, Any]) -> dict[str, Any]:
        """`data` in the current format. Data without a number is in format 1."""
        written = data.get("format", 1)
        if isinstance(written, int) and written > self.current:
            raise FutureFormatError(
                f"has format {written}, and this aotpress reads up to {self.current}. Upgrade aotpress."
            )
        if written not in range(1, self.current + 1):
            raise UnknownFormatError(
                f"`format` is {written!r}, and has to be a number from 1 to {self.current}"
            )
        for upgrade in self.upgrades[int(written) - 1 :]:
            data = upgrade(data)
        return data | {"format": self.current}


def _without_operations(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 2 records what each graph's code did. For an older graph, a trial has to tell."""
    return manifest | {"graphs": [graph | {"operations": []} for graph in manifest["graphs"]]}


PACKAGE = Format((_without_operations,))
"""The format of manifests, fingerprints and the layout of a store."""
CONFIG = Format()
"""The format of TOML files."""
