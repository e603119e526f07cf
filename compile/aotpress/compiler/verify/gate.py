"""The gate: a saved graph, run through the real loader on inputs that it has never seen, must equal eager."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...config import Gate
from ...core.accuracy import compare, distance
from ...core.calls.outputs import is_state
from ...core.modules.forward import original_forward
from ...core.timing import milliseconds
from ...errors import GateError, GuardError, LoadError
from ...events import Log
from ...format.graph import Check, CompiledGraph, Graph, summarised
from ...format.manifest import Package
from ...precision.apply import Originals, swap, unquantized
from ...precision.attention.base import SparseBackend
from ...serving.load.loader import unload
from ...serving.load.patcher import Patcher
from ...serving.report import Report
from ...tracing.errors import forward_line
from ..capture.calls import Capture, CapturedCall
from ..shapes.dynamic import accepts
from ..shapes.strides import in_any_order
from .attention import kernel_checks, rounding
from .lora import lora_probes, weak_lora_check
from .probes import Probe, probes
from .sparsity import sparse_checks
from .timings import by_size


class _NotServedError(GateError):
    """The guard has sent a probe to eager."""


@dataclass(frozen=True)
class Verifier:
    package: Package
    """It has no graphs yet."""
    folder: Path
    traced: Capture
    fresh: Capture
    """A capture of the same examples, from another seed."""
    bounds: Gate
    originals: Originals
    log: Log

    def verify(self, graph: CompiledGraph) -> Graph:
        """`graph` with its checks. Raises GateError if one fails."""
        with self.log.stage(f"verify {graph.name}"):
            alone, plain = self._alone(graph), list(probes(graph, self._records(graph)))
            attention_checks = self._attention_checks(graph, plain[0])
            try:
                checks = self._checks(plain, alone)
            except GateError as error:
                raise GateError(
                    f"{error} Its `forward` is at {forward_line(plain[0].source.module)}. To find the cause, "
                    "build with `passes = false`, and then with `targets` further inside."
                ) from error
            attention_checks += self._sparse_checks(graph, plain[0])
            graph, lora_checks = self._with_verified_lora(graph, plain)
        return Graph(
            **{name: getattr(graph, name) for name in CompiledGraph.model_fields},
            checks=summarised(checks),
            attention_checks=summarised(attention_checks),
            lora_checks=summarised(lora_checks),
        )

    def measure(self, graph: Graph) -> Graph:
        """`graph` with its timings, which need an idle machine, and with what quantising costs."""
        record = self._records(graph)[0].restored()
        with loaded(record.module, self._alone(graph), self.folder, strict=True), torch.no_grad():
            eager_ms, compiled_ms = self._milliseconds(graph, record)
            error, timings = self._quantization_error(graph, record), by_size(graph, record)
        figures = {"quantization_error": error, "eager_ms": eager_ms, "compiled_ms": compiled_ms}
        return Graph.model_validate(dict(graph, timings=timings) | figures)

    def _alone(self, graph: CompiledGraph) -> Package:
        return self.package.model_copy(update={"graphs": (graph,), "quantization": {}, "splits": ()})

    def _records(self, graph: CompiledGraph) -> list[CapturedCall]:
        """Other inputs to the block that was traced, then other blocks at other steps."""
        first = _records(graph, self.fresh, last=False) or _records(graph, self.traced, last=False)
        return first + _records(graph, self.traced, last=True)

    def _checks(self, some: Iterable[Probe], alone: Package) -> list[Check]:
        alike = groupby(some, key=lambda probe: (probe.source.module, probe.alter_weights))
        found = (check for _, each in alike for check in _run(list(each), alone, self.folder))
        return list(enforce_bounds(alone.graphs[0].name, found, self.bounds, self.log))

    def _attention_checks(self, graph: CompiledGraph, probe: Probe) -> list[Check]:
        backend, calls = self.package.backend, graph.quantized_attention
        found = kernel_checks(backend, calls, probe, self.package.environment) if backend and calls else ()
        return list(enforce_bounds(graph.name, found, Gate(), self.log))

    def _sparse_checks(self, graph: CompiledGraph, probe: Probe) -> list[Check]:
        if not (graph.sparse_attention and isinstance(backend := self.package.backend, SparseBackend)):
            return []
        compiled = partial(self._run_compiled, self._alone(graph))
        found = sparse_checks(backend, graph.sparse_attention, probe, self.package.environment, compiled)
        return list(enforce_bounds(graph.name, found, Gate(), self.log))

    def _run_compiled(self, alone: Package, record: CapturedCall) -> Any:
        with loaded(record.module, alone, self.folder, strict=True):
            return record.call.run(record.module.forward)

    def _with_verified_lora(
        self, graph: CompiledGraph, plain: Sequence[Probe]
    ) -> tuple[CompiledGraph, list[Check]]:
        """A form that the guard would not run costs the LoRAs alone. One that is wrong fails the gate."""
        try:
            return graph, self._lora_checks(plain, self._alone(graph)) if graph.lora_sha256 else []
        except _NotServedError as error:
            self.log.warning(f"{graph.name} will run eager with a LoRA. {error.__cause__}")
            (self.folder / graph.lora_file).unlink()
            return graph.model_copy(update={"lora_sha256": None, "lora_matches": {}}), []

    def _lora_checks(self, plain: Sequence[Probe], alone: Package) -> list[Check]:
        checks = self._checks(lora_probes(plain), alone)
        # A config's bounds are on outputs, and this is a share.
        weak = weak_lora_check(plain[0], partial(self._run_compiled, alone))
        return [*checks, *enforce_bounds(alone.graphs[0].name, [weak], Gate(), self.log)]

    def _milliseconds(self, graph: CompiledGraph, record: CapturedCall) -> tuple[float, float]:
        """Eager's and the graph's. Eager is unquantised, since it is slower on quantised weights."""
        call, module = record.call, record.module
        originals = self._originals(module)
        weights = {"eager": originals, "aoti": {layer: layer.weight for layer in originals}}
        runs = {
            "eager": partial(call.run, original_forward(module)),
            "aoti": partial(call.run, module.forward),
        }
        try:
            before, after = milliseconds(
                runs, seconds_per_turn=0.06, turns=5, switch=lambda name: swap(weights[name])
            ).values()
        finally:
            swap(weights["aoti"])
        self.log.info(f"{graph.name}: eager {before:.2f} ms, AOTI {after:.2f} ms, {before / after:.2f}x")
        return before, after

    def _quantization_error(self, graph: CompiledGraph, record: CapturedCall) -> float | None:
        if not ((originals := self._originals(record.module)) or graph.quantized_attention):
            return None
        outputs = record.call.run(record.module.forward)
        with unquantized(originals):
            error = distance(record.module, record.call, outputs)
        self.log.info(f"{graph.name}: error {error:.2e} against the unquantised module")
        if error > (bound := self.bounds.quantization_error or math.inf):
            raise GateError(
                f"{graph.name} has an error of {error:.2e} against the unquantised module, above "
                f"`gate.quantization_error` ({bound:.2e}). Nothing was published. Quantise fewer layers."
            )
        return error

    def _originals(self, module: nn.Module) -> Originals:
        layers = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
        return {layer: self.originals[layer] for layer in layers if layer in self.originals}


def enforce_bounds(name: str, checks: Iterable[Check], bounds: Gate, log: Log) -> Iterator[Check]:
    """Carried state may have dozens of tensors, so the log gets only the one nearest to its bound."""
    for _, group in groupby(map(bounds.tightened, checks), key=attrgetter("probe")):
        of_probe = list(group)
        state = (each for each in of_probe if is_state(each.output))
        worst = max(state, key=attrgetter("share_of_bound"), default=None)
        for check in of_probe:
            if check is worst or not (check.passed and is_state(check.output)):
                log.check(f"{name} on {check}")
            if not check.passed:
                raise GateError(f"{name} does not match eager on {check}. Nothing was published.")
            yield check


@contextmanager
def loaded(model: Any, package: Package, folder: Path, strict: bool) -> Iterator[Report]:
    """`model` running a package that is not published yet."""
    patcher = Patcher(model, serves_siblings=False)
    patcher.add_package(package, folder.joinpath)
    try:
        yield patcher.apply(strict)
    finally:
        unload(model)


def _records(graph: CompiledGraph, capture: Capture, last: bool) -> list[CapturedCall]:
    """One for each shape."""
    found: dict[Hashable, CapturedCall] = {}
    for group in capture.groups.values():
        for captured in (group.last if last else group.first).values():
            record = captured.with_size_arguments(graph.signature.size_arguments)
            is_served = record.path in graph.modules and accepts(graph.signature, record.call)
            if is_served and (last or record.shapes not in found):
                found[record.shapes] = record
    return list(found.values())


def _run(alike: Sequence[Probe], package: Package, folder: Path) -> list[Check]:
    """Probes of one module with the same weights. They share a load, since each load traces the module."""
    module, name, checks = alike[0].source.module, package.graphs[0].name, []
    precision = rounding(package.backend, package.graphs[0].quantized_attention)

    def run(label: str, record: CapturedCall) -> list[Check]:
        unordered = in_any_order(package.graphs[0], record, package.environment.device)
        return compare(label, module, record.call, module.forward, record.outputs, precision, unordered)

    try:
        with alike[0].weights(), loaded(module, package, folder, strict=True) as report:
            for count, probe in enumerate(alike, 1):
                checks += run(probe.label, probe.record())
                if report.compiled_calls != count:
                    raise GateError(f"it did not run on {probe.label}, so it is not verified")
    except (LoadError, GuardError, GateError) as error:
        kind = GateError if isinstance(error, GateError) else _NotServedError
        raise kind(f"{name} failed the gate: {error.cause.rstrip('.')}. Nothing was published.") from error
    return checks
