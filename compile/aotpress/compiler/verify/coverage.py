"""How much of a step's time in eager is spent in the calls that a package's graphs serve."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ...core.calls.call import Call
from ...core.modules.forward import forwards_replaced, original_forward
from ...core.timing import seconds, timed
from ...errors import GuardError
from ...format.graph import Graph
from ...paths import contains
from ..capture.calls import Example, StopExample
from ..shapes.dynamic import accepts


def coverage(
    modules: Mapping[str, nn.Module],
    targets: Iterable[str],
    graphs: Sequence[Graph],
    example: Example,
    may_stop: bool,
) -> float | None:
    """A step is a call of the outermost module around a target. With `may_stop`, the first one will do."""
    inner = {*targets, *(path for graph in graphs for path in graph.modules)}
    timer = _Timer(may_stop)
    forwards = {
        module: timer.around(module, [graph for graph in graphs if path in graph.modules])
        for path, module in modules.items()
        if path in inner or any(contains(path, each) for each in inner)
    }
    with forwards_replaced(forwards), torch.no_grad(), suppress(StopExample):
        example()
    return min(timer.served / timer.steps, 1) if timer.steps else None


class _Timer:
    def __init__(self, may_stop: bool) -> None:
        self.steps = self.served = 0.0
        self._may_stop = may_stop
        self._running: list[bool] = []
        """For each call that has not returned, whether a graph serves it."""

    def around(self, module: nn.Module, graphs: Sequence[Graph]) -> Callable[..., Any]:
        forward, signature = module.forward, inspect.signature(original_forward(module))
        verdicts: dict[object, bool] = {}

        def is_served(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            with suppress(GuardError):
                if (key := (call := Call.bind(signature, args, kwargs)).key()) not in verdicts:
                    verdicts[key] = any(accepts(graph.signature, call) for graph in graphs)
                return verdicts[key]
            return False

        def timing(*args: Any, **kwargs: Any) -> Any:
            if any(self._running):
                return forward(*args, **kwargs)
            asking = seconds(lambda: self._running.append(bool(graphs) and is_served(args, kwargs)))
            result, spent = timed(lambda: forward(*args, **kwargs))
            self.served += spent * self._running.pop()
            self.steps += -asking if self._running else spent
            if self._may_stop and not self._running:
                raise StopExample
            return result

        timing.__signature__ = signature  # type: ignore[attr-defined]  # pipelines read it
        return timing
