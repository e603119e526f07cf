"""Where a build keeps what a later GPU call goes on from. Importing this does not import torch."""

from __future__ import annotations

import shutil
import time
from contextlib import suppress
from pathlib import Path

from ...environment import cache_folder
from ...format.manifest import BuildKey, digest

SHARED = "tuning-"
"""Starts the names of the files that go to the store between GPU calls: a search's journal and pictures."""
_KEPT_SECONDS = 7 * 86400


def folder_of(build_key: BuildKey) -> Path:
    return _root() / digest(build_key.model_dump())[:24]


def remove_abandoned() -> None:
    """The folders of builds that have not advanced for a week."""
    for each in _root().glob("*"):
        with suppress(OSError):
            if each.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(each)


def _root() -> Path:
    return cache_folder() / "unfinished"
