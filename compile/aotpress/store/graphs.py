"""Compiled graphs that later builds use again: on this disk, in packages, and of unfinished builds.

In each of those places, `KEY.graph.json` is beside the graph's binaries. It has their SHA-256, and the
store's signature, since a build runs them.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from pydantic import AwareDatetime, Field

from ..environment import cache_folder
from ..errors import DamagedError, StoreError
from ..events import Log
from ..format import symbols
from ..format.graph import CompiledGraph
from ..format.record import Record
from ..hub import requests
from .base import Listing, Store, unfinished_folder
from .folder import FolderStore

_SUFFIX = ".graph.json"
_KEPT = 200
"""The graphs on the disk, of a few megabytes each. Those that were used last stay."""

_Fetch = Callable[[str], Path]
"""From a file's name to a local copy."""


class CachedGraph(Record):
    key: str
    graph: CompiledGraph
    lora_failure: str | None = None
    """Why it has no form for LoRAs."""
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(timezone.utc))

    def renamed(self, name: str, modules: tuple[str, ...] = ()) -> CachedGraph:
        graph = self.graph.model_copy(update={"name": name, "modules": modules})
        return self.model_copy(update={"graph": graph})

    def signed(self, store: Store) -> bytes:
        content = self.model_dump_json()
        return _Signed(signature=store.sign(content.encode()), content=content).model_dump_json().encode()


class _Signed(Record):
    signature: str
    content: str


@dataclass(frozen=True)
class GraphCache:
    store: Store | None = None
    listing: Listing | None = None
    since: datetime | None = None
    """Graphs from before this are compiled anew."""

    @classmethod
    def cold(cls) -> GraphCache:
        return cls(since=datetime.now(timezone.utc))

    def has(self, key: str) -> bool:
        """By its record. `take` may still find its binaries damaged."""
        for store, fetch in self._places(key):
            with suppress(StoreError, OSError), requests.on_rate_limit(None):
                if self._is_usable(_read(key, store, fetch)):
                    return True
        return False

    def take(
        self, key: str, name: str, modules: tuple[str, ...], folder: Path, log: Log
    ) -> CachedGraph | None:
        """The graph with this key, under `name` and for `modules`. Its binaries are copied into `folder`."""
        for store, fetch in self._places(key):
            try:
                with requests.on_rate_limit(None):  # the GPU is waiting
                    if not self._is_usable(found := _read(key, store, fetch)):
                        continue
                    files = _files(found, ours := found.renamed(name, modules), fetch)
            except (StoreError, OSError) as error:
                log.warning(f"the cached graph for {name} is not used: {error}")
                continue
            for file, content in files.items():
                (folder / file).write_bytes(content)
            return ours
        return None

    def keep(self, entry: CachedGraph, folder: Path, log: Log) -> bool:
        """On this disk. `folder` has its binaries."""
        try:
            (disk := FolderStore(_folder())).create()
            disk.amend(_stored(entry, folder.joinpath, disk))
        except (StoreError, OSError) as error:
            log.warning(f"{entry.graph.name} is not cached: {error}")
            return False
        with suppress(OSError):  # another build has just removed one
            entries = sorted(_folder().glob(f"*{_SUFFIX}"), key=lambda each: each.stat().st_mtime)
            for each in entries[:-_KEPT]:
                self.forget(each.name.removesuffix(_SUFFIX))
        return True

    def forget(self, key: str) -> None:
        for file in _folder().glob(f"{key}.*"):
            file.unlink(missing_ok=True)

    def offer(self, entry: CachedGraph, package: Path) -> None:
        """`package` has its binaries, and is about to be published."""
        if self.store:
            (package / f"{entry.key}{_SUFFIX}").write_bytes(entry.signed(self.store))

    def upload(self, keys: Iterable[str], name: str, variant: str) -> None:
        """Those on this disk, for a build that may go on from an empty one. Publishing it removes them."""
        if self.store and (keys := [key for key in keys if (_folder() / f"{key}{_SUFFIX}").exists()]):
            files: dict[str, bytes] = {}
            for key in keys:
                entry = _read(key, FolderStore(_folder()), _folder().joinpath)
                files |= _stored(entry, _folder().joinpath, self.store)
            self.upload_files(files, name, variant)

    def upload_files(self, files: Mapping[str, bytes], name: str, variant: str) -> None:
        """Whatever else such a build needs."""
        if self.store and files:
            self.store.create()
            folder = unfinished_folder(name, variant)
            if not self.store.amend({f"{folder}/{file}": each for file, each in files.items()}):
                raise StoreError(f"{self.store} is gone.")

    def download_files(self, prefix: str, name: str, variant: str, folder: Path) -> None:
        """Those of `upload_files` whose names start so."""
        if listing := self.listing:
            with requests.on_rate_limit(None):
                for path in listing.metadata_files:
                    if path.startswith(f"{unfinished_folder(name, variant)}/{prefix}"):
                        shutil.copyfile(listing.fetch(path), folder / path.rpartition("/")[2])

    def _is_usable(self, entry: CachedGraph) -> bool:
        return not ((self.since and entry.created < self.since) or symbols.shortfall(entry.graph.needs))

    def _places(self, key: str) -> Iterator[tuple[Store, _Fetch]]:
        file = f"{key}{_SUFFIX}"
        if (_folder() / file).exists():
            with suppress(OSError):
                os.utime(_folder() / file)
            yield FolderStore(_folder()), _folder().joinpath
        if self.store and (listing := self.listing):
            packages = ("/".join(each) for each, files in listing.packages.items() if file in files)
            unfinished = (each.rpartition("/")[0] for each in listing.metadata_files if each.endswith(file))
            for folder in (*unfinished, *packages):
                yield self.store, partial(_fetch, listing, folder)


def _fetch(listing: Listing, folder: str, file: str) -> Path:
    return listing.fetch(f"{folder}/{file}")


def _folder() -> Path:
    return cache_folder() / "graphs"


def _read(key: str, store: Store, fetch: _Fetch) -> CachedGraph:
    try:
        signed = _Signed.model_validate_json(fetch(f"{key}{_SUFFIX}").read_bytes())
        if not hmac.compare_digest(signed.signature.encode(), store.sign(signed.content.encode()).encode()):
            raise DamagedError(f"its record in {store} has changed, or was written with another token")
        found = CachedGraph.model_validate_json(signed.content)
    except ValueError:
        raise DamagedError(f"its record in {store} is damaged") from None
    if found.key != key:
        raise DamagedError(f"its record in {store} is that of another graph")
    return found


def _files(entry: CachedGraph, renamed: CachedGraph, fetch: _Fetch) -> dict[str, bytes]:
    """Its binaries, under their new names."""
    files = {}
    for (file, expected), name in zip(entry.graph.binaries.items(), renamed.graph.binaries, strict=True):
        files[name] = fetch(file).read_bytes()
        if hashlib.sha256(files[name]).hexdigest() != expected:
            raise DamagedError(f"{file} does not have the SHA-256 that its record has")
    return files


def _stored(entry: CachedGraph, fetch: _Fetch, store: Store) -> dict[str, bytes]:
    """All its files, named after its key. The record comes last, so that it is written last."""
    renamed = entry.renamed(entry.key)
    return _files(entry, renamed, fetch) | {f"{entry.key}{_SUFFIX}": renamed.signed(store)}
