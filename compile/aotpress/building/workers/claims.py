"""ZeroGPU's main process only claims a GPU. Where a worker has another, the store remembers that."""

from __future__ import annotations

from contextlib import suppress

from pydantic import ValidationError

from ...environment import Environment, detect, on_zerogpu, set_worker_environment, worker_environment
from ...store import Listing, Store
from ...store.base import ZEROGPU


def recall(listing: Listing | None) -> None:
    """After a restart, so that what was built for the workers still counts as published."""
    if on_zerogpu() and not worker_environment() and (found := _recorded(listing)):
        set_worker_environment(found)


def record(store: Store) -> None:
    if (seen := worker_environment()) and seen.variant != (_recorded(store.listing()) or detect()).variant:
        store.amend({_path(): seen.model_dump_json(indent=1).encode()})


def _recorded(listing: Listing | None) -> Environment | None:
    if listing and _path() in listing.metadata_files:
        with suppress(ValidationError):  # the next worker replaces it
            return Environment.model_validate_json(listing.fetch(_path()).read_bytes())
    return None


def _path() -> str:
    return f"{ZEROGPU}/{detect().variant}.json"
