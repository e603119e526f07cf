"""The tensors of a module that a graph takes as inputs, and where the module keeps them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor


class Slot(NamedTuple):
    """`container[key]` is a tensor."""

    container: Any
    key: Any


class Bindings:
    def __init__(self, slots: Mapping[str, Slot], quantized: Sequence[Tensor]) -> None:
        self.paths = sorted(slots)
        self._slots = [slots[path] for path in self.paths]
        self.tensors: list[Tensor] = [container[key] for container, key in self._slots]
        """Parameters, buffers and tensor attributes, in the order in which a graph takes them."""
        self.quantized = quantized
        """The quantised weights. `tensors` has the plain tensors inside them."""

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self.paths, self.tensors, strict=True)

    @contextmanager
    def replaced(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put other tensors in place of the module's, as `torch.func.functional_call` does.

        Unlike that function, this also reaches tensors in lists, dicts and helper objects.
        """
        try:
            self._assign(tensors)
            yield
        finally:
            self._assign(self.tensors)

    def _assign(self, tensors: Sequence[Tensor]) -> None:
        for (container, key), tensor in zip(self._slots, tensors, strict=True):
            container[key] = tensor
