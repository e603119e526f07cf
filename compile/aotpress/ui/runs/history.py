"""Keeps the records of runs: at once on this disk, and soon in the store, since a Space's disk is erased."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import PurePosixPath

from pydantic import ValidationError

from ...environment import cache_folder
from ...errors import StoreError
from ...format.manifest import digest
from ...hub import requests
from ...store import Listing, Store
from ...store.base import RUNS
from ...store.folder import FolderStore
from .record import RunRecord

KEPT = 30
_LOG_INTERVAL = timedelta(minutes=2)
"""The Hub limits commits, so a growing log is sent no more often."""
_DELAY_SECONDS = 2
"""A run that only skips is over by then, and makes one commit."""


class RunHistory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._disk = FolderStore(cache_folder() / "runs" / digest(store.address)[:16])
        self._records: dict[str, RunRecord] = {}
        self._sent: dict[str, RunRecord] = {}
        """What the store is known to have."""
        self._dropped: set[str] = set()
        self._lock, self._sending = threading.Lock(), threading.Lock()
        with suppress(StoreError):
            self._take(self._read(self._disk.listing()))

    @property
    def records(self) -> list[RunRecord]:
        """The latest first."""
        return [each for _, each in sorted(self._records.copy().items(), reverse=True)]

    def read(self, listing: Listing | None) -> None:
        self._sent |= (found := self._read(listing))
        self._take(found)
        self.send_soon()

    def note(self, record: RunRecord) -> None:
        self._take({record.id: record})
        with self._lock, suppress(StoreError):  # the store has it too
            self._disk.create()
            self._disk.amend(self._changes({record.id: self._records.get(record.id, record)}))

    def send(self) -> None:
        """A store that does not exist is not created for this."""
        with self._sending, requests.on_rate_limit(None):
            if (unsent := self._unsent()) and self._store.amend(self._changes(unsent)):
                self._sent |= unsent

    def require_sent(self) -> None:
        self.send()
        if any(each.id not in self._sent for each in self.records[:1]):
            raise StoreError(
                f"{self._store} was not found, so the run could not be recorded. Start it again."
            )

    def send_soon(self) -> None:
        def send() -> None:
            time.sleep(_DELAY_SECONDS)
            with suppress(StoreError):  # the next reading of the store tries again
                self.send()

        if self._unsent():
            threading.Thread(target=send, daemon=True).start()

    def _unsent(self) -> dict[str, RunRecord]:
        return {each.id: each for each in self.records if _is_due(each, self._sent.get(each.id))}

    def _take(self, records: dict[str, RunRecord]) -> None:
        with self._lock:
            known = self._records
            newer = {
                key: each for key, each in records.items() if known.get(key, each).updated <= each.updated
            }
            ordered = sorted((known | newer).items(), reverse=True)
            self._records = dict(ordered[:KEPT])
            self._dropped |= dict(ordered[KEPT:]).keys()

    def _changes(self, records: dict[str, RunRecord]) -> dict[str, bytes | None]:
        written = {key: each.model_dump_json(indent=1).encode() for key, each in records.items()}
        files = written | dict.fromkeys(self._dropped - written.keys())
        return {f"{RUNS}/{key}.json": content for key, content in files.items()}

    def _read(self, listing: Listing | None) -> dict[str, RunRecord]:
        found = {}
        for path in map(PurePosixPath, listing.metadata_files if listing else ()):
            known = self._sent.get(path.stem)
            if listing and path.parts[0] == RUNS and not (known and known.is_over):
                with suppress(ValidationError, StoreError, OSError):  # another release's, or gone meanwhile
                    record = RunRecord.model_validate_json(listing.fetch(str(path)).read_bytes())
                    found[record.id] = record
        return found


def _is_due(record: RunRecord, sent: RunRecord | None) -> bool:
    if sent is None or record.updated - sent.updated > _LOG_INTERVAL:
        return True
    published = [sum(item.status == "published" for item in each.items) for each in (record, sent)]
    goes_on = record.state == sent.state == "running" and published[0] == published[1]
    return sent.updated < record.updated and not goes_on
