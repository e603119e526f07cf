"""The calls that `optimize_pipeline_` runs a pipeline with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compiler.capture.targets import find_targets
from ..errors import ConfigError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_STEPS = 2


def example_calls(
    pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any], examples: Any
) -> list[Arguments]:
    """The call that was given, unless there are only `examples`, and then one for each of those."""
    if not isinstance(examples, list | tuple) or not all(
        isinstance(each, Mapping | tuple) for each in examples
    ):
        raise ConfigError('`examples` must be a list of keywords, like [{"height": 768, "width": 1344}].')
    names = _parameters(pipeline)[: len(args)]

    def changed(example: Mapping[str, Any]) -> Arguments:
        positional = (*map(example.get, names, args), *args[len(names) :])
        return positional, kwargs | {name: value for name, value in example.items() if name not in names}

    further = [(each, kwargs) if isinstance(each, tuple) else changed(each) for each in examples]
    return [(args, kwargs), *further] if args or kwargs or not further else further


def warm_ups(
    pipeline: Any, calls: Sequence[Arguments], autocast: torch.dtype | None
) -> list[Callable[[], object]]:
    runs: list[Callable[[], object]] = []
    for args, kwargs in calls:
        has_steps = "num_inference_steps" in _parameters(pipeline)[len(args) :]
        is_short = has_steps and not kwargs.keys() & {"sigmas", "timesteps", "strength"}
        runs.append(
            partial(pipeline, *args, **kwargs | ({"num_inference_steps": _STEPS} if is_short else {}))
        )
    if autocast is None:
        return runs

    def under_autocast(run: Callable[[], object]) -> None:
        weights = (each for target in find_targets(pipeline, None).values() for each in target.parameters())
        with torch.autocast(next(weights).device.type, autocast):
            run()

    def without(run: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # a pipeline of mixed dtypes may run under autocast only
            run()

    return [partial(way, run) for run in runs for way in (under_autocast, without)]  # calls may be either


def _parameters(pipeline: Any) -> list[str]:
    entry = pipeline.forward if isinstance(pipeline, nn.Module) else pipeline.__call__
    return list(inspect.signature(entry).parameters)
