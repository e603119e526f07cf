"""What a search has measured so far, so that a later GPU call or a restart goes on from there."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from ...errors import StoreError
from ...format.record import Name
from ...store.graphs import GraphCache
from ..resume.folder import SHARED
from ..resume.results import Owner
from .plans import GraphTimes
from .search import Score, Split
from .survey import Survey
from .trajectory import Trajectory

_FILE = f"{SHARED}journal.json"


class Entry(BaseModel):
    label: str
    picture: Name | None = None
    scores: dict[Split, Score] = Field(default_factory=dict)


class Journal(BaseModel):
    owner: Owner
    steps: int = 0
    eager_seconds: dict[str, float] = Field(default_factory=dict)
    """By seed."""
    eager_picture: Name | None = None
    survey: Survey | None = None
    trajectory: Trajectory | None = None
    graphs: dict[str, GraphTimes] = Field(default_factory=dict)
    """By the digest of a precision. Timings differ between builds, and other ones would give other plans."""
    trials: dict[str, Entry] = Field(default_factory=dict)
    """By the digest of a plan."""

    @classmethod
    def open(cls, folder: Path, owner: Owner, cache: GraphCache, name: str, variant: str) -> Journal:
        """That of this disk, or of the store, or else a new one."""
        with suppress(StoreError, OSError, ValueError):
            if not (folder / _FILE).exists():
                cache.download_files(SHARED, name, variant, folder)
            found = cls.model_validate_json((folder / _FILE).read_bytes())
            pictures = filter(None, (found.eager_picture, *(each.picture for each in found.trials.values())))
            if owner.may_use(found.owner, cache.since) and all((folder / each).exists() for each in pictures):
                return found
        for each in folder.glob(f"{SHARED}*"):
            each.unlink()
        return cls(owner=owner)

    def save(self, folder: Path) -> None:
        (draft := folder / "journal.new").write_text(self.model_dump_json(), encoding="utf-8")
        draft.replace(folder / _FILE)
