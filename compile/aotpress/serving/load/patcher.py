"""Matches the graphs of packages to the modules of a model."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ...core.calls.call import describe_tensor
from ...core.modules.components import components, named_modules
from ...core.modules.structure import Structure
from ...core.modules.wrappers import innermost_forwards
from ...errors import GuardError, LoadError, SetupError, StoreError
from ...format.graph import CompiledGraph, graph_stem
from ...format.manifest import Package, weight_marker
from ...format.signature import first_difference
from ...lora.fusing import protect_from_fusing
from ...lora.layers import without_lora
from ...paths import contains, with_wildcards
from ...precision.apply import quantize, require_weights
from ...precision.linear import QuantizedLinear
from ...precision.schemes import NONE, Rules
from ...tracing.cache import Watch
from ...tracing.operations.log import UNDO
from ..format1 import Format1Candidate
from ..guard.candidate import Candidate, Fetch
from ..guard.example_call import NoExampleError
from ..guard.guard import Guard, guard_of, obstacle
from ..lossy import plan as lossy
from ..report import Report, logger
from ..runtime import unregistered


class _Misfit(NamedTuple):
    error: GuardError
    paths_read: frozenset[str] | None = None
    """By the module's code. None if it was not traced."""


class Patcher:
    """Collects graphs for a model's modules. The model is untouched until `apply`."""

    def __init__(self, model: Any, serves_siblings: bool = True) -> None:
        """A sibling is at a graph's path in another component of the pipeline, as a ControlNet's block is."""
        self._components = components(model).keys() if serves_siblings else ()
        self._model = model
        self._packages: list[Package] = []
        self.reasons: list[str] = []
        self.candidates: dict[str, list[Candidate]] = defaultdict(list)
        self._modules = named_modules(model)
        self._by_class: dict[str, list[str]] = defaultdict(list)
        for path, module in self._modules.items():
            for name in _class_names(module):
                self._by_class[name].append(path)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name, paths in self._by_class.items():
            self._by_stem[graph_stem(name)] += paths
        self._waiting: dict[str, list[Candidate]] = defaultdict(list)
        """Graphs that a module does not fit now. The program may yet change it."""
        self._structures: dict[str, list[Structure]] = {}
        self._mismatches: dict[str, Callable[[], GuardError]] = {}
        self._misfits: dict[tuple[str, str, bool], _Misfit | None] = {}
        self._markers: dict[str, set[str]] = {}
        self._rules: Rules = {}
        self._own: set[str] = set()
        """The paths that some package is for, siblings apart."""

    @property
    def has_found_any(self) -> bool:
        return bool(self.candidates or self._mismatches)

    def modules_for(self, files: Iterable[str]) -> set[str]:
        """The modules of the classes that a package has graphs for, by the names of its files."""
        return {path for stem in _stems(files) for path in self._by_stem.get(stem, ())}

    def may_have_renamed(self, files: Collection[str]) -> bool:
        """Whether the model has the largest weight of one of a package's graphs, in whatever class."""
        for stem in _stems(files):
            if stem not in self._markers:
                self._markers[stem] = {weight_marker(stem, each) for each in self._holders}
            if not self._markers[stem].isdisjoint(files):
                return True
        return False

    def served_by(self, package: Package) -> set[str]:
        """The modules that a package fits, if it may quantise them."""
        return {
            path
            for graph in package.graphs
            for path in (*self._matching_paths(graph), *self._renamed(graph))
            if not self._misfit(path, graph, package, bool(package.quantization))
        }

    def weight_markers(self, path: str) -> set[str]:
        """Those of the packages whose graphs could be for this module."""
        bindings = self.structures(path)[0].bindings
        weights = {None, *map(describe_tensor, (*bindings.tensors, *bindings.quantized))}
        return {weight_marker(name, each) for name in _class_names(self._modules[path]) for each in weights}

    def add_package(self, package: Package, fetch: Fetch) -> None:
        rules = self._rules_for(package)
        fitting: list[tuple[Candidate, list[str]]] = []
        misfits: list[tuple[str, Candidate, Callable[[], GuardError]]] = []
        matching = {graph.name: self._matching_paths(graph) for graph in package.graphs}
        taken = {path for paths in matching.values() for path in paths}
        for graph in package.graphs:
            paths, candidate = [], _candidate(graph, fetch, package)
            renamed = (
                path for path in self._renamed(graph) if not self._misfit(path, graph, package, bool(rules))
            )
            self._own.update(own := [*matching[graph.name], *renamed])
            for path in (*own, *self._siblings(graph, taken)):
                is_quantized = bool(rules) and path in own  # no build has seen what it would cost a sibling
                if graph.quantized_attention and path in self.candidates:
                    continue  # another package serves it in a higher precision
                if misfit := self._misfit(path, graph, package, is_quantized):
                    explain = partial(_explained, misfit, self.structures(path)[0], graph, fetch)
                    misfits.append((path, candidate, explain))
                elif not any(_is_equivalent(each, graph, package) for each in self.candidates.get(path, ())):
                    paths.append(path)
            fitting += [(candidate, paths)] if paths else []
        served = [path for _, paths in fitting for path in paths]
        for path, candidate, mismatch in misfits:
            if package.splits and path not in served and any(contains(path, part) for part in served):
                continue  # the package has graphs for its parts, in place of one for the whole
            self._mismatches.setdefault(path, mismatch)
            self._waiting[path].append(candidate)
        if not fitting:
            return
        try:
            package.model_copy(update={"quantization": rules}).require_support(package.environment)
            require_weights(self._modules, rules)
            for candidate, _ in fitting:
                candidate.read()
        except (StoreError, SetupError, OSError) as error:
            self.reasons.append(f"{package.folder}: {error}")
            return
        for candidate, paths in fitting:
            for path in paths:
                self.candidates[path].append(candidate)
        self._packages.append(package)
        self._rules = rules or self._rules
        if rules and (left := self._left_unquantized(package)):
            self.reasons.append(
                f"{package.folder} also quantises the pipeline's `{'` and `'.join(left)}`, which "
                "`load` was not given. To save that memory, pass the whole pipeline."
            )
        self.reasons += [f"{package.folder} has no graph for {each}" for each in package.failures]

    def is_outdated(self) -> bool:
        """Whether some module has the structure for a graph, but code that makes other operations."""

        def is_current(path: str, candidate: Candidate) -> bool:
            try:
                candidate.require_fit(self._modules[path], Watch(), bool(self._rules))
            except GuardError as error:
                return isinstance(error, NoExampleError)
            return True

        return not all(any(is_current(path, each) for each in some) for path, some in self.candidates.items())

    def apply(self, strict: bool) -> Report:
        mismatches: dict[str, list[str]] = defaultdict(list)
        for path, explain in self._mismatches.items():
            if path not in self.candidates:
                mismatches[str(obstacle(self._modules[path]) or explain())].append(path)
        reasons = self.reasons + [f"{_some(paths)} not patched: {why}" for why, paths in mismatches.items()]
        is_missing = any(not self._is_optional(path) for paths in mismatches.values() for path in paths)
        if strict and (is_missing or not self.candidates):
            raise LoadError("\n".join(reasons))

        report = Report(packages=list(dict.fromkeys(each.title for each in self._packages)))
        tuned = next((each for each in self._packages if each.lossy.tuned_on), None)
        plan = lossy.TunedPlan(self._model, tuned, report) if tuned else None
        for reason in reasons:
            report.turn_down(reason)
        if self._rules:
            logger.info("aotpress: quantising %s", self._rules)
            self._structures.clear()  # they hold the weights that quantising frees
            self._mismatches.clear()
            quantize(self._modules, self._rules)
            protect_from_fusing(self._modules.values())
        guards = []
        for path, module in self._modules.items():
            is_strict = strict and not self._is_optional(path)
            if path in self.candidates:
                guards.append(guard := Guard(module, path, self.candidates[path], report, is_strict))
                guard.install()
            elif path in self._waiting and not guard_of(module):
                Guard(module, path, self._waiting[path], report, is_strict, is_waiting=True).install()
        for guard in guards:  # only now, since a guard on a part would outdate the trace of its block
            guard.prepare()
        if self.candidates:
            lossy.remove(self._model)  # that of an earlier load
        if plan:
            plan.install()
        return report

    def _is_optional(self, path: str) -> bool:
        """A package need not serve an auxiliary module or a sibling, so a strict `load` does not insist."""
        candidates = self.candidates.get(path) or self._waiting.get(path) or []
        return path not in self._own or all(each.graph.auxiliary for each in candidates)

    def _matching_paths(self, graph: CompiledGraph) -> list[str]:
        """Modules of the graph's class or a subclass: those at the paths it was built for, or else all."""
        same_class = self._by_class.get(graph.module_class, [])
        return _at_its_paths(graph, same_class) or same_class

    def _renamed(self, graph: CompiledGraph) -> list[str]:
        """Where the model lacks the class, modules that may be a copy of it. Only a fit makes them count."""
        if graph.module_class in self._by_class or not graph.largest_weight:
            return []
        layers = self._holders.get(graph.largest_weight, ())
        around = (
            ".".join(parts[:end])
            for parts in (each.split(".") for each in layers)
            for end in range(len(parts) + 1)
        )
        return _at_its_paths(graph, [path for path in dict.fromkeys(around) if path in self._modules])

    @cached_property
    def _holders(self) -> dict[str, list[str]]:
        """By a parameter's dtype and shape, the paths of the layers that have such a one."""
        found = defaultdict(list)
        for path, module in self._modules.items():
            quantized = [module.weight] if isinstance(module, QuantizedLinear) else []
            for weight in (*module.parameters(recurse=False), *quantized):
                found[describe_tensor(weight)].append(path)
        return found

    def _siblings(self, graph: CompiledGraph, taken: Collection[str]) -> list[str]:
        """`taken` are the paths that some graph of the package is for."""
        built = (with_wildcards(path).partition(".") for path in graph.modules)
        inner = {rest for component, _, rest in built if rest and component in self._components}
        others = (path for path in self._by_class.get(graph.module_class, ()) if path not in taken)
        return [path for path in others if with_wildcards(path).partition(".")[2] in inner]

    def _misfit(self, path: str, graph: CompiledGraph, package: Package, quantizing: bool) -> _Misfit | None:
        """The guard decides on each call. This only tells whether a module is worth patching."""
        if not innermost_forwards(self._modules[path]):
            return _Misfit(
                GuardError(
                    "something else has replaced its `forward`",
                    "Call `load` first, and install that wrapper afterwards.",
                ),
                frozenset(),
            )
        if error := unregistered(graph.custom_operations):
            return _Misfit(error, frozenset())
        if self._has_structure(path, graph, quantizing):
            return None
        is_built_for = any(_prefixes(each, path) for each in graph.modules)
        if not is_built_for and any(self._has_structure(path, each, quantizing) for each in package.graphs):
            return _Misfit(
                GuardError(f"another graph of {package.folder} is for its structure", UNDO), frozenset()
            )

        key = (
            path,
            graph.sha256 + graph.fingerprint + "".join(each.digest for each in graph.operations),
            quantizing,
        )
        if key not in self._misfits:
            watch, self._misfits[key] = Watch(), None
            try:
                _candidate(graph, Path, package).require_fit(self._modules[path], watch, quantizing)
            except GuardError as failure:
                read = frozenset(step.path for each in watch.snapshots for step in each.trace.reads.steps)
                self._misfits[key] = _Misfit(
                    failure.after(f"{package.folder} is for another structure: "), read or None
                )
        return self._misfits[key]

    def _has_structure(self, path: str, graph: CompiledGraph, quantizing: bool) -> bool:
        fingerprints = (graph.fingerprint, graph.unquantized_fingerprint if quantizing else None)
        return any(each.digest in fingerprints and not each.hooked for each in self.structures(path))

    def _rules_for(self, package: Package) -> Rules:
        """How the package quantises this model. Not at all, if another has claimed its modules."""
        if not package.quantization:
            return {}
        served = self.served_by(package)
        patterns = dict.fromkeys(with_wildcards(path) for graph in package.graphs for path in graph.modules)
        prefixes: dict[str, str] = {}  # from a prefix of this model's paths to its like in the package
        for path in sorted(set(map(with_wildcards, served))):
            candidates = (_prefixes(pattern, path) for pattern in ([path] if path in patterns else patterns))
            if found := next(filter(None, candidates), None):
                built, ours = found
                prefixes.setdefault(ours, built)
        rules: Rules = {
            f"{ours}{f'{pattern}.'.removeprefix(built)}".strip("."): scheme
            for ours, built in prefixes.items()
            for pattern, scheme in package.quantization.items()
            if f"{pattern}.".startswith(built)
        }
        return rules if rules == self._rules or not (self._rules or served & set(self.candidates)) else {}

    def _left_unquantized(self, package: Package) -> list[str]:
        """Components without targets, which no `load` of a single module would ever quantise."""
        targets = {path for graph in package.graphs if not graph.auxiliary for path in graph.modules}
        if "" not in self._components or targets & self._modules.keys():
            return []
        named = {pattern.partition(".")[0] for pattern, each in package.quantization.items() if each != NONE}
        return sorted(named - {"", *(path.partition(".")[0] for path in targets)})

    def structures(self, path: str) -> list[Structure]:
        """Without its LoRAs, and then with them, since a graph of format 1 may be for those very ones."""
        if path not in self._structures:
            module = self._modules[path]
            self._structures[path] = list(map(Structure, dict.fromkeys((without_lora(module), module))))
        return self._structures[path]


