"""Where eager would put the results of a call: in which memory, and with which strides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Refusal
from .fakes import Fakes, address
from .sizes import Sizes


class Weight(NamedTuple):
    read: int
    """The index of the read that finds it."""


Holder = str | Weight | int
"""The path of an argument, a weight, or the index of a result."""


class Placement(NamedTuple):
    """Where one result lies in memory. Its sizes are expressions of the axes."""

    memory: Holder
    """The first tensor that has this storage, which may be the result itself."""
    tensor: Holder
    """The first that is this very object."""
    strides: tuple[str, ...] | None
    """None if they depend on a tensor's values."""
    offset: str
    is_up_to_a_kernel: bool
    """Whether eager's choice of a kernel decides the order of its dims. That may differ from size to size."""
    shape: tuple[str | None, ...]
    dtype: torch.dtype


def placements(
    results: Sequence[Tensor], arguments: Mapping[str, Tensor], fakes: Fakes, sizes: Sizes
) -> Iterator[Placement]:
    holders: list[tuple[Holder, Tensor]] = [*arguments.items()]
    holders += [(Weight(fakes.weights[id(each)]), each) for each in fakes.of_weights()]
    holders += enumerate(results)
    by_storage = {address(each): (holder, each) for holder, each in reversed(holders)}
    by_identity = {id(each): holder for holder, each in reversed(holders)}
    for each in results:
        memory, first = by_storage[address(each)]
        offset, *strides = found = list(map(sizes.expression, (each.storage_offset(), *each.stride())))
        if not isinstance(memory, int) and (None in found or first.dtype != each.dtype):
            raise Refusal(f"it returns a view of `{fakes.inputs[address(each)]}` that cannot be made again")
        known = None if None in found else tuple(map(str, strides))
        is_unsure, shape = id(each) in fakes.laid_out_by_a_kernel, tuple(map(sizes.expression, each.shape))
        yield Placement(memory, by_identity[id(each)], known, offset or "0", is_unsure, shape, each.dtype)
