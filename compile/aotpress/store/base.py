"""What every store offers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from ..errors import DamagedError
from ..format import manifest
from ..format.manifest import Manifest
from ..format.record import NAME_PATTERN

PackageId = tuple[str, str]
"""A name and a variant."""
Visibility = Literal["public", "gated", "private"]

# Metadata folders. No package's name starts like theirs.
ADDED = "_added"
"""`NAME.toml`: a config that was added on the page."""
FAILED = "_failed"
"""`NAME/VARIANT.log`: the log of a build that failed since that package was last published."""
JOBS = "_jobs"
"""`SHA256.zip`: the source and the configs that some Jobs were given."""
ZEROGPU = "_zerogpu"
"""`VARIANT.json`: what a worker really was, where ZeroGPU had claimed that variant."""
RUNS = "_runs"
"""`ID.json`: one of the page's latest runs, with the end of its log."""
UNFINISHED = "_unfinished"
"""`NAME.VARIANT/`: the graphs of a build that needs another GPU call."""
SELF_TEST = "_self_test"
"""`report.txt`: the latest self-test's report."""


def _nothing(*_: object) -> None:
    return None


@dataclass(frozen=True)
class Listing:
    """A store's packages at one moment. It can be sent to a worker."""

    packages: Mapping[PackageId, list[str]]
    """With the names of their files."""
    fetch: Callable[[str], Path]
    """From a file's path in the store to a local copy."""
    save_as_fallback: Callable[[], None] = _nothing
    """Makes what has been fetched the fallback for when the store cannot be reached."""
    metadata_files: Sequence[str] = ()
    """Paths of the files in the metadata folders."""
    visibility: Visibility = "public"
    sha256: Callable[[str], str | None] = _nothing
    """A file's SHA-256, if that is known without a download. Raises DamagedError if it is missing."""
    commit: str | None = None

    def manifest(self, name: str, variant: str) -> Manifest | None:
        if (name, variant) not in self.packages:
            return None
        found = Manifest.read(self.fetch(f"{name}/{variant}/{manifest.FILE}"))
        if found.folder != f"{name}/{variant}":
            raise DamagedError(
                f"{name}/{variant} holds the package {found.folder}. Move it back, or build it again."
            )
        return found

    def complete_manifest(self, name: str, variant: str) -> Manifest | None:
        """Like `manifest`, but a package that has lost a file which loading needs raises DamagedError."""
        if found := self.manifest(name, variant):
            for file, expected in found.binaries.items():
                if self.sha256(path := f"{found.folder}/{file}") not in (None, expected):
                    raise DamagedError(
                        f"{path} does not have the SHA-256 that its manifest records. Build it again."
                    )
            for path in found.stock.files if found.stock else ():
                self.sha256(path)
        return found


class Store(Protocol):
    private: bool
    """Whether it was asked to be private. A listing says whether it is."""

    @property
    def address(self) -> str:
        """What finds it from any folder."""

    @property
    def url(self) -> str | None: ...

    def listing(self, revision: str | None = None) -> Listing | None:
        """None if the store does not exist yet. One that cannot be reached raises StoreError."""

    def visibility(self) -> Visibility | None:
        """Without its listing. None if the Hub knows no such repo, which it also says of a private one."""

    def fallback(self, revision: str | None) -> Listing | None:
        """The listing that was last kept, without asking the store."""

    def check_writable(self) -> None:
        """Raise StoreError if `publish` would be refused. Changes nothing."""

    def create(self) -> None:
        """Create the store, unless it exists."""

    def publish(self, package: Path, built: Manifest) -> str:
        """Add or replace one variant, all at once. Returns where it went."""

    def write_file(self, path: str, content: bytes) -> None:
        """Write one file in a metadata folder."""

    def add_file(self, path: str, content: bytes) -> bool:
        """As `write_file`. If another file is at that path, it writes nothing and gives False."""

    def amend(self, files: Mapping[str, bytes | None]) -> bool:
        """Write files in the metadata folders, and delete those with None. False if there is no store."""

    def sign(self, content: bytes) -> str:
        """A digest. On the Hub, where others may write too, only this token gives it."""

    def remove(self, package: PackageId) -> None:
        """Delete one variant, with its row in the card."""


def failure_log(name: str, variant: str) -> str:
    return f"{FAILED}/{name}/{variant}.log"


def unfinished_folder(name: str, variant: str) -> str:
    return f"{UNFINISHED}/{name}.{variant}"


def metadata_files_in(paths: Iterable[str]) -> list[str]:
    name = NAME_PATTERN
    pattern = re.compile(
        rf"{ADDED}/{name}\.toml|{FAILED}/{name}/{name}\.log|(?:{ZEROGPU}|{RUNS})/{name}\.json"
        rf"|{UNFINISHED}/[^/]+/{name}"
    )
    return list(filter(pattern.fullmatch, paths))


def require_complete(package: Path, built: Manifest) -> None:
    """Publishing removes the package that is there, so what takes its place has to be whole."""
    if Manifest.read_complete(package).folder != built.folder:
        raise DamagedError(f"{package} does not hold {built.folder}. Build the package again.")


def missing(path: str, store: Store) -> DamagedError:
    return DamagedError(f"{path} is missing from {store}. Build the package again.")


def packages_in(paths: Iterable[str]) -> dict[PackageId, list[str]]:
    """From all the files of a store. A folder without a manifest, or with an odd name, is no package."""
    folders = defaultdict(list)
    for path in paths:
        folder, _, file = path.rpartition("/")
        folders[folder].append(file)
    package = re.compile(f"({NAME_PATTERN})/({NAME_PATTERN})")
    return {
        (found[1], found[2]): files
        for folder, files in folders.items()
        if manifest.FILE in files and (found := package.fullmatch(folder))
    }
