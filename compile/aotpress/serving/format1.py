"""Graphs of package format 1, whose manifests do not say which operations they were built from."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ..core import accuracy
from ..core.calls.call import Call
from ..core.modules.forward import original_forward
from ..core.modules.structure import Structure
from ..errors import GateError, GuardError, summary
from ..format.graph import ExportedGraph
from ..tracing.cache import Current, Watch
from ..tracing.operations.log import OTHER_OPERATIONS
from ..tracing.trace import Trace
from .guard.matcher import Inputs, Matcher, Run

_version = attrgetter("_version")


class Format1Matcher(Matcher):
    """The first trace whose call passes a trial against eager stands for the operations of the build."""

    def __init__(self, graph: ExportedGraph, device: str) -> None:
        super().__init__(graph, device)
        self._accepted: list[Trace] = []
        self._trials: dict[Hashable, tuple[str | None, list[Tensor]]] = {}

    def inputs(self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch) -> Inputs:
        found = self._current(module, call, sizes, watch)
        structure = Structure.of(module)
        watch.checks.append(lambda _: structure.changes.is_unchanged())
        if structure.unsupported_reason or structure.fingerprint.digest != self.graph.fingerprint:
            raise GuardError(structure.unsupported_reason or "its attributes have changed since `load`")
        return Inputs(found, dict(structure.bindings.items()))

    def verify(self, module: nn.Module, call: Call, run: Run, watch: Watch) -> None:
        sizes = self.graph.signature.sizes(call.tensor_meta())
        found, snapshot = self._current(module, call, sizes, Watch(watch.snapshots))
        used = [snapshot.values[read] for read in found.uses]
        inputs = {id(each): index for index, each in enumerate(Structure.of(module).bindings.tensors)}
        # The graph has its own copy of any tensor from outside the module.
        outside = [each for each in used if id(each) not in inputs and not each.is_inference()]
        versions = list(map(_version, outside))
        watch.checks.append(lambda _: list(map(_version, outside)) == versions)

        places = tuple(inputs.get(id(each), id(each)) for each in used)
        key = (found.digest, found.conditions, places, *versions)
        if key not in self._trials:
            self._trials[key] = _trial(module, self._smallest(call, found), run), outside
        if failure := self._trials[key][0]:
            raise GuardError(
                f"its code or its state has changed since the build, and so has its result ({failure})"
            )
        if found not in self._accepted:
            self._accepted.append(found)

    def require_fit(self, module: nn.Module, watch: Watch, quantizing: bool) -> None:
        raise GuardError("it has another structure")

    def _usual_sizes(self) -> Mapping[str, int]:
        return {axis: high for axis, (_, high) in self.graph.signature.axes.items()}

    def _current(self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch) -> Current:
        usual = self._usual_sizes() if self.graph.signature.covers(self._usual_sizes()) else sizes
        found = self._tracer.current(module, call, sizes, usual, None, watch)
        if found.trace.failure:
            raise GuardError(found.trace.failure)
        for each in self._accepted:
            if each.holds_at(sizes) and each.digest != found.trace.digest:
                raise GuardError(
                    ", and ".join(filter(None, (each.reads.difference(module), OTHER_OPERATIONS)))
                )
        return found

    def _smallest(self, call: Call, found: Trace) -> Call:
        """Each ZeroGPU worker repeats the trial, so it is cut down where the operations stay the same."""
        signature = self.graph.signature
        sizes = signature.sizes(call.tensor_meta())
        sizes = {axis: min(max(low, 2), sizes[axis]) for axis, (low, _) in signature.axes.items()}
        if not (signature.covers(sizes) and found.holds_at(sizes)):
            return call
        shapes = signature.shapes(sizes)
        cut = {path: each[tuple(map(slice, shapes[path]))] for path, each in call.tensors.items()}
        return call.with_tensors(cut) if all(cut[path].shape == shapes[path] for path in cut) else call


def _trial(module: nn.Module, call: Call, run: Run) -> str | None:
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return run(Call.bind(inspect.signature(original_forward(module)), args, kwargs))

    try:
        checks = accuracy.compare("first call", module, call, compiled)
    except (GateError, RuntimeError) as error:
        return summary(error)
    return next((str(check) for check in checks if not check.passed), None)
