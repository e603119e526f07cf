"""A graph's time at several sizes, for `aotpress.estimate`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ...core.timing import seconds
from ...errors import GuardError
from ...format.graph import CompiledGraph
from ..capture.calls import CapturedCall
from ..shapes.dynamic import resized

_POINTS = 5


def by_size(graph: CompiledGraph, record: CapturedCall, example_ms: float) -> list[tuple[int, float]]:
    """`record`'s module is patched. An auxiliary one is timed at the example alone, since it takes long."""
    signature = graph.signature
    sizes = signature.sizes(record.call.tensor_meta())
    found = {
        signature.elements(signature.one_sample(sizes)): example_ms / sizes.get(signature.per_sample or "", 1)
    }
    for sizes in () if graph.auxiliary else _diagonal(graph):
        shapes = {path: shape for path, shape in signature.shapes(sizes).items() if path in signature.inputs}
        run = partial(resized(record.call, shapes).run, record.module.forward)
        with suppress(GuardError):  # the gate has probed the ends alone
            found.setdefault(signature.elements(sizes), 1000 * min(seconds(run) for _ in range(3)))
    return sorted((elements, float(f"{ms:.3g}")) for elements, ms in found.items() if elements)


def _diagonal(graph: CompiledGraph) -> Iterator[dict[str, int]]:
    """From all the lower ends to all the upper ones, in equal ratios."""
    signature = graph.signature
    for index in range(_POINTS * bool(signature.axes)):
        ends = signature.axes.items()
        sizes = {axis: round(low * (high / low) ** (index / (_POINTS - 1))) for axis, (low, high) in ends}
        if signature.covers(sizes := signature.one_sample(sizes)) and any(
            each.holds_at(sizes) for each in graph.operations
        ):
            yield sizes
