"""Where an unfinished search keeps its files. Importing this does not import torch."""

from __future__ import annotations

import shutil
import time
from contextlib import suppress
from pathlib import Path

from ...environment import cache_folder
from ...format.manifest import BuildKey, digest

SHARED = "tuning-"
"""Starts the names of the files that go to the store between GPU calls: the journal and the pictures."""
_KEPT_SECONDS = 7 * 86400


def search_folder(build_key: BuildKey) -> Path:
    """Those of searches that were given up a week ago are removed."""
    for each in (root := cache_folder() / "tuning").glob("*"):
        with suppress(OSError):
            if each.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(each)
    return root / digest(build_key.model_dump())[:24]
