"""Reads the manifests that matter to a model. A store's listing rules out the others without a request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ...errors import StoreError
from ...format import structure_file
from ...format.graph import lora_file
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

    def served(quantizing: bool) -> set[str]:
        usable = (each for each in found.values() if wanted(each) and (quantizing or not each.quantization))
        return {path for each in usable for path in patcher.served_by(each)}

    modules = {each: paths for each in packages if (paths := patcher.modules_for(listing.packages[each]))}
    may_be_format_1 = not all(
        any(file.endswith(lora_file("")) for file in listing.packages[each]) for each in modules
    )
    paths = set[str]().union(*modules.values())
    structures = [each for path in paths for each in patcher.structures(path, may_be_format_1)]
    entries = {each.fingerprint.digest: each.fingerprint.entries for each in structures}
    ours = {*map(marker, entries), *map(structure_file.blob_id, entries.values())}
    markers = {each: _markers(listing, each) for each in modules}
    read(each for each in modules if markers[each] & ours)
    rest = [each for each in modules if not markers[each] & ours]

    # A module of another structure may make the same operations. Then it has the same weights, for one.
    unserved = paths - served(quantizing=True)
    similar = {name for path in unserved for name in patcher.weight_markers(path)}
    read([each for each in rest if markers[each] & similar][:_MAX_SIMILAR])
    rest = [each for each in rest if each not in found]

    # Without markers, only its manifest says whether a package fits once the model is quantised.
    equivalent: dict[object, list[PackageId]] = defaultdict(list)
    done = served(quantizing=False)
    for package in rest:
        if modules[package] - done and not any(name.endswith(MARKER) for name in markers[package]):
            equivalent[markers[package] or package].append(package)
    for first, *others in equivalent.values():
        read([first])
        if first not in found or patcher.served_by(found[first]):
            read(others)

    done = served(quantizing=True).union(*(modules[each] for each in found if wanted(found[each])))
    for package in rest:
        if modules[package] - done and any(name.endswith(MARKER) for name in markers[package]):
            read([package])
            done |= modules[package]
    return [found[package] for package in packages if package in found and wanted(found[package])]


def _markers(listing: Listing, package: PackageId) -> frozenset[str]:
    """A package's markers. Where it has none, git's hashes of its structure files."""
    files = listing.packages[package]
    structures = ("/".join((*package, file)) for file in files if file.endswith(structure_file.SUFFIX))
    markers = frozenset(file for file in files if file.endswith(MARKER))
    return markers or frozenset(filter(None, map(listing.blob_ids.get, structures)))
