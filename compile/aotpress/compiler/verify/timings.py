"""A graph's time at several sizes, for `aotpress.estimate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ...core.timing import seconds
from ...errors import GuardError
from ...format.graph import CompiledGraph
from ...serving.guard.fallback import eager
from ..capture.calls import CapturedCall
from ..shapes.dynamic import resized

_POINTS = 5
_SECONDS = 0.02
"""A call that is shorter than this is timed more than twice."""


def by_size(graph: CompiledGraph, record: CapturedCall) -> list[tuple[int, float, float]]:
    """`record`'s module is patched. An auxiliary one is left out, since each of its calls takes long."""
    signature, module, found = graph.signature, record.module, {}
    for sizes in () if graph.auxiliary else _sizes(graph, record):
        call = resized(record.call, signature.input_shapes(sizes))
        with suppress(GuardError):  # the gate has probed the ends alone
            found[signature.elements(sizes)] = [
                _milliseconds(partial(call.run, each)) for each in (module.forward, partial(eager, module))
            ]
    return sorted((elements, ours, theirs) for elements, (ours, theirs) in found.items() if elements)


def _milliseconds(run: Callable[[], object]) -> float:
    times = [seconds(run) for _ in range(2)]
    times += (seconds(run) for _ in range(min(int(_SECONDS / times[1]), 8)))
    return float(f"{1000 * min(times):.3g}")


def _sizes(graph: CompiledGraph, record: CapturedCall) -> Iterator[dict[str, int]]:
    """The example's, and from all the lower ends to all the upper ones in equal ratios."""
    signature = graph.signature
    diagonal = (
        {
            axis: round(low * (high / low) ** (index / (_POINTS - 1)))
            for axis, (low, high) in signature.axes.items()
        }
        for index in range(_POINTS * bool(signature.axes))
    )
    for sizes in map(signature.one_sample, (signature.sizes(record.call.tensor_meta()), *diagonal)):
        if signature.covers(sizes) and any(each.holds_at(sizes) for each in graph.operations):
            yield sizes
