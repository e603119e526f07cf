"""A store in a local folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from .. import manifest
from ..errors import StoreError
from ..manifest import Manifest
from . import card
from .base import Snapshot


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._label = str(root) if root.is_absolute() or str(root).startswith((".", "~")) else f"./{root}"
        self._root = root.expanduser().absolute()

    def __str__(self) -> str:
        return self._label

    def snapshot(self, revision: str | None = None) -> Snapshot | None:
        if revision is not None:
            raise StoreError(f"{self} is a folder, which has no revision {revision!r}. Leave `revision` out.")
        try:
            names = [path for path in self._root.iterdir() if not path.name.startswith(".")]
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(
                f"Cannot read the folder {self}: {error.strerror}. Choose another one."
            ) from error
        found = (path.parent for name in names for path in name.glob(f"*/{manifest.FILE}"))
        return Snapshot(frozenset((path.parent.name, path.name) for path in found), self._fetch)

    def check_writable(self) -> None:
        nearest = next(path for path in (self._root, *self._root.parents) if os.path.exists(path))  # noqa: PTH110
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise self._unwritable(error) from error

    def create(self) -> None:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error

    def publish(self, package: Path, built: Manifest) -> str:
        self.create()
        try:
            with FileLock(self._root / ".lock"):
                self._move_in(package, built)
        except OSError as error:
            raise self._unwritable(error) from error
        return f"{self}/{built.folder}"

    def _move_in(self, package: Path, built: Manifest) -> None:
        """All writing happens out of sight. What readers see changes by renames alone."""
        target, readme, scratch = self._root / built.folder, self._root / card.FILE, self._root / ".incoming"
        shutil.rmtree(scratch, ignore_errors=True)  # left by a publisher that was killed
        try:
            shutil.copytree(package, scratch / "new")
            text = readme.read_bytes().decode(errors="surrogateescape") if readme.exists() else None
            (scratch / card.FILE).write_bytes(
                card.updated(text, built, str(self)).encode(errors="surrogateescape")
            )
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                target.rename(scratch / "old")
            (scratch / "new").rename(target)
            (scratch / card.FILE).replace(readme)
        finally:
            if (scratch / "old").exists() and not target.exists():
                (scratch / "old").rename(target)
            shutil.rmtree(scratch, ignore_errors=True)

    def _fetch(self, path: str) -> Path:
        if not (self._root / path).is_file():
            raise manifest.DamagedError(
                f"{path} is missing from {self}. Build the package again with --force."
            )
        return self._root / path

    def _unwritable(self, error: OSError) -> StoreError:
        return StoreError(
            f"Cannot write to the folder {self}: {error.strerror or error}. "
            "Fix that, or choose another destination with --to."
        )
