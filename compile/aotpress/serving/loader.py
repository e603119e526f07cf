"""`load` and `unload`: find the published graphs that fit a model, and patch its modules with them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..environment import detect, expected
from ..errors import LoadError, StoreError
from ..manifest import Graph, Manifest
from ..signature import first_difference
from ..store import Location, Snapshot, open_store
from .guard import Candidate, Guard, Report
from .modules import generalised, named_modules
from .runtime import Binary
from .structure import Structure, has_stock_forward

Fetch = Callable[[str], Path]
"""From the name of one of a package's files to a local copy."""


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
    raises instead: LoadError here, and GuardError from a call.
    """
    patcher = Patcher(model)
    try:
        store = open_store(source, token)
        snapshot = store.snapshot(revision)
        if snapshot is None:
            raise StoreError(f"{store} does not exist, or is private. Check the name and the token.")
        for manifest in _runnable(snapshot, name, str(store), patcher):
            patcher.offer(manifest, _fetcher(snapshot, manifest))
        if not patcher.has_candidates and not patcher.reasons:
            patcher.reasons.append(
                f"No package in {store} is for this model. It has: {_listed(snapshot.packages)}."
            )
    except StoreError as error:
        patcher.reasons.append(str(error))
    return patcher.apply(strict)


def unload(model: Any) -> None:
    """Give every patched module of `model` its own `forward` back."""
    for module in named_modules(model).values():
        guard = vars(module).get("forward")
        if isinstance(guard, Guard):
            del module.forward
            guard.report.patched.remove(guard.path)


class Patcher:
    """Collects graphs for a model's modules. The model is untouched until `apply`."""

    def __init__(self, model: Any) -> None:
        self.reasons: list[str] = []
        self._modules = named_modules(model)
        self._structures: dict[str, Structure] = {}
        self._candidates: dict[str, list[Candidate]] = defaultdict(list)
        self._misfits: dict[str, Callable[[], str]] = {}

    @property
    def has_candidates(self) -> bool:
        return bool(self._candidates or self._misfits)

    def offer(self, manifest: Manifest, fetch: Fetch) -> None:
        for graph in manifest.graphs:
            paths = []
            for path in self._places(graph):
                structure = self._structure(path)
                if structure.obstacle or structure.fingerprint != graph.fingerprint:
                    self._misfits.setdefault(path, _explainer(structure, manifest, graph, fetch))
                elif not any(_same_job(each.graph, graph) for each in self._candidates.get(path, ())):
                    paths.append(path)
            if not paths:
                continue
            try:
                candidate = Candidate(graph, Binary(fetch(graph.file), graph.sha256, manifest.environment))
            except StoreError as error:
                self.reasons.append(f"{manifest.folder}: {error}")
                continue
            for path in paths:
                self._candidates[path].append(candidate)

    def apply(self, strict: bool) -> Report:
        misfits: dict[str, list[str]] = defaultdict(list)
        for path, explain in self._misfits.items():
            if path not in self._candidates:
                misfits[explain()].append(path)
        reasons = self.reasons + [f"{_some(paths)} not patched: {why}" for why, paths in misfits.items()]
        if strict and (misfits or not self._candidates):
            raise LoadError("\n".join(reasons))

        report = Report()
        for reason in reasons:
            report.turn_down(reason)
        for path, module in self._modules.items():
            if path in self._candidates:
                _patch(
                    module,
                    Guard(module, path, self._structures[path], self._candidates[path], report, strict),
                )
        return report

    def _places(self, graph: Graph) -> list[str]:
        """Modules of the graph's class: those at the paths it was built for, or all if none is there."""
        kin = [path for path, module in self._modules.items() if type(module).__name__ == graph.module_class]
        homes = set(map(generalised, graph.modules))
        # One path may end the other: a package built on a pipeline also loads on its transformer alone.
        return [path for path in kin if any(_overlap(generalised(path), home) for home in homes)] or kin

    def _structure(self, path: str) -> Structure:
        if path not in self._structures:
            self._structures[path] = structure = Structure(self._modules[path])
            if not has_stock_forward(self._modules[path]):
                structure.obstacle = "something else has replaced its `forward`"
        return self._structures[path]


def _patch(module: nn.Module, guard: Guard) -> None:
    if isinstance(previous := vars(module).get("forward"), Guard):
        previous.report.patched.remove(previous.path)
    module.forward = guard
    guard.report.patched.append(guard.path)


def _runnable(snapshot: Snapshot, name: str | None, source: str, patcher: Patcher) -> Iterator[Manifest]:
    """The packages that this machine can run. Those verified on real weights come first."""
    # Both devices count, because a model is often moved to the GPU after it is loaded.
    variants = [expected().variant, *([detect("cpu").variant] if torch.cuda.is_available() else [])]
    named = {package for package in snapshot.packages if name in (None, package[0])}
    if not named:
        wanted = f"package named {name!r}" if name else "packages"
        raise StoreError(f"{source} has no {wanted}. It has: {_listed(snapshot.packages)}.")
    runnable = sorted(package for package in named if package[1] in variants)
    if not runnable:
        raise StoreError(
            f"No package in {source} is for {variants[0]}. It has: {_listed(named)}. "
            f"Run `aotpress build {name or 'NAME'}` with this torch on this kind of hardware."
        )

    manifests: list[Manifest] = []
    for package in runnable:
        try:
            manifests += filter(None, [snapshot.manifest(*package)])
        except StoreError as error:
            patcher.reasons.append(str(error))
    yield from sorted(manifests, key=lambda each: (each.weights != "real", not each.max_autotune))


def _fetcher(snapshot: Snapshot, manifest: Manifest) -> Fetch:
    return lambda file: snapshot.fetch(f"{manifest.folder}/{file}")


def _explainer(structure: Structure, manifest: Manifest, graph: Graph, fetch: Fetch) -> Callable[[], str]:
    """Deferred, because another package may yet fit, and the explanation costs a download."""

    def explain() -> str:
        if structure.obstacle:
            return structure.obstacle
        try:
            difference = first_difference(
                structure.facts, json.loads(fetch(graph.structure_file).read_bytes())
            )
        except (StoreError, ValueError, TypeError):
            difference = None
        return f"{manifest.folder} is for another structure" + (
            f": attribute {difference}" if difference else ""
        )

    return explain


def _same_job(a: Graph, b: Graph) -> bool:
    return (a.signature, a.code) == (b.signature, b.code)


def _overlap(a: str, b: str) -> bool:
    return not a or not b or f".{a}".endswith(f".{b}") or f".{b}".endswith(f".{a}")


def _some(paths: list[str]) -> str:
    first = paths[0] or "The model"
    return f"{first} is" if len(paths) == 1 else f"{first} and {len(paths) - 1} more are"


def _listed(packages: Iterable[tuple[str, str]]) -> str:
    names = sorted(map("/".join, packages))
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if names[12:] else "") or "nothing"
