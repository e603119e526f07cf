"""Decides whether a module's code makes the operations of a graph, and with which weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.calls import Call, autocast
from ..core.weights import Weights
from ..errors import GuardError
from ..format.graph import ExportedGraph
from ..format.operations import Operations
from ..format.signature import NOTHING, TensorMeta
from ..tracing.operations import OTHER_OPERATIONS
from ..tracing.trace import Trace
from .example_call import example_call
from .lora import LinearLayers
from .traces import Tracer, Watch

Run = Callable[[Call], object]

_QUANTIZED_OTHERWISE = (
    "its weights are not quantised as the graph's are. Drop the line that quantises the model (`quantize_`, "
    "or a `quantization_config`): a quantised package does that itself"
)


class Inputs(NamedTuple):
    """What a graph takes from a module."""

    weights: dict[str, Tensor]
    factors: tuple[float, ...] = ()
    layers: LinearLayers | None = None


class Matcher:
    def __init__(self, graph: ExportedGraph, device: str) -> None:
        self.graph = graph
        self._tracer = Tracer(graph.signature, device)

    def inputs(self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch) -> Inputs:
        """Raises GuardError if the graph is not right for this call."""
        found = self._current(module, call, sizes, watch)
        weights = self._laid_out(self._used(found, sizes, watch), watch).tensors
        layers = LinearLayers(found, watch.snapshots[found], self._expected(sizes).layer_calls)
        return Inputs(weights, found.factors, layers)

    def verify(self, module: nn.Module, call: Call, run: Run, watch: Watch) -> None:
        """Equal operations need no trial on numbers."""

    def require_fit(self, module: nn.Module, watch: Watch, quantizing: bool) -> None:
        """For the call that the graph was built for. With `quantizing`, the weights may still be plain."""
        with self._example(module, {}) as call:
            found = self._current(module, call, self._usual_sizes(), watch)
        used = self._used(found, self._usual_sizes(), watch)
        if not (quantizing and used.layout is None):
            self._laid_out(used, watch)

    def prepare(self, module: nn.Module, watch: Watch, both_spellings: bool) -> None:
        """Trace now, so that the first call does not have to."""
        constants, sizes = self.graph.signature.constants, self._usual_sizes()
        other = {path: NOTHING[constants[path] == NOTHING[0]] for path in self.graph.signature.optional}
        for changes in [{}, other] if both_spellings and other else [{}]:
            with self._example(module, changes) as call:
                self._current(module, call, sizes, watch)

    def _usual_sizes(self) -> Mapping[str, int]:
        return self.graph.operations[0].sizes

    def _current(self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch) -> Trace:
        expected = self._expected(sizes)
        found = self._tracer.current(module, call, sizes, expected.sizes, expected, watch)
        if found.failure or found.digest != expected.digest:
            raise GuardError(self._explained(found.failure or OTHER_OPERATIONS, module, call, expected))
        return found

    def _expected(self, sizes: Mapping[str, int]) -> Operations:
        for each in self.graph.operations:
            if each.holds_at(sizes):
                return each
        raise GuardError(f"at the sizes {dict(sizes)} its code takes a branch that the build did not")

    def _explained(self, failure: str, module: nn.Module, call: Call, expected: Operations | None) -> str:
        """With what differs from a module that the graph has served."""
        served = (each for each in self._tracer.known(call, expected) if not each.failure)
        difference = next(filter(None, (each.reads.difference(module) for each in served)), None)
        return (
            f"{difference}, and {failure}" if difference and failure.startswith(OTHER_OPERATIONS) else failure
        )

    def _used(self, found: Trace, sizes: Mapping[str, int], watch: Watch) -> Weights:
        values, used = watch.snapshots[found].values, dict[int, Tensor]()
        for index, read in zip(self._expected(sizes).inputs, found.uses, strict=True):
            if used.setdefault(index, values[read]) is not values[read]:
                raise GuardError(
                    f"`{found.reads.steps[read].path}` was the same tensor as `{self.graph.weights[index]}` "
                    "in the build"
                )
        return Weights({path: used[index] for index, path in enumerate(self.graph.weights)})

    def _laid_out(self, used: Weights, watch: Watch) -> Weights:
        watch.checks.append(used.is_unchanged)
        if used.layout != self.graph.weight_layout:
            raise GuardError(
                _QUANTIZED_OTHERWISE if used.layout else "its weights are not quantised as the graph's are"
            )
        return used

    @contextmanager
    def _example(self, module: nn.Module, changes: Mapping[str, str]) -> Iterator[Call]:
        signature = self.graph.signature
        positional = self.graph.operations[0].options.positional if self.graph.operations else 0
        call = example_call(module, signature, positional, changes)
        tensors = {
            path: TensorMeta(signature.tensors[path].dtype, signature.tensors[path].device, shape)
            for path, shape in signature.shapes(self._usual_sizes()).items()
            if path in call.tensors
        }
        if reason := signature.mismatch(call.constants, tensors):
            raise GuardError(reason)
        with torch.no_grad(), autocast(call.autocast):
            yield call
