"""Gives each group of captured calls its graphs, from the cache where that has them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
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
from ..capture.calls import CallGroup, Capture, CapturedCall
from ..capture.purity import require_pure
from ..capture.sharing import joined
from ..capture.summary import TraceSummary
from ..shapes.dynamic import AxisError, accepts, out_of_range
from ..shapes.size_arguments import with_size_arguments
from ..shapes.strides import with_argument_orders, with_result_orders
from .generator import GeneratedGraph, Generator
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


@dataclass(frozen=True)
class Roles:
    """What the config says about the modules of a capture."""

    axes_of: Callable[[CallGroup], Mapping[str, Axis]]
    lora: Collection[str]
    """These targets, and their parts, also get a form that takes LoRAs."""
    auxiliary: Collection[str] = ()
    splittable: Collection[str] = ()
    """Such a module is left to its blocks, unless one graph serves all its sizes."""


class Compiler:
    """Writes the graphs of one package into its folder. A group that fails does not stop the others."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        generator: Generator,
        cache: GraphCache,
        progress: ProgressTracker,
        log: Log,
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.generator = generator
        self.progress = progress
        self.failures: list[str] = []
        self._pending: dict[str, _PendingGraph] = {}
        self._threads = ThreadPoolExecutor()
        self._cache = cache
        self._log = log

    @property
    def paths(self) -> set[str]:
        """The paths of the modules that have a graph so far."""
        return {path for each in self._pending.values() for path in each.graph.modules}

    @property
    def names(self) -> list[str]:
        return list(self._pending)

    @property
    def reused(self) -> int:
        return sum(each.is_reused for each in self._pending.values())

    def require_any(self, uncompiled: Sequence[Uncompiled]) -> None:
        """`uncompiled` are those for which no part has a graph either. They count as failures."""
        self.failures[:0] = [self._log.failure(BuildError(each.cause)) for each in uncompiled]
        if not self._pending:
            raise self._nothing_compiled()

    def submit(self, capture: Capture, roles: Roles, is_all: bool = False) -> None:
        """Has the pool start on the graphs that `start` will ask for, as far as they can be foreseen.

        A build's only graph is left to this process, since the pool would first have to trace it again.
        """
        wholes = self._specs(capture, roles)[0] if self.generator.pool else ()
        specs = [spec for whole in wholes if not _out_of_range(whole) for spec in _foreseen(whole)]
        for spec in specs:
            with suppress(Exception):  # `start` meets an error again, and reports it
                is_alone = is_all and len(specs) == 1 and not spec.takes_lora
                if not (is_alone or self._cache.has(spec.key)):
                    self.generator.submit(spec)

    def start(self, capture: Capture, modules: Mapping[str, nn.Module], roles: Roles) -> list[Uncompiled]:
        """Does all that needs the GPU. The C++ goes on building in the background."""
        alike: dict[tuple[type, str], list[str]] = {}
        for path, error in capture.unsupported.items():
            alike.setdefault((type(modules[path]), str(error)), []).append(path)
        refusals = [Uncompiled.of(paths, modules, capture.unsupported[paths[0]]) for paths in alike.values()]
        specs, untraceable = self._specs(capture, roles)
        refusals += (Uncompiled.of(group.paths, modules, error) for group, error in untraceable)
        last = {spec.group.module_class: spec for spec in specs}
        for spec in self._as_finished(specs):
            path = spec.records[0].path
            try:
                if reason := _out_of_range(spec):
                    self._log.warning(f"{path} is left to eager: {reason}")
                else:
                    self._cover(spec)
            except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
                if isinstance(error, AxisError) or is_out_of_memory(error):
                    self.failures.append(self._log.failure(error, _named(spec.module, path)))
                else:
                    refusals.append(Uncompiled.of(spec.group.paths, modules, error))
                    self._log.traceback(error, is_foreseen=True)
            if last[spec.group.module_class] is spec:
                self.progress.finish(spec.group.module_class)
        order = {id(spec.group): index for index, spec in enumerate(specs)}
        in_order = sorted(self._pending.items(), key=lambda each: order.get(id(each[1].spec.group), -1))
        self._pending = dict(in_order)
        return refusals

    def _as_finished(self, specs: Sequence[GraphSpec]) -> Iterator[GraphSpec]:
        """Checking a graph takes traces, which can be made while the pool works on the others.

        Those of one class stay in their order, since that decides their names.
        """
        queues: dict[str, list[GraphSpec]] = {}
        for spec in specs:
            queues.setdefault(spec.group.module_class, []).append(spec)
        while waiting := list(filter(None, queues.values())):
            index = 0
            if self.generator.pool:
                with suppress(Exception):  # as in `submit`
                    index = self.generator.next_of([_next_spec(each, each.records) for each, *_ in waiting])
            yield waiting[index].pop(0)

    def close(self) -> None:
        """A graph whose C++ is building still goes into the cache."""
        self._threads.shutdown()

    def finish(self) -> Iterator[CompiledGraph]:
        """Each as soon as its C++ is built, so that the gate runs while that of the others still builds."""
        has_target, waiting = False, dict(self._pending)
        while waiting:
            name = next((name for name, each in waiting.items() if each.entry.done()), next(iter(waiting)))
            pending = waiting.pop(name)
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

    def _specs(
        self, capture: Capture, roles: Roles
    ) -> tuple[list[GraphSpec], list[tuple[CallGroup, GuardError]]]:
        """One for all the calls of each joined group, and the groups that cannot be traced."""
        device, traceable, untraceable, specs = self.settings.environment.device, [], [], []
        for group in capture.groups.values():
            try:
                TraceSummary.of(group.records[0].module, group.records[0].call, device)
                traceable.append(group)
            except GuardError as error:
                untraceable.append((group, error))
        for group in with_size_arguments(joined(traceable, device), roles.axes_of, device):
            records, path = group.records, group.records[0].path
            has_lora = any(each == own or contains(each, own) for own in group.paths for each in roles.lora)
            role = path in roles.auxiliary, path in roles.splittable, has_lora
            specs.append(GraphSpec(self.settings, group, records, records, roles.axes_of(group), *role))
        return specs, untraceable

    def _cover(self, whole: GraphSpec) -> None:
        """One graph, unless the model's code takes different paths for different sizes."""
        waiting = whole.records
        require_pure(waiting[0].module, waiting[0].restored().call)
        while waiting:
            pending = self._compile(_next_spec(whole, waiting))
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
        found = self._cache.take(spec.key, name, tuple(spec.group.paths), self.folder, self._log)
        if found and (reused := self._reused(spec, found)):
            return reused
        with nullcontext() if self.generator.has_started(spec) else self.progress.within_the_call():
            generated = self.generator.generate(spec, name)
        entry = self._threads.submit(self._keep, spec.key, generated)
        return self._with_strides(_PendingGraph(generated.graph, spec, entry, is_reused=False))

    def _reused(self, spec: GraphSpec, found: CachedGraph) -> _PendingGraph | None:
        """None if it was traced along another branch of the code, or with other globals."""
        graph = found.graph
        pending = _PendingGraph(graph, spec, self._threads.submit(lambda: found), is_reused=True)
        if not accepts(graph.signature, spec.unserved[0].call):
            self._discard(pending)
            return None
        try:
            pending = self._with_strides(pending)
        except GuardError:
            return None
        self._log.info(f"{graph.name} is reused from a build of {found.created:%Y-%m-%d %H:%M} UTC")
        if found.lora_failure:
            self._log.warning(f"{graph.name} will run eager with a LoRA: {found.lora_failure}")
        self.progress.add(spec.key, graph.name, is_new=False)
        return pending

    def _with_strides(self, pending: _PendingGraph) -> _PendingGraph:
        served, device = pending.spec.served(pending.graph.signature), self.settings.environment.device
        if not served:
            return pending
        try:
            with self.generator.gpu.released():
                graph = with_argument_orders(pending.graph, served, device)
            return replace(pending, graph=with_result_orders(graph, served[0], device))
        except GuardError:
            self._discard(pending)
            raise

    def _keep(self, key: str, generated: GeneratedGraph) -> CachedGraph:
        """As soon as its C++ is built, so that a kill does not lose it."""
        lora = generated.lora
        entry = CachedGraph(key=key, graph=generated.written_to(self.folder), lora_failure=lora.failure)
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


def _out_of_range(spec: GraphSpec) -> str | None:
    """For a target that is an error, which its compile raises."""
    return out_of_range([each.call for each in spec.records], spec.axes) if spec.is_auxiliary else None


def _next_spec(whole: GraphSpec, waiting: Sequence[CapturedCall]) -> GraphSpec:
    unit_dims = _unit_dims(waiting[0].call)
    alike, unserved = (
        [each for each in some if _unit_dims(each.call) == unit_dims] for some in (whole.records, waiting)
    )
    return replace(whole, records=alike, unserved=unserved)


def _foreseen(whole: GraphSpec) -> Iterator[GraphSpec]:
    """Those that `_cover` makes if each graph serves all the calls that it is made for."""
    waiting = whole.records
    while waiting:
        yield (spec := _next_spec(whole, waiting))
        waiting = [each for each in waiting if id(each) not in map(id, spec.unserved)]


def _unit_dims(call: Call) -> list[tuple[str, int]]:
    """Where carried state has one entry, as a cache has after one frame. No dynamic dim covers that."""
    shapes = ((path, call.tensors[path].shape) for path in call.contained())
    return [(path, dim) for path, shape in shapes for dim in range(1, len(shape)) if shape[dim] == 1]
