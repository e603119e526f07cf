"""From groups of captured calls to compiled graphs."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from ..config import Axis, Config
from ..core.calls.call import Call, describe_tensor
from ..core.modules.structure import Structure
from ..core.timing import milliseconds
from ..environment import Environment
from ..errors import BuildError, Error, GuardError, is_out_of_memory, summary
from ..events import Log, redact
from ..format import symbols
from ..format.graph import CompiledGraph, ExportedGraph, graph_stem, lora_file
from ..format.manifest import sha256
from ..format.signature import Signature
from ..serving.guard.candidate import Candidate
from ..serving.guard.guard import bare_guard
from ..serving.runtime import Binary
from ..tracing.errors import PLAIN_TORCH, forward_line, has_line, located
from ..tracing.weights import Weights
from .attention import fastest, preferring
from .capture.calls import CallGroup, Capture, CapturedCall
from .capture.purity import require_pure
from .capture.sharing import joined
from .capture.summary import TraceSummary, recorded_operations, untied
from .export.axes import exported_with_axes
from .export.module import ExportedModule
from .inductor.generate import MAX_AUTOTUNE, inductor_options
from .passes import require_known, switched_on
from .passes.base import PassContext
from .shapes.dynamic import AxisError, corners, narrowed, out_of_range
from .shapes.per_sample import BatchAxis
from .shapes.size_arguments import with_size_arguments
from .shapes.strides import with_strides

_KEEP_SIZES_DYNAMIC = "Keep sizes away from NumPy, `int` and `range`, or name its blocks as `targets`."
_MIN_SPEED_RATIO = 0.995
"""Less than half a percent is noise."""


@dataclass(frozen=True)
class _PendingGraph:
    """A graph whose C++ is still being built."""

    graph: ExportedGraph
    record: CapturedCall
    entries: dict[str, str]
    """Those of the fingerprint."""
    files: dict[Path, Future[None]]
    """With max_autotune, the tuned one comes second."""
    lora: Future[None] | None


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
        environment: Environment,
        config: Config,
        max_autotune: bool,
        lora: Collection[str],
        log: Log,
    ) -> None:
        """`lora` has the paths of the targets whose graphs also get a form that takes LoRAs."""
        self._lora = lora
        self.failures: list[str] = []
        self.options = inductor_options(environment, config)
        require_known(config.passes)
        self.passes = switched_on(config.passes)
        self._variants = {"": self.options}
        if max_autotune:  # the tuned graph has to beat one that is not tuned
            plain = {name: each for name, each in self.options.items() if name not in MAX_AUTOTUNE}
            self._variants = {"": plain, ".tuned": self.options | MAX_AUTOTUNE}
        self._pending: list[_PendingGraph] = []
        self._folder = folder
        self._environment = environment
        self._config = config
        self._log = log

    @property
    def paths(self) -> set[str]:
        """The paths of the modules that have a graph so far."""
        return {path for each in self._pending for path in each.graph.modules}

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
        is_auxiliary: bool = False,
        splittable: Collection[str] = (),
    ) -> list[Uncompiled]:
        """Does all that needs the GPU. The C++ goes on building in the background.

        A `splittable` module is left to its blocks, unless one graph serves all its sizes.
        """
        alike: dict[tuple[type, str], list[str]] = {}
        for path, error in capture.unsupported.items():
            alike.setdefault((type(modules[path]), str(error)), []).append(path)
        refusals = [Uncompiled.of(paths, modules, capture.unsupported[paths[0]]) for paths in alike.values()]
        device, traceable = self._environment.device, []
        for group in capture.groups.values():
            try:
                TraceSummary.of(group.records[0].module, group.records[0].call, device)
                traceable.append(group)
            except GuardError as error:
                refusals.append(Uncompiled.of(group.paths, modules, error))
        for group in with_size_arguments(joined(traceable, device), axes_of, device):
            record, axes = group.records[0], axes_of(group)
            if is_auxiliary and (reason := out_of_range([each.call for each in group.records], axes)):
                self._log.warning(f"{record.path} is left to eager: {reason}")
                continue
            try:
                self._cover(group, axes, is_auxiliary, record.path in splittable)
            except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
                if isinstance(error, AxisError) or is_out_of_memory(error):
                    self.failures.append(self._log.failure(error, _named(record.module, record.path)))
                else:
                    refusals.append(Uncompiled.of(group.paths, modules, error))
                    self._log.traceback(error, is_foreseen=True)
        return refusals

    def finish(self) -> Iterator[CompiledGraph]:
        """Each as soon as its C++ is built, so that the gate runs while that of the others still builds."""
        has_target = False
        for pending in self._pending:
            try:
                with self._log.stage(f"wait for the C++ of {pending.graph.name}"):
                    finished = self._finish(pending)
            except Exception as error:  # noqa: BLE001  One graph's failure must not stop the others.
                culprit = _named(pending.record.module, pending.graph.modules[0])
                self.failures.append(self._log.failure(error, culprit))
            else:
                has_target |= not finished.auxiliary
                yield finished
        if not has_target:
            raise self._nothing_compiled()

    def _nothing_compiled(self) -> BuildError:
        return BuildError(f"Nothing compiled. {next(iter(self.failures), 'The examples call no target.')}")

    def _cover(
        self, group: CallGroup, axes: Mapping[str, Axis], is_auxiliary: bool, is_splittable: bool
    ) -> None:
        """One graph, unless the model's code takes different paths for different sizes."""
        waiting = group.records
        require_pure(waiting[0].module, waiting[0].call)
        while waiting:
            unit_dims = _unit_dims(waiting[0].call)
            alike, unserved = (
                [each for each in some if _unit_dims(each.call) == unit_dims]
                for some in (group.records, waiting)
            )
            pending = self._compile(group, alike, unserved, axes, is_auxiliary, is_splittable)
            signature = pending.graph.signature
            left = [record for record in waiting if not accepts(signature, record.call)]
            if len(left) == len(waiting):
                self._discard(pending)
                reason = signature.mismatch(left[0].call.constants, left[0].call.tensor_meta())
                raise AxisError(
                    f"its graph serves none of the examples: {reason and reason.cause}",
                    "Add an example of another size.",
                )
            self._pending.append(pending)
            if waiting := left:
                self._log.info(
                    f"{pending.graph.name} does not hold for every size seen, so another graph follows"
                )

    def _compile(
        self,
        group: CallGroup,
        records: Sequence[CapturedCall],
        unserved: Sequence[CapturedCall],
        axes: Mapping[str, Axis],
        is_auxiliary: bool,
        is_splittable: bool,
    ) -> _PendingGraph:
        """For the `unserved` ones among the records, and for as many of the others as come with them."""
        name = self._unused_name(group.module_class)
        module, calls = records[0].module, [record.call for record in records]
        device, files, batch = self._environment.device, {}, BatchAxis.of(records, axes)
        every, waiting = (
            [batch.first_sample(each.call) if batch else each.call for each in some]
            for some in (records, unserved)
        )
        autograd = TraceSummary.of(module, unserved[0].call, device).trace.options.autograd
        is_replaced = "quantized_attention" in self.passes and not is_auxiliary
        backend = self._config.plan.backend if is_replaced else None
        attention = fastest(module, waiting[0], autograd, backend, self._environment, self._log)
        context = PassContext(self._environment, quantized_attention=attention.replaced, backend=backend)
        trace = partial(ExportedModule, module, passes=self.passes, context=context, unread=group.unread)
        with untied(module), preferring(attention.sdpa):
            with self._log.stage(f"export {name}"):
                traced = exported_with_axes(trace, every, waiting, axes, group.unread, autograd)
            if is_splittable and not all(map(partial(accepts, traced.signature()), every)):
                raise BuildError("its code fixes the sizes that it is traced at", _KEEP_SIZES_DYNAMIC)
            counts = ", ".join(f"{each} {count}" for each, count in traced.matches.items())
            self._log.info(f"{name}: matches by pass: {counts}" if counts else f"{name}: no pass is applied")
            for suffix, options in self._variants.items():
                with self._log.stage(f"compile {name}{' with max_autotune' * bool(suffix)}"):
                    file = self._folder / f"{name}{suffix}.pt2"
                    files[file] = traced.compile(file, options)
            signature, lora, lora_matches = traced.signature(), None, dict[str, int]()
            if not autograd and self._serves_lora(group):
                lora, lora_matches = self._compile_for_lora(name, traced, signature)
            signature = batch.added_to(signature) if batch else signature
            served = [each for each in unserved if accepts(signature, each.call)]
            if served and not all(accepts(signature, each) for each in calls):  # other graphs have the rest
                signature = narrowed(signature, signature.sizes(served[0].call.tensor_meta()))
            sizes = _traced_sizes(signature, traced.call, calls)
            operations = tuple(
                recorded_operations(
                    module, traced.call, device, signature, traced.weights, traced.scalar_inputs, sizes
                )
            )

        structure, weights = Structure(module), Weights(traced.weights)
        on_host = (path for path, tensor in weights.tensors.items() if tensor.is_cpu)
        largest = max(traced.weights.values(), key=torch.numel, default=None)
        graph = ExportedGraph(
            name=name,
            modules=tuple(group.paths),
            module_class=group.module_class,
            fingerprint=structure.digest,
            unquantized_fingerprint=structure.unquantized_digest,
            host_weights=tuple(on_host) if self._environment.cuda else (),
            channels_last=traced.channels_last,
            auxiliary=is_auxiliary,
            code=group.code,
            signature=signature,
            output=traced.output,
            operations=operations,
            weights=tuple(traced.weights),
            weight_layout=weights.layout,
            largest_weight=None if largest is None else describe_tensor(largest),
            checks_values=traced.checks_values,
            attention=attention.sdpa,
            quantized_attention=attention.replaced,
            matches=traced.matches,
            lora_matches=lora_matches,
            custom_operations=traced.custom_operations,
            factor_count=len(traced.scalar_inputs),
        )
        pending = _PendingGraph(graph, (served or unserved)[0], structure.entries, files, lora)
        try:
            return replace(pending, graph=with_strides(graph, served, device)) if served else pending
        except GuardError:
            self._discard(pending)
            raise

    def _discard(self, pending: _PendingGraph) -> None:
        lora = {self._folder / pending.graph.lora_file: pending.lora} if pending.lora else {}
        for file, future in (pending.files | lora).items():
            future.exception()
            file.unlink(missing_ok=True)

    def _serves_lora(self, group: CallGroup) -> bool:
        """Its modules may be the blocks of a target that did not compile as a whole."""
        return any(
            f"{path}.".startswith(f"{each}.".lstrip(".")) for path in group.paths for each in self._lora
        )

    def _compile_for_lora(
        self, name: str, plain: ExportedModule, signature: Signature
    ) -> tuple[Future[None] | None, dict[str, int]]:
        """With its counts of matches. A failure here costs the LoRAs alone."""
        if not plain.has_layers:
            return None, {}
        try:
            with self._log.stage(f"export and compile {name} for LoRAs"):
                traced = plain.with_lora()
                future = traced.compile(file := self._folder / lora_file(name), self._variants[""])
            if (narrower := traced.signature()).tensors != signature.tensors or (
                set(narrower.conditions) - set(signature.conditions)
            ):
                future.exception()
                file.unlink(missing_ok=True)
                raise BuildError(f"it holds for fewer sizes ({', '.join(narrower.conditions)})")
        except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
            self._log.failure(error, f"{name} will run eager with a LoRA")
            return None, {}
        return future, traced.matches

    def _finish(self, pending: _PendingGraph) -> CompiledGraph:
        graph, (file, *tuned) = pending.graph, pending.files
        for future in filter(None, (*pending.files.values(), pending.lora)):
            future.result()
        autotuned = bool(tuned) and self._is_faster(tuned[0], file, pending)
        if autotuned:
            tuned[0].replace(file)
        elif tuned:
            tuned[0].unlink()

        (self._folder / graph.structure_file).write_text(json.dumps(pending.entries, indent=0))
        ranges = "".join(f", {axis} {low} to {high}" for axis, (low, high) in graph.signature.axes.items())
        self._log.info(
            f"{graph.name}: {file.stat().st_size / 1e6:.2f} MB for {len(graph.modules)} module(s){ranges}"
        )
        lora = [self._folder / graph.lora_file] if pending.lora else []
        needs = symbols.needed_by(b"".join(each.read_bytes() for each in (file, *lora)))
        if newer := symbols.beyond(needs, symbols.OLDEST_SPACE):
            self._log.warning(f"{graph.name} needs {newer[0]}, which a Space on Python 3.10 does not have")
        return CompiledGraph(
            **dict(graph),
            sha256=sha256(file),
            lora_sha256=next(map(sha256, lora), None),
            needs=needs,
            autotuned=autotuned,
        )

    def _is_faster(self, tuned: Path, plain: Path, pending: _PendingGraph) -> bool:
        def run(file: Path) -> Callable[[], object]:
            binary = Binary(lambda: file, sha256(file), self._environment)
            forward = bare_guard(pending.record.module, Candidate(pending.graph, binary))
            return torch.no_grad()(partial(pending.record.call.run, forward))

        after, before = milliseconds(
            {"tuned": run(tuned), "plain": run(plain)}, seconds_per_turn=0.3, turns=5
        ).values()
        faster = after < before * _MIN_SPEED_RATIO
        verdict = "kept" if faster else "dropped"
        self._log.info(
            f"{pending.graph.name}: max_autotune is {verdict}, with {after:.2f} ms against {before:.2f} ms"
        )
        return faster

    def _unused_name(self, module_class: str) -> str:
        stem = graph_stem(module_class)
        same_class = sum(each.graph.name.partition("-")[0] == stem for each in self._pending)
        return f"{stem}-{same_class + 1}" if same_class else stem


