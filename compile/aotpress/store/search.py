"""Finds the public stores that have packages for a model. It reads cards and manifests, and loads nothing."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice

from huggingface_hub import HfApi

from ..errors import StoreError
from ..events import Log
from ..format.manifest import Manifest
from ..hub import requests
from . import card
from .hub import HubStore

_MAX_STORES = 50
_MAX_PACKAGES = 64
"""In one store."""


@dataclass(frozen=True)
class Found:
    """One config's packages in one store."""

    store: str
    commit: str
    variants: tuple[Manifest, ...]

    @property
    def owner(self) -> str:
        return self.store.split("/")[-2]

    @property
    def line(self) -> str:
        return (
            f'aotpress.load(pipe, "{self.store}", name="{self.variants[0].name}", revision="{self.commit}")'
        )


def find(model: str, log: Log) -> list[Found]:
    """`model` is a Hub id. The most downloaded stores come first."""
    stores = requests.call("search the Hub", lambda: list(islice(_stores(model), _MAX_STORES)))
    with ThreadPoolExecutor(8) as pool:
        return [each for some in pool.map(partial(_found_in, model=model, log=log), stores) for each in some]


def _stores(model: str) -> Iterator[str]:
    """The cards that version 0.1.0 wrote have no tag for their models, so each of those has to be read."""
    api, tag = HfApi(library_name="aotpress"), card.model_tag(model)
    for wanted in (tag, card.TAG):
        for prefix, listed in (("", api.list_datasets), ("models/", api.list_models)):
            for repo in listed(filter=wanted, sort="downloads", expand=["tags", "private"]):
                is_tagged = any(each.startswith(f"{card.TAG}:") for each in repo.tags or ())
                if not repo.private and (wanted == tag or not is_tagged):
                    yield f"{prefix}{repo.id}"


def _found_in(address: str, model: str, log: Log) -> list[Found]:
    try:
        if not ((listing := HubStore(address).listing()) and listing.commit):
            return []
        listed = set(card.folders_for(listing.fetch(card.FILE).read_bytes(), model))
    except StoreError as error:
        log.warning(f"{address} is left out. {error}")
        return []
    manifests = []
    for package in sorted(each for each in listing.packages if "/".join(each) in listed)[:_MAX_PACKAGES]:
        try:
            if (found := listing.complete_manifest(*package)) and str(found.model).lower() == model.lower():
                manifests.append(found)
        except StoreError as error:
            log.warning(f"a package of {address} is left out. {error}")
    by_name = groupby(manifests, key=lambda each: each.name)
    return [Found(address, listing.commit, tuple(variants)) for _, variants in by_name]
