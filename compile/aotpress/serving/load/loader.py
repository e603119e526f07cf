"""`load` and `unload`: find the published packages that fit a model, and patch it with them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...core.collector import collect_once, without_collections
from ...core.modules.components import components, named_modules
from ...environment import detect, expected, on_zerogpu
from ...errors import StoreError, UnreachableError
from ...format.manifest import Manifest
from ...hub import requests
from ...hub.links import folder_cure
from ...precision.emulation import outside_emulation
from ...store import Listing, Location, PackageId, Store, open_store
from .. import postprocessing, text_attention, warmup
from ..guard.candidate import Fetch
from ..guard.guard import Guard, guard_of, guards_of
from ..lossy import plan as lossy
from ..report import CombinedReport, Report
from .patcher import Patcher
from .shortlist import shortlist

_NAME_A_SOURCE = 'Name where the packages are, as in `aotpress.load(pipe, "owner/dataset-repo")`.'

_reports: WeakKeyDictionary[torch.nn.Module, Report] = WeakKeyDictionary()


def load(
    model: Any,
    source: Location | None = None,
    *,
    name: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    strict: bool = False,
) -> Report:
    """Make `model`, a pipeline or a module, run the compiled graphs published in `source`.

    Whatever no graph is certain to get right runs eager, and the report says why. With `strict=True` it
    raises instead: LoadError here, and GuardError from a call. A quantised package quantises the model.
    """
    with without_collections():
        return remember(model, search(model, source, name, revision, token).apply(strict))


def report(model: Any) -> Report:
    """The live report of all that `load` and `optimize_pipeline_` did to `model`. Print it for a summary."""
    found: dict[int, tuple[str, Report]] = {}
    for path, module in named_modules(model).items():
        if guard := guard_of(module):
            prefix = path.removesuffix(guard.path) if path.endswith(guard.path) else ""
            found[id(guard.report)] = prefix, guard.report
        if module in _reports:
            found.setdefault(id(_reports[module]), ("", _reports[module]))
    if not found:
        return Report(reasons=["No package is loaded. Call `aotpress.load`."])
    parts = list(found.values())
    return CombinedReport(parts) if parts[1:] else parts[0][1]


def remember(model: Any, found: Report) -> Report:
    """So that `report` has it also where nothing was patched."""
    for module in named_modules(model).values():
        _reports.pop(module, None)
    _reports.update(dict.fromkeys(components(model).values(), found))
    if found.patched:
        postprocessing.install(model)
    if found.patched and on_zerogpu():
        text_attention.install(model)
        warmup.install(model)
    collect_once()
    return found


def unload(model: Any) -> None:
    """Give every patched module of `model` its own `forward` back. Quantised weights stay quantised."""
    _remove_guards(model)
    lossy.remove(model)
    postprocessing.remove(model)
    text_attention.remove(model)


@contextmanager
def unpatched(model: Any) -> Iterator[None]:
    """For a while, so that a package that is loaded already does not pass for eager."""
    guards = _remove_guards(model)
    try:
        yield
    finally:
        for guard in guards:
            guard.install()


def _remove_guards(model: Any) -> list[Guard]:
    guards = guards_of(model)
    for guard in guards:
        guard.remove()
    return guards


@outside_emulation()
def search(
    model: Any,
    source: Location | None,
    name: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    wanted: Callable[[Manifest], bool] = lambda _: True,
) -> Patcher:
    """What `source` has for `model`, which is not touched."""
    patcher = Patcher(model)
    try:
        store = open_store(source, token)
        listing = _listing(store, revision, patcher.reasons)
        unnamed: dict[str, Manifest] = {}

        def is_wanted(manifest: Manifest) -> bool:
            if manifest.tuning and name is None:
                unnamed[manifest.name] = manifest
            return wanted(manifest) and manifest.name not in unnamed

        found = shortlist(listing, _runnable(listing, name, str(store), patcher), patcher, is_wanted)
        for manifest in sorted(found, key=lambda each: (each.loss, _shortcomings(each, patcher))):
            patcher.add_package(manifest, _fetcher(listing, manifest))
        if patcher.candidates:
            listing.save_as_fallback()
        else:
            patcher.reasons += [
                f"{each} is a tuned package, which is loaded only by name. Pass `name={each!r}`."
                for each, manifest in unnamed.items()
                if patcher.served_by(manifest)
            ]
        if not patcher.has_found_any and not patcher.reasons:
            raise StoreError(f"No package in {store} is for this model. It has: {_listed(listing.packages)}.")
    except StoreError as error:
        patcher.reasons.append(f"{error}{folder_cure(source)}")
    return patcher


def _shortcomings(manifest: Manifest, patcher: Patcher) -> tuple[int, ...]:
    """Decides among packages of one precision. A less precise one gets only the modules that they leave."""
    lacks_lora = not all(graph.lora_sha256 for graph in manifest.graphs)
    return (
        -len(patcher.served_by(manifest)),
        lacks_lora,
        manifest.weights != "real",
        not manifest.max_autotune,
    )


def _listing(store: Store, revision: str | None, reasons: list[str]) -> Listing:
    fallback = store.fallback(revision)
    try:
        with requests.on_rate_limit(None) if fallback else nullcontext():  # it need not hold up the start
            listing = store.listing(revision)
    except UnreachableError as error:
        if (listing := fallback) is None:
            raise
        reasons.append(f"{error} Until then, what was downloaded earlier is used.")
    if listing is None:
        if store.url is None:
            raise StoreError(f"The folder {store} does not exist", _NAME_A_SOURCE)
        raise StoreError(f"{store} does not exist, or is private. Check the name and the token.")
    return listing


def _runnable(listing: Listing, name: str | None, source: str, patcher: Patcher) -> list[PackageId]:
    """The packages that this machine can run."""
    # Both devices count, because a model is often moved to the GPU after it is loaded.
    variants = [expected().variant, *([detect("cpu").variant] if torch.cuda.is_available() else [])]
    named = {package for package in listing.packages if name in (None, package[0])}
    if not named:
        wanted = f"package named {name!r}" if name else "packages"
        raise StoreError(f"{source} has no {wanted}. It has: {_listed(listing.packages)}.")
    # ZeroGPU's main process only claims an architecture. The guard picks among them at the first real call.
    if on_zerogpu():
        variants += [
            variant for _, variant in named if variant.rpartition("-")[0] == variants[0].rpartition("-")[0]
        ]
    runnable = sorted(package for package in named if package[1] in variants)
    if not runnable:
        ours = sorted(each for each in named if patcher.modules_for(listing.packages[each]))
        cause = f"No package in {source} is for {variants[0]}. It has: {_listed(named)}"
        raise StoreError(cause, _how_to_get(variants[0], ours or sorted(named)))
    return runnable


def _how_to_get(variant: str, packages: list[PackageId]) -> str:
    """`packages` are for other variants."""
    build = f"Run `aotpress build {packages[0][0]}` with this torch on this kind of hardware"
    alike = (each for _, each in packages if each.rpartition("-")[2] == variant.rpartition("-")[2])
    versions = {each.partition("-")[0] for each in alike} - {variant.partition("-")[0]}
    pins = " or ".join(each.replace("torch", "torch==") for each in sorted(versions))
    return f"{build}, or pin {pins}." if pins else f"{build}."


def _fetcher(listing: Listing, manifest: Manifest) -> Fetch:
    return lambda file: listing.fetch(f"{manifest.folder}/{file}")


def _listed(packages: Iterable[PackageId]) -> str:
    names = sorted(map("/".join, packages))
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if names[12:] else "") or "nothing"