def _named(module: nn.Module, path: str) -> str:
    return f"{type(module).__name__} at {path or 'the top'}"


def _unit_dims(call: Call) -> list[tuple[str, int]]:
    """Where carried state has one entry, as a cache has after one frame. No dynamic dim covers that."""
    shapes = ((path, call.tensors[path].shape) for path in call.contained())
    return [(path, dim) for path, shape in shapes for dim in range(1, len(shape)) if shape[dim] == 1]


def _traced_sizes(signature: Signature, exported: Call, calls: Sequence[Call]) -> list[dict[str, int]]:
    """Where the operations are recorded. `load` traces at the first, and a batch of 2 holds for any batch."""
    served = [each for each in calls if accepts(signature, each)]
    sizes = [signature.sizes(each.tensor_meta()) for each in (exported, *served)]
    if batch := signature.per_sample:
        sizes[0][batch] = max(signature.axes[batch][0], 2)
    return [*sizes, *filter(signature.covers, (each for each, _ in corners(signature.axes)))]


def accepts(signature: Signature, call: Call) -> bool:
    """Without the leeway of the guard, which traces a call that is spelt otherwise before it trusts it."""
    call = call.with_size_arguments(signature.size_arguments)
    is_alike = signature.masked(call.constants) == signature.masked(signature.constants)
    return is_alike and signature.mismatch(call.constants, call.tensor_meta()) is None
