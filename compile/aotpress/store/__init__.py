"""Where packages are kept: a folder, or a repo on the Hub."""

from __future__ import annotations

import os
from pathlib import Path

from ..environment import is_set
from ..hub.links import is_folder
from .base import Listing, PackageId, Store
from .folder import FolderStore

__all__ = ["Listing", "Location", "PackageId", "Store", "open_store"]

Location = str | os.PathLike[str]


def open_store(location: Location | None = None, token: str | None = None, private: bool = False) -> Store:
    """With `private`, a missing repo is created private, and a public one is not written to."""
    location = location or os.environ.get("AOTI_DATASET_REPO", "").strip() or "./packages"
    if is_folder(location):
        return FolderStore(Path(location))

    from .hub import HubStore

    return HubStore(str(location), token, private or is_set("AOTPRESS_PRIVATE"))
