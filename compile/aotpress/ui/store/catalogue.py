"""The published packages, page by page. The listing has their names. Only a page's manifests are read."""

from __future__ import annotations

import re
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from ...errors import DamagedError, NewerFormatError, StoreError
from ...format.manifest import Manifest
from ...hub import requests
from ...precision.presets import by_precision, split_name
from ...store import Listing, PackageId

PAGE_SIZE = 15
_WAIT_SECONDS = 0.6
_readers = ThreadPoolExecutor(8)


@dataclass(frozen=True)
class Problem:
    text: str
    is_damage: bool
    """Otherwise the package may be good, and only cannot be read."""


Package = Manifest | Problem | None
"""None while it is being read."""


@dataclass(frozen=True)
class Entry:
    """One family, built for one variant."""

    family: str
    variant: str
    packages: dict[str, Package]


@dataclass(frozen=True)
class CataloguePage:
    entries: list[Entry]
    number: int
    pages: int
    packages: int
    """On all the pages."""
    is_being_read: bool


class Catalogue:
    def __init__(self, listing: Listing | None = None, earlier: Catalogue | None = None) -> None:
        """Until a package has been read again, it is shown as the `earlier` catalogue found it."""
        self.late_readings = 0
        """Each changes a page that has been shown."""
        self._listing = listing
        self._readings: dict[PackageId, Future[Package]] = {}
        self._earlier = earlier._known() if earlier else {}
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, variant in listing.packages if listing else ():
            names[variant, split_name(name)[0]].append(name)
        ages = {variant: _age(variant) for variant, _ in names}
        self._names = {key: names[key] for key in sorted(names, key=lambda key: (ages[key[0]], *key))}

    def page(self, query: str, number: int) -> CataloguePage:
        """One page of the entries that have each word of `query` in a name or in their variant."""
        words = query.lower().split()
        found = [
            (key, names)
            for key, names in self._names.items()
            if not words or all(word in " ".join((key[0], *names)).lower() for word in words)
        ]
        pages = max(-(-len(found) // PAGE_SIZE), 1)
        number = min(max(number, 1), pages)
        shown = found[(number - 1) * PAGE_SIZE :][:PAGE_SIZE]
        late = self._await([(name, variant) for (variant, _), names in shown for name in names])
        entries = [
            Entry(
                family,
                variant,
                {name: self._now((name, variant)) for name in sorted(names, key=by_precision)},
            )
            for (variant, family), names in shown
        ]
        return CataloguePage(entries, number, pages, sum(len(names) for _, names in found), late)

    def find(self, package: PackageId) -> Package:
        self._await([package])
        return self._now(package)

    def _await(self, packages: list[PackageId]) -> bool:
        """Whether any is late."""
        for each in (late := wait(list(map(self._reading, packages)), _WAIT_SECONDS).not_done):
            each.add_done_callback(self._count)
        return bool(late)

    def _reading(self, package: PackageId) -> Future[Package]:
        if package not in self._readings:
            self._readings[package] = _readers.submit(self._read, package)
        return self._readings[package]

    def _read(self, package: PackageId) -> Package:
        try:
            with requests.on_rate_limit(None):
                return self._listing.complete_manifest(*package) if self._listing else None
        except StoreError as error:
            return Problem(str(error), isinstance(error, DamagedError | NewerFormatError))

    def _now(self, package: PackageId) -> Package:
        reading = self._readings[package]
        return reading.result() if reading.done() else self._earlier.get(package)

    def _known(self) -> dict[PackageId, Package]:
        return {package: self._now(package) for package in self._readings.copy()}

    def _count(self, _: object) -> None:
        self.late_readings += 1


def _age(variant: str) -> list[int]:
    """The newest torch comes first."""
    return [-int(each) for each in re.findall(r"\d+", variant.partition("-")[0])]
