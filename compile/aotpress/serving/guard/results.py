"""Gives a graph's outputs the memory and the strides that eager's results have.

Inductor only keeps values: it may return an input for that times ones, or one buffer for two equal results.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.calls.call import Call
from ...core.calls.layouts import Layout, telling_strides
from ...format.signature import evaluate
from ...tracing.cache import Current
from ...tracing.operations.results import Holder, Weight


class _Place(NamedTuple):
    memory: Holder
    tensor: Holder
    strides: tuple[int, ...] | None
    """None where the output's own will do."""
    offset: int


class Results:
    """For the calls of one shape to one module."""

    def __init__(
        self,
        found: Current,
        sizes: Mapping[str, int],
        orders: Mapping[int, Sequence[int]],
        keeps_layout: Collection[int],
    ) -> None:
        """`orders` overrule the trace. An output of five dims at `keeps_layout` keeps the graph's."""
        self._weights = found.snapshot.values
        self._orders = orders
        self._places: list[_Place] = []
        for index, (memory, tensor, strides, offset, *_) in enumerate(found.trace.placements):
            is_alone = [each.memory for each in found.trace.placements].count(index) == 1
            if strides is None or (index in keeps_layout and len(strides) == 5 and is_alone):
                self._places.append(_Place(memory, tensor, None, 0))
            else:
                self._places.append(
                    _Place(memory, tensor, _evaluated(strides, sizes), *_evaluated([offset], sizes))
                )
        self._sharing: dict[int, list[int]] = {}
        """The results that get new memory, by the first of those that share it."""
        for index, place in enumerate(self._places):
            if isinstance(place.memory, int) and place.tensor == index:
                self._sharing.setdefault(place.memory, []).append(index)
        self._are_all_new = sum(map(len, self._sharing.values())) == len(self._places)

    def misplaced(self, outputs: Sequence[Tensor], inputs: Collection[int]) -> list[int]:
        """The new memory that the graph does not lay out as eager would. `inputs` are `addresses`."""
        taken, found = set(inputs), []
        for first, indices in self._sharing.items():
            storage = outputs[first].untyped_storage()
            is_own = storage.data_ptr() not in taken and storage.resizable()  # a graph's constants are not
            if is_own and all(self._is_in_place(each, outputs[each], storage.data_ptr()) for each in indices):
                taken.add(storage.data_ptr())
            else:
                found.append(first)
        return found

    def of(self, outputs: list[Tensor], misplaced: Collection[int], call: Call) -> list[Tensor]:
        if self._are_all_new and not misplaced:
            return outputs
        results = list(outputs)
        for first in misplaced:
            for index, tensor in self._allocated(first, outputs, batch=None).items():
                _fill(tensor, outputs[index])
                results[index] = tensor
        return self._completed(results, outputs, call, batch=None)

    def joined(self, samples: Sequence[Sequence[Tensor]], call: Call) -> list[Tensor]:
        """From the outputs for each sample of a batch."""
        results = list(samples[0])
        for first in self._sharing:
            for index, tensor in self._allocated(first, samples[0], len(samples)).items():
                if 0 in tensor.stride():
                    _fill(tensor, torch.cat([each[index] for each in samples]))
                else:
                    for part, each in zip(tensor.split(1), samples, strict=True):
                        part.copy_(each[index])
                results[index] = tensor
        return self._completed(results, samples[0], call, len(samples))

    def _is_in_place(self, index: int, output: Tensor, address: int) -> bool:
        strides = self.strides(index, output, output.shape)
        wanted = tuple(each for size, each in zip(output.shape, strides, strict=True) if size > 1)
        found = (output.untyped_storage().data_ptr(), telling_strides(output), output.storage_offset())
        return found == (address, wanted, self._places[index].offset)

    def strides(self, index: int, output: Tensor, shape: Sequence[int]) -> Sequence[int]:
        if index in self._orders:
            return Layout(tuple(self._orders[index])).strides(shape)
        strides = self._places[index].strides
        return Layout(Layout.of(output).order).strides(shape) if strides is None else strides

    def _allocated(self, first: int, outputs: Sequence[Tensor], batch: int | None) -> dict[int, Tensor]:
        views, size = {}, 0
        for index in self._sharing[first]:
            shape, offset = _shape(outputs[index], batch), self._places[index].offset
            strides = self.strides(index, outputs[index], shape)
            last = offset + sum((count - 1) * each for count, each in zip(shape, strides, strict=True))
            views[index], size = (offset, shape, strides), max(size, (last + 1) * outputs[index].itemsize)
        storage = outputs[first].new_empty(size, dtype=torch.uint8).untyped_storage()
        return {index: outputs[index].new_empty(0).set_(storage, *view) for index, view in views.items()}

    def _completed(
        self, results: list[Tensor], outputs: Sequence[Tensor], call: Call, batch: int | None
    ) -> list[Tensor]:
        """With the results that are, or are views of, a tensor that exists."""

        def held(holder: Holder) -> Tensor:
            if isinstance(holder, int):
                return results[holder]
            found: Tensor = self._weights[holder.read] if isinstance(holder, Weight) else call.tensors[holder]
            return found

        for index, (memory, tensor, strides, offset) in enumerate(self._places):
            if tensor != index:
                results[index] = held(tensor)
            elif not isinstance(memory, int):
                whole, shape = held(memory), _shape(outputs[index], batch)
                results[index] = whole.as_strided(shape, strides or (), whole.storage_offset() + offset)
        return results


def addresses(inputs: Sequence[Tensor]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in inputs}


def _evaluated(expressions: Sequence[str], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(evaluate(each, sizes)) for each in expressions)


def _shape(output: Tensor, batch: int | None) -> tuple[int, ...]:
    return (batch, *output.shape[1:]) if batch else tuple(output.shape)


def _fill(tensor: Tensor, values: Tensor) -> None:
    """An expanded dim has one element in memory."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[once].copy_(values[once])