def _class_names(module: nn.Module) -> Iterable[str]:
    return dict.fromkeys(each.__name__ for each in type(module).__mro__ if each not in nn.Module.__mro__)


def _stems(files: Iterable[str]) -> set[str]:
    return {re.split(r"[-.]", file)[0] for file in files if file.endswith((".pt2", ".structure.json"))}


def _at_its_paths(graph: CompiledGraph, paths: Iterable[str]) -> list[str]:
    patterns = set(map(with_wildcards, graph.modules))
    return [path for path in paths if any(_prefixes(pattern, with_wildcards(path)) for pattern in patterns)]


def _candidate(graph: CompiledGraph, fetch: Fetch, package: Package) -> Candidate:
    return (Candidate if graph.operations else Format1Candidate).of(graph, fetch, package.environment)


def _explained(misfit: _Misfit, structure: Structure, graph: CompiledGraph, fetch: Fetch) -> GuardError:
    """With an attribute that differs and is read. That costs a download, and another package may yet fit."""
    if misfit.paths_read == frozenset():
        return misfit.error
    try:
        built = dict(json.loads(fetch(graph.structure_file).read_bytes()))
        both = [
            {path: each[path] for path in each if misfit.paths_read is None or path in misfit.paths_read}
            for each in (structure.entries, built)
        ]
        difference = first_difference(*both)
    except (StoreError, ValueError, TypeError, RecursionError):
        difference = None
    return GuardError(f"{misfit.error.cause}; attribute {difference}", UNDO) if difference else misfit.error


def _is_equivalent(candidate: Candidate, graph: CompiledGraph, package: Package) -> bool:
    is_as_able = candidate.with_lora is not None or graph.lora_sha256 is None
    return (
        is_as_able
        and candidate.binary.environment.variant == package.environment.variant
        and all(
            getattr(candidate.graph, name) == getattr(graph, name)
            for name in ("fingerprint", "signature", "code", "operations")
        )
    )


def _prefixes(built: str, ours: str) -> tuple[str, str] | None:
    """What each path has in front of the other, if one ends the other.

    A package built on a pipeline also loads on its transformer alone, and the other way round.
    """
    a, b = (f".{path}." if path else "." for path in (built, ours))
    if a.endswith(b):
        return a[1 : len(a) - len(b) + 1], ""
    return ("", b[1 : len(b) - len(a) + 1]) if b.endswith(a) else None


def _some(paths: list[str]) -> str:
    first = paths[0] or "The model"
    return f"{first} is" if len(paths) == 1 else f"{first} and {len(paths) - 1} more are"
