"""The logs of failed builds in the store. Each starts with a line that has its time and its cause."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from ...errors import StoreError
from ...store import Listing
from ...store.base import FAILED
from .record import now

_MOST = 40
_FIRST_LINE = re.compile(r"Failed at (?P<when>[\d-]+ [\d:]+ UTC): (?P<cause>.*)")
_ERROR_LINE = re.compile(r"^\[\S+\] error: (?P<cause>.*)", re.MULTILINE)


@dataclass(frozen=True)
class Failure:
    path: str
    name: str
    variant: str
    when: str | None
    cause: str | None


def failure_text(cause: str, log: str) -> bytes:
    return f"Failed at {now():%Y-%m-%d %H:%M} UTC: {' '.join(cause.split())}\n\n{log}".encode(
        errors="replace"
    )


def failures_in(listing: Listing) -> list[Failure]:
    paths = [path for path in map(PurePosixPath, sorted(listing.metadata_files)) if path.parts[0] == FAILED]
    return sorted((_read(listing, path) for path in paths[:_MOST]), key=lambda each: each.when or "")[::-1]


def _read(listing: Listing, path: PurePosixPath) -> Failure:
    """The first release wrote no such line."""
    try:
        text = listing.fetch(str(path)).read_text(encoding="utf-8", errors="replace")
    except (StoreError, OSError):
        text = ""
    found = match.groupdict() if (match := _FIRST_LINE.match(text) or _ERROR_LINE.search(text)) else {}
    return Failure(str(path), path.parent.name, path.stem, found.get("when"), found.get("cause"))
