"""From groups of captured calls to compiled graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ..config import Config
from ..core.calls import Call, describe_tensor
from ..core.fingerprint import Fingerprint
from ..core.structure import Structure
from ..core.timing import milliseconds
from ..core.weights import Weights
from ..environment import Environment
from ..errors import BuildError
from ..events import Log
from ..format import structure_file, symbols
from ..format.graph import CompiledGraph, ExportedGraph, graph_stem, lora_file
from ..format.manifest import sha256
from ..format.signature import Signature
from ..serving.candidate import Candidate
from ..serving.guard import bare_guard
from ..serving.runtime import Binary
from .attention import choice
from .axes import exported_with_axes
from .behaviour import Behaviour, recorded_operations, untied
from .capture import CallGroup, Capture, CapturedCall
from .dynamic_shapes import corners, out_of_range
from .export import TracedModule
from .inductor import MAX_AUTOTUNE, inductor_options
from .passes import require_known, switched_on
from .per_sample import BatchAxis
from .purity import require_pure
from .sharing import joined

_MIN_SPEED_RATIO = 0.995
"""Less than half a percent is noise."""


@dataclass(frozen=True)
class _PendingGraph:
    """A graph whose C++ is still being built."""

    graph: ExportedGraph
    record: CapturedCall
    fingerprint: Fingerprint
    files: dict[Path, Future[None]]
    """With max_autotune, the tuned one comes second."""
    lora: Future[None] | None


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
        self._variants = {"": self.options} | (
            {".tuned": self.options | MAX_AUTOTUNE} if max_autotune else {}
        )
        self._pending: list[_PendingGraph] = []
        self._folder = folder
        self._environment = environment
        self._config = config
        self._log = log

    @property
    def is_building(self) -> bool:
        return bool(self._pending)

    def require_any(self) -> None:
        if not self._pending:
            raise self._nothing_compiled()

    def start(self, capture: Capture, auxiliary: Collection[str]) -> None:
        """Does all that needs the GPU. The C++ goes on building in the background."""
        for path, why in capture.unsupported.items():
            self.failures.append(self._log.failure(BuildError(why), path or "The model"))
        groups = joined(capture.groups.values(), self._environment.device)
        others = [group for group in groups if all(path in auxiliary for path in group.paths)]
        for group in (each for each in groups if not any(each is other for other in others)):
            self._start(group, is_auxiliary=False)
        for group in others if self._pending else ():
            path, calls = group.records[0].path, [record.call for record in group.records]
            if reason := out_of_range(calls, self._config.axes_of(path)):
                self._log.warning(f"{path} is left to eager: {reason}")
            else:
                self._start(group, is_auxiliary=True)

    def finish(self) -> Iterator[CompiledGraph]:
        """Each as soon as its C++ is built, so that the gate runs while that of the others still builds."""
        has_target = False
        for pending in self._pending:
            finished = []
            with (
                self._log.stage(f"wait for the C++ of {pending.graph.name}"),
                self._isolating_failures(pending.graph.module_class, pending.graph.modules[0]),
            ):
                finished.append(self._finish(pending))
            has_target |= any(not each.auxiliary for each in finished)
            yield from finished
        if not has_target:
            raise self._nothing_compiled()

    def _nothing_compiled(self) -> BuildError:
        return BuildError(f"Nothing compiled. {self.failures[0]}")

    @contextmanager
    def _isolating_failures(self, module_class: str, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
            self.failures.append(self._log.failure(error, f"{module_class} at {path or 'the top'}"))

    def _start(self, group: CallGroup, is_auxiliary: bool) -> None:
        with self._isolating_failures(group.module_class, next(iter(group.paths))):
            self._cover(group, is_auxiliary)

    def _cover(self, group: CallGroup, is_auxiliary: bool) -> None:
        """One graph, unless the model's code takes different paths for different sizes."""
        waiting = group.records
        require_pure(waiting[0].module, waiting[0].call)
        while waiting:
            alike = [each for each in waiting if _unit_dims(each.call) == _unit_dims(waiting[0].call)]
            pending = self._compile(group, alike, is_auxiliary)
            signature = pending.graph.signature
            left = [record for record in waiting if not accepts(signature, record.call)]
            if len(left) == len(waiting):
                lora = {self._folder / pending.graph.lora_file: pending.lora} if pending.lora else {}
                for file, future in (pending.files | lora).items():
                    future.exception()
                    file.unlink(missing_ok=True)
                reason = signature.mismatch(left[0].call.constants, left[0].call.tensor_meta())
                raise BuildError(
                    f"its graph serves none of the examples: {reason}. Add an example of another size."
                )
            self._pending.append(pending)
            if waiting := left:
                self._log.info(
                    f"{pending.graph.name} does not hold for every size seen, so another graph follows"
                )

    def _compile(
        self, group: CallGroup, records: Sequence[CapturedCall], is_auxiliary: bool
    ) -> _PendingGraph:
        name = self._unused_name(group.module_class)
        module, calls = records[0].module, [record.call for record in records]
        axes = self._config.axes_of(records[0].path)
        device, files, batch = self._environment.device, {}, BatchAxis.of(records, axes)
        exported_calls = list(map(batch.first_sample, calls)) if batch else calls
        autograd = Behaviour.of(module, calls[0], device).trace.options.autograd
        may_quantize = self._config.attention == "8bit" and "quantized_attention" in self.passes
        attention = choice.fastest(
            module,
            exported_calls[0],
            autograd,
            may_quantize and not is_auxiliary,
            self._environment,
            self._log,
        )
        trace = partial(
            TracedModule,
            module,
            passes=self.passes,
            environment=self._environment,
            unread=group.unread,
            quantized_attention=attention.quantized,
        )
        with untied(module), choice.preferring(attention.backend):
            with self._log.stage(f"export {name}"):
                traced = exported_with_axes(trace, exported_calls, axes, group.unread, autograd)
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
            sizes = _traced_sizes(signature, traced.call, calls)
            operations = tuple(
                recorded_operations(
                    module, traced.call, device, signature, traced.weights, traced.factors, sizes
                )
            )

        structure, weights = Structure.of(module), Weights(traced.weights)
        on_host = (path for path, tensor in weights.tensors.items() if tensor.is_cpu)
        largest = max(traced.weights.values(), key=torch.numel, default=None)
        graph = ExportedGraph(
            name=name,
            modules=tuple(group.paths),
            module_class=group.module_class,
            fingerprint=structure.fingerprint.digest,
            unquantized_fingerprint=structure.fingerprint.unquantized_digest,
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
            attention=attention.backend,
            quantized_attention=attention.quantized,
            matches=traced.matches,
            lora_matches=lora_matches,
            factor_count=len(traced.factors),
        )
        record = next((each for each in records if accepts(signature, each.call)), records[0])
        return _PendingGraph(graph, record, structure.fingerprint, files, lora)

    def _serves_lora(self, group: CallGroup) -> bool:
        """Its modules may be the blocks of a target that did not compile as a whole."""
        return any(
            f"{path}.".startswith(f"{each}.".lstrip(".")) for path in group.paths for each in self._lora
        )

    def _compile_for_lora(
        self, name: str, plain: TracedModule, signature: Signature
    ) -> tuple[Future[None] | None, dict[str, int]]:
        """With its counts of matches. A failure here costs the LoRAs alone."""
        if not plain.has_layers:
            return None, {}
        try:
            with self._log.stage(f"export and compile {name} for LoRAs"):
                traced = plain.with_lora()
                future = traced.compile(file := self._folder / lora_file(name), self.options)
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

        structure_file.write(self._folder / graph.structure_file, pending.fingerprint.entries)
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
    is_alike = signature.masked(call.constants) == signature.masked(signature.constants)
    return is_alike and signature.mismatch(call.constants, call.tensor_meta()) is None
