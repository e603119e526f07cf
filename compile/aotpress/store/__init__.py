"""Where packages are kept: a folder, or a dataset repo on the Hub."""

from __future__ import annotations

import os
from pathlib import Path

from .base import Snapshot, Store
from .folder import FolderStore

__all__ = ["Location", "Snapshot", "Store", "open_store"]

Location = str | os.PathLike[str]


def open_store(location: Location | None = None, token: str | None = None) -> Store:
    """A path, or text that starts with `.`, `/` or `~`, is a folder. Other text is a Hub repo."""
    location = location or os.environ.get("AOTI_DATASET_REPO", "").strip() or "./packages"
    if not isinstance(location, str) or location.startswith((".", "/", "~")):
        return FolderStore(Path(location))

    from .hub import HubStore

    return HubStore(location, token)
