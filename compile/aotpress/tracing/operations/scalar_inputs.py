"""Chooses, among the numbers that a trace multiplies tensors by, those that a graph takes as inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any


class ScalarInputLog:
    """With `wanted`, it repeats the choice of an earlier trace. `state` is what has been read so far."""

    def __init__(
        self, wanted: Collection[int] | None, state: Sequence[Any], arguments: Mapping[str, object]
    ) -> None:
        self.indices: list[int] = []
        self.numbers: list[float] = []
        self._wanted = wanted
        self._state = state
        self._arguments = arguments
        self._counter = count()

    def takes(self, number: float) -> bool:
        index = next(self._counter)
        if is_taken := self._is_variable(number) if self._wanted is None else index in self._wanted:
            self.indices.append(index)
            self.numbers.append(number)
        return is_taken

    def _is_variable(self, number: float) -> bool:
        """A graph is right with any choice. This one leaves the literals of the code to the compiler."""
        items = (item for each in self._state for item in (each if type(each) is tuple else [each]))
        return type(number) is float and any(number is each for each in (*items, *self._arguments.values()))
