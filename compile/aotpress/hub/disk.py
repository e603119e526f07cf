"""How much more may be written. A Space is ended at about 150 GB, while its filesystem shows terabytes."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ..environment import cache_folder, on_zerogpu
from ..errors import SetupError

_ZEROGPU_GB = 150
_UNCOUNTED_BYTES = 10e9
"""The part of a budget for the installed libraries, and for what a build writes while it runs."""
_SPARE_BYTES = 2e9


def budget() -> float | None:
    """In bytes."""
    if not (text := os.environ.get("AOTPRESS_DISK_GB", "").strip()):
        return _ZEROGPU_GB * 1e9 if on_zerogpu() else None
    with suppress(ValueError):
        if (gigabytes := float(text.upper().removesuffix("GB"))) > 0:
            return gigabytes * 1e9
    raise SetupError(f"AOTPRESS_DISK_GB is {text!r}. Write a number of gigabytes, like 150, or unset it.")


def free_for_downloads() -> float:
    """In bytes."""
    (hub_cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(hub_cache).free - _SPARE_BYTES
    if (limit := budget()) is None:
        return free
    inductor = Path(tempfile.gettempdir()).glob("torchinductor_*")
    caches = [hub_cache, Path(constants.HF_XET_CACHE), cache_folder(), *inductor]
    return min(free, limit - _UNCOUNTED_BYTES - _size_of(caches))


def _size_of(folders: Iterable[Path]) -> int:
    sizes = {}
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(OSError):  # it has gone meanwhile
            stat = path.stat()
            sizes[stat.st_dev, stat.st_ino] = stat.st_size  # the Hub's cache links to each file
    return sum(sizes.values())
