"""Puts a graph's inputs in the place of values that the model's code holds, while it is exported."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ...core.calls.scalar_inputs import replaced, scalar_position
from ...errors import BuildError
from ...tracing.operations.scalar_inputs import ScalarInputLog
from ..capture.summary import TraceSummary


class Substitution(TorchFunctionMode):
    """For the tensors that are kept where they cannot be replaced, such as a global or a tuple."""

    def __init__(self, by_id: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda each: self._by_id.get(id(each), each), (args, kwargs or {})
        )
        return func(*args, **kwargs)


@contextmanager
def scalars_substituted(summary: TraceSummary, inputs: Sequence[Tensor], device: str) -> Iterator[None]:
    """In the multiplications that its trace chose."""
    log = ScalarInputLog(summary.trace.options.factors, (), {})
    with _Scalars(log, inputs, device) if inputs else nullcontext():
        yield
    if tuple(log.numbers) != summary.scalar_inputs:
        raise BuildError("it multiplies by other numbers while it is exported than in eager")


class _Scalars(TorchFunctionMode):
    def __init__(self, log: ScalarInputLog, inputs: Sequence[Tensor], device: str) -> None:
        super().__init__()
        self._log = log
        self._inputs = inputs
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        position = scalar_position(func, args)
        is_counted = position is not None and args[1 - position].device.type == self._device
        if position is not None and is_counted and self._log.takes(args[position]):
            args = replaced(args, position, self._inputs[len(self._log.numbers) - 1])
        return func(*args, **(kwargs or {}))
