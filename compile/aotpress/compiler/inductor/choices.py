"""Where a reduction keeps its whole row in registers, which Inductor calls persistent."""

from __future__ import annotations

from typing import Any

from torch._inductor.choices import InductorChoices
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

_MAX_WIDTH = 4096
_NARROW = 256
"""For a row that is narrower at the example's size, Inductor also tries tiles of many rows."""


class ReductionChoices(InductorChoices):
    def __init__(self, keeps_wide_rows: bool) -> None:
        """By default Inductor reads a row that is wider than 1024 twice."""
        super().__init__()
        self._keeps_wide_rows = keeps_wide_rows

    def should_use_persistent_reduction(self, features: Any, cooperative_reduction: bool) -> bool:  # type: ignore[override]
        is_usual = InductorChoices.should_use_persistent_reduction(features, cooperative_reduction)
        is_wanted = is_usual or (self._keeps_wide_rows and _is_a_plain_row(features))
        return is_wanted and not _has_huge_tiles(features.reduction_numel)


def _is_a_plain_row(features: Any) -> bool:
    reads = (read for node in features.scheduler_nodes() for read in node.read_writes.reads)
    return (
        features.get_reduction_hint() is ReductionHint.INNER
        and V.graph.sizevars.statically_known_leq(features.reduction_numel, _MAX_WIDTH)
        # A row that is gathered, and not read straight through, spills and runs 20 times slower.
        and not any(
            isinstance(each, MemoryDep) and each.index.has(FloorDiv, ModularIndexing) for each in reads
        )
    )


def _has_huge_tiles(width: Any) -> bool:
    """Inductor chooses a tile's rows for the example's width, and pads them to the greatest width.

    Triton takes a minute over one such tile of FLUX's decoder, which is longer than over all the rest.
    """
    sizes: Any = V.graph.sizevars
    at_the_example = getattr(sizes, "optimization_hint", None) or sizes.size_hint  # renamed in torch 2.11
    block = next_power_of_2(at_the_example(width, fallback=_NARROW))
    return block < _NARROW and not sizes.statically_known_leq(width, max(2 * block, 64))
