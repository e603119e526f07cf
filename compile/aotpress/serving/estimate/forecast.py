"""What a guard would do with a call, found without the values of its tensors and without a GPU."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ...core.calls.call import Call
from ...core.calls.outputs import output_builder
from ...errors import GuardError
from ...format.graph import Graph
from ...format.signature import evaluate
from ...precision.weight import without_subclass_dispatch
from ...tracing.cache import Watch
from ...tracing.trace import Trace
from ..guard.candidate import Candidate
from ..guard.guard import Guard, joined_reasons
from ..guard.matcher import Inputs
from ..runtime import unregistered


class UnknownError(Exception):
    """A dry run cannot tell."""


class Forecast(NamedTuple):
    error: GuardError | None
    """Why the call would run eager."""
    outcome: Any = None
    """The module's result, with meta tensors. None if no graph tells its shapes."""
    seconds: float = math.nan


class _Kept(NamedTuple):
    inputs: Inputs | GuardError
    watch: Watch

    def holds_at(self, sizes: Mapping[str, int]) -> bool:
        return any(each.trace.holds_at(sizes) for each in list(self.watch.snapshots)[-1:])


class Forecaster:
    """For one request. Blocks that share a graph share the work on its signature."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._sizes: dict[Hashable, tuple[dict[str, int] | None, GuardError | None]] = {}
        self._forecasts: dict[Hashable, Forecast] = {}

    def forecast(self, guard: Guard, given: Call) -> Forecast:
        errors, nearest, key = list[GuardError](), None, given.key()
        for candidate in guard.candidates:
            if not candidate.graph.operations:
                raise UnknownError("a package of format 1 does not record its operations. Build it again")
            call = given.with_size_arguments(candidate.graph.signature.size_arguments)
            if (candidate, key) not in self._sizes:
                self._sizes[candidate, key] = self._fit(candidate, call)
            sizes, error = self._sizes[candidate, key]
            try:
                if sizes is not None:
                    inputs = _inputs(
                        guard, candidate, call, candidate.graph.operations[0].sizes if error else sizes
                    )
                    nearest = candidate, inputs.found.trace, sizes
                    if not error and inputs.layers.adapters():
                        candidate.lora_binary()
            except GuardError as failure:
                error = error or failure
            if nearest and not error:
                return self._served(guard, key, *nearest, None)
            errors += filter(None, [error])
        reason = joined_reasons(guard.module, errors)
        return self._served(guard, key, *nearest, reason) if nearest else Forecast(reason)

    def _fit(self, candidate: Candidate, call: Call) -> tuple[dict[str, int] | None, GuardError | None]:
        """The sizes of the axes, unless the call is of another kind, and why the graph does not take it."""
        graph, signature = candidate.graph, candidate.graph.signature
        meta = {
            path: each._replace(device=signature.tensors[path].device) if path in signature.tensors else each
            for path, each in call.tensor_meta().items()
        }
        error = signature.mismatch(call.constants, meta) or unregistered(graph.custom_operations)
        if (built := candidate.binary.environment.device) != self._device:
            error = GuardError(f"it runs on {self._device}, built for {built}", "Move the model there.")
        with suppress(LookupError):
            sizes = signature.sizes(meta)
            if not error or all(
                meta[path].shape == signature.shapes(sizes)[path] for path in signature.inputs
            ):
                is_alike = signature.masked(call.constants) == signature.masked(signature.constants)
                return (sizes if is_alike or not error or graph.output.kind != "stateful" else None), error
        return None, error

    def _served(
        self,
        guard: Guard,
        key: Hashable,
        candidate: Candidate,
        trace: Trace,
        sizes: Mapping[str, int],
        error: GuardError | None,
    ) -> Forecast:
        if (memo := (candidate, key, trace, bool(error))) not in self._forecasts:
            graph = candidate.graph
            if any(None in each.shape for each in trace.placements):
                raise UnknownError(f"the shapes that {graph.name} returns depend on its tensors' values")
            tensors = (
                torch.empty(
                    [int(evaluate(str(size), sizes)) for size in each.shape], dtype=each.dtype, device="meta"
                )
                for each in trace.placements
            )
            outcome = output_builder(graph.output, type(guard.module))(tensors)
            seconds = _seconds(graph, sizes, is_compiled=not error) if isinstance(graph, Graph) else math.nan
            self._forecasts[memo] = Forecast(None, outcome, seconds)
        return self._forecasts[memo]._replace(error=error)


def _inputs(guard: Guard, candidate: Candidate, call: Call, sizes: Mapping[str, int]) -> Inputs:
    """They are kept for all the sizes that their trace holds at, since a new request has new ones."""
    key = candidate, call.kind(candidate.graph.signature.factors), call.classes
    kept: _Kept | None = guard.forecasts.get(key)
    with without_subclass_dispatch():
        is_current = kept and kept.holds_at(sizes) and all(check(call) for check in kept.watch.checks)
    if not (kept and is_current):
        watch = Watch(guard.current_snapshots())
        try:
            kept = _Kept(candidate.matcher.inputs(guard.module, call, sizes, watch), watch)
        except GuardError as error:
            kept = _Kept(error.after(), watch)
        guard.forecasts[key] = kept
    if isinstance(kept.inputs, GuardError):
        raise kept.inputs.after()
    return kept.inputs


def _seconds(graph: Graph, sizes: Mapping[str, int], is_compiled: bool) -> float:
    """Between two timings it follows a power of the elements. Above them it is in proportion."""
    signature = graph.signature
    looped = sizes.get(signature.per_sample or "", 1) if is_compiled else 1  # eager takes a batch at once
    elements = max(signature.elements(sizes) / looped, 1)
    example = max(signature.elements(signature.one_sample(graph.operations[0].sizes)), 1)
    rows = graph.timings or [(example, graph.compiled_ms or math.nan, graph.eager_ms or math.nan)]
    timings = [(size, ours if is_compiled else theirs) for size, ours, theirs in rows]
    (smallest, shortest), (largest, longest) = timings[0], timings[-1]
    ms = shortest if elements <= smallest < largest else longest * elements / largest
    for (small, short), (large, long) in pairwise(timings):
        if small < elements <= large:
            ms = short * (long / short) ** (math.log(elements / small) / math.log(large / small))
    return ms / 1000 * looped
