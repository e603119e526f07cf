"""A store in a local folder."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from ..errors import StoreError
from ..format import manifest
from ..format.manifest import Manifest
from . import card
from .base import (
    Listing,
    PackageId,
    Visibility,
    failure_log,
    metadata_files_in,
    missing,
    packages_in,
    require_complete,
    unfinished_folder,
)


class FolderStore:
    private = False

    def __init__(self, root: Path) -> None:
        self._label = str(root) if root.is_absolute() or str(root).startswith((".", "~")) else f"./{root}"
        self._root = root.expanduser().absolute()

    def __str__(self) -> str:
        return self._label

    @property
    def address(self) -> str:
        return str(self._root)

    @property
    def url(self) -> None:
        return None

    def listing(self, revision: str | None = None) -> Listing | None:
        if revision is not None:
            raise StoreError(f"{self} is a folder, which has no revision {revision!r}. Leave `revision` out.")
        try:
            names = [name for name in os.listdir(self._root) if not name.startswith(".")]  # noqa: PTH208
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(
                f"Cannot read the folder {self}: {error.strerror}. Choose another one."
            ) from error
        folders = [path for name in names for path in self._inside(name)]
        files = [*folders, *(path for folder in folders for path in self._inside(folder))]
        return Listing(
            packages_in(files), self._fetch, metadata_files=metadata_files_in(files), sha256=self._sha256
        )

    def visibility(self) -> Visibility:
        return "public"

    def fallback(self, revision: str | None) -> None:
        return None

    def check_writable(self) -> None:
        nearest = next(path for path in (self._root, *self._root.parents) if os.path.exists(path))  # noqa: PTH110
        with self._writing():
            tempfile.TemporaryFile(dir=nearest).close()

    def create(self) -> None:
        with self._writing():
            self._root.mkdir(parents=True, exist_ok=True)

    def publish(self, package: Path, built: Manifest) -> str:
        require_complete(package, built)
        self.create()
        with self._writing(), FileLock(self._root / ".lock"):
            self._move_in(package, built)
            variant = built.environment.variant
            (self._root / failure_log(built.name, variant)).unlink(missing_ok=True)
            shutil.rmtree(self._root / unfinished_folder(built.name, variant), ignore_errors=True)
        return f"{self}/{built.folder}"

    def write_file(self, path: str, content: bytes) -> None:
        target = self._root / path
        with self._writing():
            target.parent.mkdir(parents=True, exist_ok=True)
            (draft := target.with_name(f".{target.name}")).write_bytes(content)
            draft.replace(target)

    def add_file(self, path: str, content: bytes) -> bool:
        self.create()
        with self._writing(), FileLock(self._root / ".lock"):
            if (self._root / path).exists():
                return (self._root / path).read_bytes() == content
            self.write_file(path, content)
        return True

    def amend(self, files: Mapping[str, bytes | None]) -> bool:
        if not self._root.is_dir():
            return False
        for path, content in files.items():
            if content is not None:
                self.write_file(path, content)
                continue
            with self._writing():
                (self._root / path).unlink(missing_ok=True)
        return True

    def sign(self, content: bytes) -> str:
        return hashlib.sha256(content).hexdigest()

    def remove(self, package: PackageId) -> None:
        folder, readme, scratch = "/".join(package), self._root / card.FILE, self._root / ".incoming"
        with self._writing(), FileLock(self._root / ".lock"):
            self._tidy(scratch)
            scratch.mkdir()
            (self._root / folder).rename(scratch / "removed")
            self._tidy(scratch)
            if readme.exists():
                self.write_file(card.FILE, card.without(readme.read_bytes(), folder))

    def _inside(self, folder: str) -> list[str]:
        """Not by `Path.glob`, which takes seconds for thousands of packages."""
        try:
            return [f"{folder}/{name}" for name in os.listdir(f"{self._root}/{folder}")]  # noqa: PTH208
        except OSError:  # a file, or gone meanwhile
            return []

    def _move_in(self, package: Path, built: Manifest) -> None:
        """All writing happens out of sight. What readers see changes by renames alone."""
        target, readme, scratch = self._root / built.folder, self._root / card.FILE, self._root / ".incoming"
        self._tidy(scratch)  # after a publisher that was killed
        try:
            shutil.copytree(package, scratch / "new")
            text = readme.read_bytes() if readme.exists() else None
            (scratch / card.FILE).write_bytes(card.updated(text, built, str(self)))
            target.parent.mkdir(exist_ok=True)
            (old := scratch / "old" / built.folder).parent.mkdir(parents=True)
            # The card goes first: after a kill here the package is missing, so a rerun finishes both.
            (scratch / card.FILE).replace(readme)
            if target.exists():
                target.rename(old)
            (scratch / "new").rename(target)
        finally:
            self._tidy(scratch)

    def _tidy(self, scratch: Path) -> None:
        """Put back a package that was moved aside and never replaced."""
        for old in scratch.glob("old/*/*"):
            if not (home := self._root / old.parent.name / old.name).exists():
                old.rename(home)
        shutil.rmtree(scratch, ignore_errors=True)

    def _fetch(self, path: str) -> Path:
        if not (self._root / path).is_file():
            raise missing(path, self)
        return self._root / path

    def _sha256(self, path: str) -> str:
        file = self._fetch(path)
        return _sha256_as_of(file, file.stat().st_ctime_ns)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"Cannot write to the folder {self}: {error.strerror or error}"
            raise StoreError(cause, "Fix that, or choose another destination.") from error


@lru_cache(maxsize=65536)
def _sha256_as_of(file: Path, _changed: int) -> str:
    """The page looks at every package once a minute."""
    return manifest.sha256(file)
