"""Decides whether a module's code makes the operations of a graph, and with which weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ...core.calls.call import Call
from ...core.calls.layouts import Layout
from ...errors import GuardError
from ...format.graph import ExportedGraph
from ...format.operations import Operations
from ...format.signature import ADD_A_SIZE, NOTHING
from ...lora.inputs import LinearLayers
from ...precision.schemes import is_quantized
from ...tracing.cache import Current, Strides, Tracer, Watch
from ...tracing.operations.log import OTHER_OPERATIONS, UNDO
from ...tracing.trace import Trace, stride_axis
from ...tracing.weights import Weights
from .example_call import example_call
from .results import Results

Run = Callable[[Call], object]

_NOT_TWICE = "Drop the line that quantises the model (`quantize_`, or a `quantization_config`)."


class Inputs(NamedTuple):
    """What a graph takes from a module."""

    found: Current
    weights: dict[str, Tensor]
    layers: LinearLayers


class Matcher:
    def __init__(self, graph: ExportedGraph, device: str) -> None:
        self.graph = graph
        self._tracer = Tracer(graph.signature, device)

    def inputs(self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch) -> Inputs:
        """Raises GuardError if the graph is not right for this call."""
        found = self._current(module, call, sizes, watch)
        weights = self._laid_out(self._used(found, sizes), watch).tensors
        return Inputs(found, weights, LinearLayers(*found, self._expected(sizes).layer_calls))

    def results(
        self, module: nn.Module, call: Call, sizes: Mapping[str, int], found: Current, watch: Watch
    ) -> Results:
        """`found` is of contiguous tensors. Where other strides could matter, it traces with them too."""
        graph, made = self.graph, found.trace
        paths = graph.signature.inputs.keys() - {*graph.channels_last, *call.size_arguments}
        layouts = _telling_layouts({path: call.tensors[path] for path in paths}, made)
        weights = _plain_weights(found)
        strides, odd = list(map(Tensor.stride, weights)), _odd_strides(weights)
        watch.checks.append(lambda _: list(map(Tensor.stride, weights)) == strides)

        units = frozenset(
            axis for axis, size in sizes.items() if made.may_copy and size == 1 != made.sizes[axis]
        )
        is_permuted = bool(odd) or any(each.is_permuted for each in layouts.values())
        if is_permuted or units or any(_gaps_matter(path, made) for path in layouts):
            gaps = {
                stride_axis(path, dim): call.tensors[path].stride(dim)
                for path, layout in layouts.items()
                for dim in layout.gaps
            }
            sizes = {**sizes, **gaps}
            found = self._with_strides(module, call, sizes, found, Strides(layouts, odd, units), watch)
        is_as_measured = not is_permuted and sizes.get(graph.signature.per_sample or "", 1) == 1
        return Results(found, sizes, graph.result_orders if is_as_measured else {}, graph.channels_last_state)

    def require_fit(self, module: nn.Module, watch: Watch, quantizing: bool) -> None:
        """For the call that the graph was built for. With `quantizing`, the weights may still be plain."""
        first = self.graph.operations[0]
        with example_call(module, self.graph.signature, first.sizes, first.options.positional) as call:
            used = self._used(self._current(module, call, first.sizes, watch), first.sizes)
        if not (quantizing and used.layout is None):
            self._laid_out(used, watch)

    def prepare(self, module: nn.Module, watch: Watch, both_spellings: bool) -> None:
        """Trace now, so that the first call does not have to."""
        first, constants = self.graph.operations[0], self.graph.signature.constants
        other = {path: NOTHING[constants[path] == NOTHING[0]] for path in self.graph.signature.optional}
        layouts = {path: Layout(order) for path, order in self.graph.argument_orders.items()}
        # The usual request has one sample.
        leading = {spec.shape[0] for spec in self.graph.signature.tensors.values() if len(spec.shape) > 2}
        batches = [
            axis for axis, (low, _) in self.graph.signature.axes.items() if low == 1 and axis in leading
        ]
        for changes in [{}, other] if both_spellings and other else [{}]:
            with example_call(
                module, self.graph.signature, first.sizes, first.options.positional, changes
            ) as call:
                found = self._current(module, call, first.sizes, watch)
                units = frozenset(each for each in batches if found.trace.may_copy and first.sizes[each] != 1)
                if any(strides := Strides(layouts, _odd_strides(_plain_weights(found)), units)):
                    sizes = first.sizes | dict.fromkeys(units, 1)
                    self._with_strides(module, call, sizes, found, strides, watch)

    def _current(self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch) -> Current:
        expected = self._expected(sizes)
        found = self._tracer.current(module, call, sizes, expected.sizes, expected, watch)
        if (failure := found.trace.failure) or found.trace.digest != expected.digest:
            raise self._explained(failure or GuardError(OTHER_OPERATIONS, UNDO), module, call, expected)
        return found

    def _with_strides(
        self,
        module: nn.Module,
        call: Call,
        sizes: Mapping[str, int],
        plain: Current,
        strides: Strides,
        watch: Watch,
    ) -> Current:
        # An axis of size 1 would be a constant of the trace, which would then hold for fewer calls.
        usual = {**sizes, **{axis: each for axis, each in plain.trace.sizes.items() if sizes[axis] == 1}}
        at = usual if plain.trace.holds_at(usual) and not strides.unit_axes else sizes
        found = self._tracer.with_strides(module, call, at, plain.trace, strides, watch)
        is_other = plain.trace.reads_strides and found.trace.digest != plain.trace.digest
        if found.trace.failure or is_other or not found.trace.holds_at(sizes):
            failure = found.trace.failure or GuardError(OTHER_OPERATIONS, "Make them contiguous.")
            raise failure.after("with the strides that its tensors have, ")
        return found

    def _expected(self, sizes: Mapping[str, int]) -> Operations:
        for each in self.graph.operations:
            if each.holds_at(sizes):
                return each
        raise GuardError(
            f"at the sizes {dict(sizes)} its code takes a branch that the build did not", ADD_A_SIZE
        )

    def _explained(
        self, failure: GuardError, module: nn.Module, call: Call, expected: Operations
    ) -> GuardError:
        """With what differs from a module that the graph has served."""
        served = (each for each in self._tracer.known(call, expected) if not each.failure)
        difference = next(filter(None, (each.reads.difference(module) for each in served)), None)
        return failure.after(f"{difference}, and " if difference and failure.cure == UNDO else "")

    def _used(self, found: Current, sizes: Mapping[str, int]) -> Weights:
        values, used = found.snapshot.values, dict[int, Tensor]()
        for index, read in zip(self._expected(sizes).inputs, found.trace.uses, strict=True):
            if used.setdefault(index, values[read]) is not values[read]:
                raise GuardError(
                    f"`{found.trace.reads.steps[read].path}` was the same tensor as "
                    f"`{self.graph.weights[index]}` in the build",
                    UNDO,
                )
        return Weights({path: used[index] for index, path in enumerate(self.graph.weights)})

    def _laid_out(self, used: Weights, watch: Watch) -> Weights:
        watch.checks.append(lambda _: used.is_unchanged())
        if not used.has_torchaos_code():
            raise GuardError(
                "something has replaced a part of torchao's code for its quantised weights", UNDO
            )
        if used.layout != self.graph.weight_layout:
            raise GuardError(
                "its weights are not quantised as the graph's are", _NOT_TWICE if used.layout else UNDO
            )
        return used


def _telling_layouts(arguments: Mapping[str, Tensor], made: Trace) -> dict[str, Layout]:
    """Most slices, such as a chunk of frames, count as contiguous, and so need no trace of their own."""
    layouts = {path: Layout.of(each) for path, each in arguments.items() if not each.is_contiguous()}
    return {
        path: each
        for path, each in layouts.items()
        if each.is_permuted or each.expanded or _gaps_matter(path, made)
    }


def _gaps_matter(path: str, made: Trace) -> bool:
    return made.reads_strides or made.may_copy or any(each.memory == path for each in made.placements)


def _plain_weights(found: Current) -> list[Tensor]:
    weights = (found.snapshot.values[read] for read in dict.fromkeys(found.trace.uses))
    return [each for each in weights if not is_quantized(each)]


def _odd_strides(weights: Iterable[Tensor]) -> Hashable:
    return tuple((index, each.stride()) for index, each in enumerate(weights) if not each.is_contiguous())
