"""A config as files that build the same package on another machine."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import tomli_w

from ..format import versions
from ..hub.links import is_folder
from .schema import PRECISION_KEYS, Config


def portable_files(config: Config) -> dict[str, bytes]:
    """`NAME.toml`, with all that it extends written out, the pictures beside it, and its `setup`."""
    table = config.model_dump(
        mode="json", by_alias=True, exclude_defaults=True, exclude={"name", *PRECISION_KEYS}
    )
    pictures = {name: config.path(name) for name in _values(table["examples"], "picture") if _is_beside(name)}
    found = {str(PurePosixPath(name)): path.read_bytes() for name, path in pictures.items() if path.is_file()}
    text = tomli_w.dumps({"format": versions.CONFIG.current} | table | config.portable_setup)
    return found | config.setup_files | {f"{config.name}.toml": text.encode()}


def local_dependencies(config: Config) -> list[str]:
    """The paths on this machine that it needs beyond those files."""
    table = config.settings()
    pictures = _values(table.pop("examples"), "picture")
    table.pop("random", None)
    table.pop("setup_files", None)
    folders = filter(is_folder, (*_values(table, "model"), *_values(table, "backbone")))
    return [*folders, *(name for name in pictures if not (_is_beside(name) and config.path(name).is_file()))]


def _is_beside(name: str) -> bool:
    return not name.startswith(("/", "~")) and ".." not in name.split("/")


def _values(data: Any, key: str) -> Iterator[str]:
    if isinstance(data, dict) and isinstance(data.get(key), str):
        yield data[key]
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _values(item, key)
