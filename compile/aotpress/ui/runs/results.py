"""What became of a run's packages since it made them."""

from __future__ import annotations

from dataclasses import dataclass

from ...building.workflow import Result
from ...environment import expected
from ...format.manifest import Manifest
from ..store.cache import StoreState
from .run import Item


@dataclass(frozen=True)
class ShownResult:
    item: Item
    package: Manifest | None = None
    is_deleted: bool = False
    is_being_read: bool = False

    @classmethod
    def of(cls, item: Item, stored: StoreState) -> ShownResult:
        """The store's word counts if it is newer than the result."""
        if item.status not in ("published", "skipped"):
            return cls(item)
        own = item.result.manifest if isinstance(item.result, Result) else None
        name, _, variant = (own.folder if own else item.name).partition("/")
        package = name, variant or expected().variant
        is_newer = bool(stored.read_at and item.ended and stored.read_at > item.ended)
        if not (stored.listing and package in stored.listing.packages):
            return cls(item, is_deleted=True) if is_newer else cls(item, own)
        found = stored.catalogue.find(package) if is_newer or not own else own
        return cls(item, found if isinstance(found, Manifest) else own, is_being_read=not (found or own))
