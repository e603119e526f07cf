"""`estimate`, and the timing of the requests that correct it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ...core.modules.components import components
from ...core.timing import timed
from ...environment import on_zerogpu
from ..load.loader import report
from ..runtime import active_interceptor
from .decoder import decoder_timed
from .dry_run import DryRun
from .measurements import CAPACITY, Measurements

_measurements: WeakKeyDictionary[Any, Measurements] = WeakKeyDictionary()


@dataclass(frozen=True)
class RequestEstimate:
    compiled: bool | None
    """Whether every call of a module that a package is for will run compiled. None if that is not known."""
    reasons: tuple[str, ...]
    """Why not, or why something is not known."""
    seconds: float | None
    """None if they are not known."""
    measured: int
    """How many requests have corrected `seconds`. With none, those are of the patched modules alone."""


def estimate(model: Any, /, *args: Any, **kwargs: Any) -> RequestEstimate:
    """How `model(*args, **kwargs)` will run. This needs no GPU, and changes nothing in the model.

    From now on a pipeline's requests are timed, in this process and in its forks, to correct `seconds`.
    """
    components(model)  # or it says what to pass
    measurements = _measurements_of(model)
    run = DryRun(model).run(args, kwargs)
    reasons = run.reasons
    if not (run.work.calls or reasons or run.unknown):
        reasons = report(model).reasons or ["The request calls no patched module."]
    elif not on_zerogpu() and (interceptor := active_interceptor()):  # there it is the emulation of CUDA
        reasons = [f"{interceptor.capitalize()}. Call the model outside of that."]
    seconds = measurements.seconds(run.work) if run.work.is_known and not run.unknown else None
    unknown = [f"The {'time' if reasons else 'outcome'} is not known: {run.unknown}."] if run.unknown else []
    return RequestEstimate(
        compiled=False if reasons else None if run.unknown else True,
        reasons=(*reasons, *unknown),
        seconds=seconds,
        measured=len(measurements),
    )


def _measurements_of(model: Any) -> Measurements:
    if model not in _measurements:
        _measurements[model] = Measurements()
        if not isinstance(model, nn.Module):
            _time_requests(model.__class__)
    return _measurements[model]


@functools.cache
def _time_requests(cls: Any) -> None:
    """Python looks `__call__` up on the class. Its other instances are not timed."""
    call = cls.__call__

    @functools.wraps(call)
    def timing(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        measurements = _measurements.get(pipe) if type(pipe) is cls else None
        if measurements is None or len(measurements) == CAPACITY:
            return call(pipe, *args, **kwargs)
        with decoder_timed(pipe) as decoding:
            result, seconds = timed(lambda: call(pipe, *args, **kwargs))
        run = DryRun(pipe).run(args, kwargs)
        if run.work.is_known and not run.unknown:
            measurements.add(run.work, seconds, sum(decoding))
        return result

    cls.__call__ = timing
