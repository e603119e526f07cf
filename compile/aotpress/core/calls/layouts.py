"""How a tensor lies in memory, in terms that hold for all its sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    order: tuple[int, ...]
    """The dims, from the outermost to the innermost."""
    gaps: tuple[int, ...] = ()
    """The dims whose stride is not that of a dense tensor, as in a slice."""
    expanded: tuple[int, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        """A dim of size 1 may have any stride, and counts as being in its usual place."""
        shape, strides = tensor.shape, tensor.stride()
        placed = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
        by_stride = sorted(placed, key=lambda dim: -strides[dim])
        order = list(range(len(shape)))
        for place, dim in zip(placed, by_stride, strict=True):
            order[place] = dim
        dense = [1, *(strides[dim] * shape[dim] for dim in reversed(by_stride))]
        gaps = (
            dim for dim, stride in zip(reversed(by_stride), dense, strict=False) if strides[dim] != stride
        )
        expanded = (dim for dim, size in enumerate(shape) if size > 1 and not strides[dim])
        return cls(tuple(order), tuple(gaps), tuple(expanded))

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    @property
    def is_dense(self) -> bool:
        return not (self.gaps or self.expanded)

    def strides(self, shape: Sequence[Any], of_gap: Callable[[int], Any] = int) -> list[Any]:
        """`of_gap` gives the stride of each dim in `gaps`."""
        strides, running = [0] * len(shape), 1
        for dim in reversed(self.order):
            if dim not in self.expanded:
                strides[dim] = of_gap(dim) if dim in self.gaps else running
                running = strides[dim] * shape[dim]
        return strides


def telling_strides(tensor: Tensor) -> tuple[int, ...]:
    """Without those that address nothing."""
    return tuple(each for size, each in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
