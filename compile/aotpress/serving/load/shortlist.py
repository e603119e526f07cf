"""Reads the manifests that matter to a model. A store's listing rules out the others without a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from ...errors import StoreError
from ...format.manifest import MARKER, Manifest, marker
from ...store import Listing, PackageId
from .patcher import Patcher

_MAX_SIMILAR = 8
"""Each costs a request and a trace."""


def shortlist(
    listing: Listing, packages: Sequence[PackageId], patcher: Patcher, wanted: Callable[[Manifest], bool]
) -> list[Manifest]:
    """Those that may fit, and for modules that none fits, one that can say why."""
    found: dict[PackageId, Manifest] = {}

    def read(some: Iterable[PackageId]) -> None:
        for package in some:
            try:
                if manifest := listing.manifest(*package):
                    found[package] = manifest
            except StoreError as error:
                patcher.reasons.append(str(error))

    def served() -> set[str]:
        return {path for each in found.values() if wanted(each) for path in patcher.served_by(each)}

    modules = {each: paths for each in packages if (paths := patcher.modules_for(listing.packages[each]))}
    paths = set[str]().union(*modules.values())
    ours = {marker(each.digest) for path in paths for each in patcher.structures(path)}
    markers = {each: {file for file in listing.packages[each] if file.endswith(MARKER)} for each in modules}
    read(each for each in modules if markers[each] & ours or not markers[each])  # format 1 may have none
    rest = [each for each in modules if markers[each] and not markers[each] & ours]

    # A module of another structure may make the same operations. Then it has the same weights, for one.
    unserved = paths - served()
    similar = {name for path in unserved for name in patcher.weight_markers(path)}
    read([each for each in rest if markers[each] & similar][:_MAX_SIMILAR])
    rest = [each for each in rest if each not in found]

    done = served().union(*(modules[each] for each in found if wanted(found[each])))
    for package in rest:
        if modules[package] - done:
            read([package])
            done |= modules[package]
    if not served():  # a Space may have its own copy of a library's classes, under other names
        others = (each for each in packages if each not in modules)
        read(
            islice(
                (each for each in others if patcher.may_have_renamed(listing.packages[each])), _MAX_SIMILAR
            )
        )
    return [found[package] for package in packages if package in found and wanted(found[package])]
