"""What the page knows of the store and the machine. It is read in the background, so no tab waits for it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from pathlib import PurePosixPath

from ...building.checks import doctor
from ...building.checks.doctor import Finding
from ...building.workers import claims
from ...building.workflow import kept_names
from ...config import Config, model_files, parse_config, read_config, shipped, suggestion
from ...config.precisions import offered
from ...environment import expected, split_list
from ...errors import ConfigError, StoreError
from ...format.manifest import Manifest
from ...hub import requests
from ...store import Listing, PackageId, Store
from ...store.base import ADDED
from ..auth import access
from ..runs.failures import Failure, failures_in
from ..runs.record import now
from .catalogue import Catalogue
from .rows import Rows, rows_in, unknown_rows

_FRESH_SECONDS = 60
_RETRY_SECONDS = 5
_FIRST_READ_SECONDS = 5
"""After the start. Then the page does without the store until that answers."""
_PATIENCE_SECONDS = 10
_LIST = "AOTPRESS_CONFIGS"


@dataclass(frozen=True, eq=False)
class StoreState:
    configs: Mapping[str, Config]
    """Preselected ones first, tiny ones last."""
    preselected: Sequence[str]
    rows: Rows
    problems: Sequence[Finding] = ()
    added: Mapping[str, str] = field(default_factory=dict)
    """The texts of the added configs, whether they parse or not."""
    unreadable: str | None = None
    """Why the store cannot be read now. The rest is then as it was last seen."""
    read_at: datetime | None = None
    """When the reading began."""
    kept: Sequence[str] = ()
    """Builds that wait for their upload, whose configs are unknown since the store cannot be read."""
    listing: Listing | None = None
    catalogue: Catalogue = field(default_factory=Catalogue)
    failures: Sequence[Failure] = ()

    def without_answer(self, why: str) -> StoreState:
        rows = {
            choice: [replace(row, status="unknown", reason=None, faster_build=None) for row in each]
            for choice, each in self.rows.items()
        }
        kept = [name for name in kept_names() if name not in self.configs]
        return replace(self, rows=rows, unreadable=why, kept=kept)


class StoreCache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.on_reading: Callable[[Listing | None], object] = lambda _: None
        """It gets None if there is no store, or no answer."""
        self.files = model_files().keys()
        self.shipped: dict[str, Config] = {}
        """The configs in those files, and their precisions."""
        self._broken: list[Finding] = []
        for name in shipped():
            try:
                self.shipped[name] = read_config(name)
            except ConfigError as error:
                self._broken.append(Finding("config", f"{name} is left out", str(error)))
        configs = _ordered(self.shipped, preselected := _preselected(self.shipped, []))
        self._stored = StoreState(configs, preselected, unknown_rows(configs.values()))
        self._lock = threading.Lock()
        self._has_read = threading.Event()
        self._first_read_deadline = time.monotonic() + _FIRST_READ_SECONDS
        self._due = 0.0

    @property
    def stored(self) -> StoreState:
        self._has_read.wait(self._first_read_deadline - time.monotonic())
        return self._stored

    @property
    def configs(self) -> Mapping[str, Config]:
        """As they are known now, without waiting for the first reading."""
        return self._stored.configs

    @property
    def is_unreadable(self) -> bool:
        return self._stored.unreadable is not None

    def refresh_soon(self) -> None:
        if time.monotonic() >= self._due and not self._lock.locked():
            self._due = time.monotonic() + _RETRY_SECONDS
            self.refresh_within(0)

    def refresh_within(self, seconds: float) -> None:
        """It goes on in the background if it takes longer."""
        (thread := threading.Thread(target=self.refresh, daemon=True)).start()
        thread.join(seconds)

    def refresh(self) -> None:
        with self._lock, requests.on_rate_limit(None):  # the next refresh comes soon enough
            listing, began = None, now()
            try:
                listing = self._listed()
                self._stored = self._read(listing, began)
            except StoreError as error:
                self._stored = self._stored.without_answer(str(error))
            self._due = time.monotonic() + (_RETRY_SECONDS if self._stored.unreadable else _FRESH_SECONDS)
            try:
                self.on_reading(listing)
            finally:
                self._has_read.set()

    def _listed(self) -> Listing | None:
        began = time.monotonic()

        def say_if_late() -> None:
            if time.monotonic() - began > _PATIENCE_SECONDS and not self._stored.unreadable:
                self._stored = self._stored.without_answer(f"It has not answered for {_PATIENCE_SECONDS} s.")

        with requests.interruptible(say_if_late):
            listing = self.store.listing()
        return listing and _CachingListing.of(listing)

    def _read(self, listing: Listing | None, began: datetime) -> StoreState:
        claims.recall(listing)
        problems = [*self._broken, *_setup_problems(self.store)]
        texts = _added_texts(listing) if listing else {}
        texts = {name: text for name, text in texts.items() if name not in self.files}
        configs = _parsed(texts, problems)
        configs |= {name: each for name, each in self.shipped.items() if name not in texts}
        configs = _ordered(configs, preselected := _preselected(configs, problems))
        return StoreState(
            configs,
            preselected,
            rows_in(listing, configs.values()),
            problems,
            added=texts,
            read_at=began,
            listing=listing,
            catalogue=Catalogue(listing, self._stored.catalogue),
            failures=failures_in(listing) if listing else (),
        )


@dataclass(frozen=True)
class _CachingListing(Listing):
    manifests: dict[PackageId, Manifest | None] = field(default_factory=dict)

    @classmethod
    def of(cls, listing: Listing) -> Listing:
        return replace(cls(**vars(listing)), fetch=cache(listing.fetch))

    def complete_manifest(self, name: str, variant: str) -> Manifest | None:
        if (name, variant) not in self.manifests:
            self.manifests[name, variant] = super().complete_manifest(name, variant)
        return self.manifests[name, variant]


def _added_texts(listing: Listing) -> dict[str, str]:
    paths = (path for path in map(PurePosixPath, sorted(listing.metadata_files)) if path.parts[0] == ADDED)
    return {
        path.stem: listing.fetch(str(path)).read_text(encoding="utf-8", errors="replace") for path in paths
    }


def _parsed(texts: Mapping[str, str], problems: list[Finding]) -> dict[str, Config]:
    configs = {}
    for name, text in texts.items():
        try:
            configs[name] = parse_config(text, name)
            for each in offered(configs[name]):
                if f"{name}-{each}" not in texts:
                    configs[f"{name}-{each}"] = parse_config(text, name, each)
        except ConfigError as error:
            problems.append(Finding("config", f"{ADDED}/{name}.toml is left out", str(error)))
    return configs


def _ordered(configs: Mapping[str, Config], preselected: Sequence[str]) -> dict[str, Config]:
    order = sorted(configs, key=lambda name: (name not in preselected, name.startswith("tiny-")))
    return {name: configs[name] for name in order}


def _preselected(configs: Mapping[str, Config], problems: list[Finding]) -> list[str]:
    names = split_list(os.environ.get(_LIST)) or ["flux-dev" if expected().cuda else "ddpm-cifar10"]
    names = [name.removesuffix(".toml") for name in names]
    problems += [
        Finding(
            "config", f"{_LIST} names {name}, which is no config", suggestion(name, configs, list_all=False)
        )
        for name in names
        if name not in configs
    ]
    return [name for name in names if name in configs and not name.startswith("tiny-")]


def _setup_problems(store: Store) -> list[Finding]:
    findings = [*doctor.check_machine(expected()), doctor.check_store(store)]
    if access.space() and not access.can_sign_in():
        cure = "Add `hf_oauth: true` to the front matter of the Space's README.md."
        findings.append(Finding("access", "Nobody can sign in, so the page cannot start a build", cure))
    return [finding for finding in findings if finding.cure]
