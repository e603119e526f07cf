"""Gives each group of captured calls its graphs, from the cache where that has them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from ...config import Axis
from ...core.calls.call import Call
from ...errors import BuildError, Error, GateError, GuardError, is_out_of_memory, summary
from ...events import Log, redact
from ...format import symbols
from ...format.graph import CompiledGraph, ExportedGraph, graph_stem
from ...paths import contains
from ...store.graphs import CachedGraph, GraphCache
from ...tracing.errors import PLAIN_TORCH, forward_line, has_line, located
from ..attention import AttentionChooser
from ..capture.calls import CallGroup, Capture
from ..capture.purity import require_pure
from ..capture.sharing import joined
from ..capture.summary import TraceSummary
from ..shapes.dynamic import AxisError, accepts, out_of_range
from ..shapes.size_arguments import with_size_arguments
from ..shapes.strides import with_strides
from .generator import GeneratedGraph, generate
from .progress import ProgressTracker
from .spec import GraphSpec, Settings


@dataclass(frozen=True)
class _PendingGraph:
    """A graph whose C++ may still be building."""

    graph: ExportedGraph
    spec: GraphSpec
    entry: Future[CachedGraph]
    is_reused: bool


@dataclass(frozen=True)
class Uncompiled:
    """Modules that no graph can serve as a whole, although graphs might serve their parts."""

    paths: tuple[str, ...]
    cause: str
    """With the model's line, and the cure."""

    @classmethod
    def of(cls, paths: Collection[str], modules: Mapping[str, nn.Module], error: Exception) -> Uncompiled:
        module = modules[path := next(iter(paths))]
        ours = error if isinstance(error, Error) else Error(located(summary(error), error))
        line = "" if has_line(ours.cause) else f", in the `forward` at {forward_line(module)}"
        message = f"{_named(module, path)}: {ours.cause.rstrip('.')}{line}. {ours.cure or PLAIN_TORCH}"
        return cls(tuple(paths), redact(message))


