"""A whole call of a pipeline, timed by part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from operator import attrgetter
from typing import Any, NamedTuple
from unittest import mock

from ..core.modules.components import components
from ..core.timing import timed
from .measures import peak_gigabytes

_WHOLE = ""
_ENTRIES = ("forward", "encode", "decode")
_MAX_TURNS = 5
_ENOUGH_SECONDS = 10


class Request(NamedTuple):
    seconds: float
    parts: dict[str, float]
    peak_gb: float | None


def time_requests(
    model: Any, prepare: Callable[[], Callable[[], object]], names: list[str], switch: Callable[[str], object]
) -> dict[str, Request]:
    """For each contender, its median request. They take turns, and `prepare` is not timed."""
    turns: dict[str, list[Request]] = {name: [] for name in names}
    for _ in range(_MAX_TURNS):
        for name, found in turns.items():
            switch(name)
            found.append(_timed(model, prepare()))
        if sum(each.seconds for found in turns.values() for each in found) > _ENOUGH_SECONDS * len(names):
            break
    return {name: sorted(found, key=attrgetter("seconds"))[len(found) // 2] for name, found in turns.items()}


def _timed(model: Any, run: Callable[[], object]) -> Request:
    spent: dict[str, float] = defaultdict(float)

    def timing(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def entry(*args: Any, **kwargs: Any) -> Any:
            result, seconds = timed(lambda: method(*args, **kwargs))
            spent[part] += seconds
            return result

        return entry

    with ExitStack() as stack:
        for name, component in components(model).items():
            for entry in (each for each in _ENTRIES if name and hasattr(component, each)):
                part = name if entry == "forward" else f"{name}.{entry}"
                stack.enter_context(
                    mock.patch.object(component, entry, timing(part, getattr(component, entry)))
                )
        peak = peak_gigabytes(model, timing(_WHOLE, run))
    return Request(spent.pop(_WHOLE), dict(spent), peak)