class Compiler:
    """Writes the graphs of one package into its folder. A group that fails does not stop the others."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        cache: GraphCache,
        progress: ProgressTracker,
        log: Log,
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.progress = progress
        self.failures: list[str] = []
        self._pending: dict[str, _PendingGraph] = {}
        self._chooser = AttentionChooser(settings.environment, log)
        self._threads = ThreadPoolExecutor()
        self._cache = cache
        self._log = log

    @property
    def paths(self) -> set[str]:
        """The paths of the modules that have a graph so far."""
        return {path for each in self._pending.values() for path in each.graph.modules}

    @property
    def reused(self) -> int:
        return sum(each.is_reused for each in self._pending.values())

    def require_any(self, uncompiled: Sequence[Uncompiled]) -> None:
        """`uncompiled` are those for which no part has a graph either. They count as failures."""
        self.failures[:0] = [self._log.failure(BuildError(each.cause)) for each in uncompiled]
        if not self._pending:
            raise self._nothing_compiled()

    def start(
        self,
        capture: Capture,
        modules: Mapping[str, nn.Module],
        axes_of: Callable[[CallGroup], Mapping[str, Axis]],
        lora: Collection[str],
        is_auxiliary: bool = False,
        splittable: Collection[str] = (),
    ) -> list[Uncompiled]:
        """Does all that needs the GPU. The C++ goes on building in the background.

        The targets in `lora`, and their parts, also get a form that takes LoRAs. A `splittable` module is
        left to its blocks, unless one graph serves all its sizes.
        """
        alike: dict[tuple[type, str], list[str]] = {}
        for path, error in capture.unsupported.items():
            alike.setdefault((type(modules[path]), str(error)), []).append(path)
        refusals = [Uncompiled.of(paths, modules, capture.unsupported[paths[0]]) for paths in alike.values()]
        device, traceable = self.settings.environment.device, []
        for group in capture.groups.values():
            try:
                TraceSummary.of(group.records[0].module, group.records[0].call, device)
                traceable.append(group)
            except GuardError as error:
                refusals.append(Uncompiled.of(group.paths, modules, error))
        groups = with_size_arguments(joined(traceable, device), axes_of, device)
        last = {group.module_class: group for group in groups}
        for group in groups:
            record, axes = group.records[0], axes_of(group)
            if is_auxiliary and (reason := out_of_range([each.call for each in group.records], axes)):
                self._log.warning(f"{record.path} is left to eager: {reason}")
                continue
            has_lora = any(each == path or contains(each, path) for path in group.paths for each in lora)
            roles = is_auxiliary, record.path in splittable, has_lora
            try:
                self._cover(GraphSpec(self.settings, group, group.records, group.records, axes, *roles))
            except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
                if isinstance(error, AxisError) or is_out_of_memory(error):
                    self.failures.append(self._log.failure(error, _named(record.module, record.path)))
                else:
                    refusals.append(Uncompiled.of(group.paths, modules, error))
                    self._log.traceback(error, is_foreseen=True)
            if last[group.module_class] is group:
                self.progress.finish(group.module_class)
        return refusals

    def wait(self) -> None:
        """Until the C++ is built, and so the graphs are in the cache."""
        with self._log.stage("wait for the C++"):
            wait([each.entry for each in self._pending.values()])

    def finish(self) -> Iterator[CompiledGraph]:
        """Each as soon as its C++ is built, so that the gate runs while that of the others still builds."""
        has_target = False
        for name, pending in self._pending.items():
            try:
                with self._log.stage(f"wait for the C++ of {name}"):
                    finished = self._finish(pending)
            except Exception as error:  # noqa: BLE001  One graph's failure must not stop the others.
                culprit = _named(pending.spec.module, pending.graph.modules[0])
                self.failures.append(self._log.failure(error, culprit))
            else:
                has_target |= not finished.auxiliary
                yield finished
        if not has_target:
            raise self._nothing_compiled()

    @contextmanager
    def verifying(self, graph: CompiledGraph) -> Iterator[None]:
        """A graph that fails the gate leaves the cache."""
        pending = self._pending[graph.name]
        try:
            yield
        except GateError as error:
            self._cache.forget(pending.spec.key)
            if pending.is_reused:
                raise GateError(f"{error} It is from an earlier build: try `--force`.") from error
            raise

    def offer(self, graphs: Iterable[CompiledGraph]) -> None:
        """Lets later builds take these from the package, unless the gate has dropped one of their files."""
        for graph in graphs:
            if (entry := self._pending[graph.name].entry.result()).graph.binaries == graph.binaries:
                self._cache.offer(entry, self.folder)

    def _nothing_compiled(self) -> BuildError:
        return BuildError(f"Nothing compiled. {next(iter(self.failures), 'The examples call no target.')}")

    def _cover(self, whole: GraphSpec) -> None:
        """One graph, unless the model's code takes different paths for different sizes."""
        waiting = whole.records
        require_pure(waiting[0].module, waiting[0].call)
        while waiting:
            unit_dims = _unit_dims(waiting[0].call)
            alike, unserved = (
                [each for each in some if _unit_dims(each.call) == unit_dims]
                for some in (whole.records, waiting)
            )
            pending = self._compile(replace(whole, records=alike, unserved=unserved))
            signature = pending.graph.signature
            left = [record for record in waiting if not accepts(signature, record.call)]
            if len(left) == len(waiting):
                self._discard(pending)
                reason = signature.mismatch(left[0].call.constants, left[0].call.tensor_meta())
                raise AxisError(
                    f"its graph serves none of the examples: {reason and reason.cause}",
                    "Add an example of another size.",
                )
            self._pending[pending.graph.name] = pending
            if waiting := left:
                self._log.info(
                    f"{pending.graph.name} does not hold for every size seen, so another graph follows"
                )

    def _compile(self, spec: GraphSpec) -> _PendingGraph:
        name = self._unused_name(spec.group.module_class)
        graph: ExportedGraph
        if found := self._cache.take(spec.key, name, tuple(spec.group.paths), self.folder, self._log):
            self._log.info(f"{name} is reused from a build of {found.created:%Y-%m-%d %H:%M} UTC")
            if found.lora_failure:
                self._log.warning(f"{name} will run eager with a LoRA: {found.lora_failure}")
            self.progress.add(spec.key, name, is_new=False)
            graph, entry = found.graph, self._threads.submit(lambda: found)
        else:
            with self.progress.compiling():
                generated = generate(spec, name, self.folder, self._chooser, self._log)
            graph, entry = generated.graph, self._threads.submit(self._keep, spec.key, generated)

        pending = _PendingGraph(graph, spec, entry, is_reused=found is not None)
        served = [each for each in spec.unserved if accepts(graph.signature, each.call)]
        try:
            device = self.settings.environment.device
            return replace(pending, graph=with_strides(graph, served, device)) if served else pending
        except GuardError:
            self._discard(pending)
            raise

    def _keep(self, key: str, generated: GeneratedGraph) -> CachedGraph:
        """As soon as its C++ is built, so that a kill does not lose it."""
        lora = generated.lora
        entry = CachedGraph(key=key, graph=generated.compiled(), lora_failure=lora.failure)
        if not lora.is_out_of_memory and self._cache.keep(entry, self.folder, self._log):
            self.progress.add(key, entry.graph.name, is_new=True)
        return entry

    def _discard(self, pending: _PendingGraph) -> None:
        pending.entry.exception()
        for file in (pending.graph.file, pending.graph.lora_file):
            (self.folder / file).unlink(missing_ok=True)

    def _finish(self, pending: _PendingGraph) -> CompiledGraph:
        graph = CompiledGraph(**dict(pending.entry.result().graph) | dict(pending.graph))
        (self.folder / graph.structure_file).write_text(json.dumps(pending.spec.structure.entries, indent=0))
        megabytes = (self.folder / graph.file).stat().st_size / 1e6
        ranges = "".join(f", {axis} {low} to {high}" for axis, (low, high) in graph.signature.axes.items())
        self._log.info(f"{graph.name}: {megabytes:.2f} MB for {len(graph.modules)} module(s){ranges}")
        if newer := symbols.beyond(graph.needs, symbols.OLDEST_SPACE):
            self._log.warning(f"{graph.name} needs {newer[0]}, which a Space on Python 3.10 does not have")
        return graph

    def _unused_name(self, module_class: str) -> str:
        stem = graph_stem(module_class)
        same_class = sum(name.partition("-")[0] == stem for name in self._pending)
        return f"{stem}-{same_class + 1}" if same_class else stem


def _named(module: nn.Module, path: str) -> str:
    return f"{type(module).__name__} at {path or 'the top'}"


def _unit_dims(call: Call) -> list[tuple[str, int]]:
    """Where carried state has one entry, as a cache has after one frame. No dynamic dim covers that."""
    shapes = ((path, call.tensors[path].shape) for path in call.contained())
    return [(path, dim) for path, shape in shapes for dim in range(1, len(shape)) if shape[dim] == 1]
