"""The plans that are worth trying, from the errors that were measured in eager."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...config.schema import Search
from ...format.graph import Graph
from ...format.record import Record
from ...precision.plan import PrecisionPlan
from ...precision.schedule import Schedule
from ...precision.schemes import NONE
from .survey import Survey
from .trajectory import SHARES, StepErrors, Trajectory

_OVERHEAD = 0.08
"""What choosing tiles and standing in for the others takes, as a part of dense attention's time."""
_PRICES = [10 ** (exponent / 8) for exponent in range(-96, 17)]
"""The squared error that saving a whole step's time is worth."""
_DISTINCT = 0.96
"""A schedule has to take at most this part of the time of the one before it."""
_FEW = 1 / 4


class GraphTimes(Record):
    """What the plans in one precision have to know of its package."""

    step_ms: dict[str, float]
    """By component, the time of all its graphs."""
    sparse: tuple[str, ...]
    """The targets whose attention can be sparse."""

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> GraphTimes:
        by_path = {path: each.compiled_ms or 0 for each in reversed(graphs) for path in each.modules}
        step_ms: dict[str, float] = defaultdict(float)
        for path, ms in by_path.items():
            step_ms[path.partition(".")[0]] += ms
        sparse = dict.fromkeys(path for each in graphs if each.sparse_attention for path in each.modules)
        return cls(step_ms=step_ms, sparse=tuple(sparse))


def precisions(fastest: PrecisionPlan, found: Survey) -> list[PrecisionPlan]:
    """From the fastest to the exact one. Each gives up what has the largest error for its gain."""
    errors = dict(sorted(found.layer_errors.items(), key=lambda each: -each[1]))
    layers = PrecisionPlan(quantization=fastest.quantization if errors else {})
    attention = PrecisionPlan(attention=fastest.attention) if found.attention_error else PrecisionPlan()
    both = layers.model_copy(update={"attention": attention.attention})

    total = sum(errors.values())
    worst = [
        path
        for path, before in zip(errors, accumulate(errors.values(), initial=0), strict=False)
        if before < total / 2
    ]
    spared = dict.fromkeys(worst, NONE) if len(worst) <= _FEW * len(errors) else {}
    mixed = both.model_copy(update={"quantization": both.quantization | spared})
    ladder = [both, mixed, layers if found.attention_error > total else attention, PrecisionPlan()]
    return [each for index, each in enumerate(ladder) if each not in ladder[:index]]


def fixed_schedule(settings: Search, steps: int, graphs: GraphTimes) -> Schedule:
    """The cached steps are evenly spaced, and the first is computed."""
    computed = max(round(steps * (1 - (settings.cache or 0))), 1)
    cached = set(range(steps)) - {index * steps // computed for index in range(computed)}
    paths = graphs.sparse if settings.sparsity else ()
    return Schedule(
        steps=steps,
        cached=tuple(sorted(cached)),
        shares=dict.fromkeys(paths, (settings.sparsity or 1,) * steps),
    )


def schedules(errors: Trajectory, graphs: GraphTimes) -> list[Schedule]:
    """From no skipping to the most. Each has the least predicted error for its predicted time."""
    gains = {
        path: min(errors.attention_ms[path] / (graphs.step_ms[path.partition(".")[0]] or 1), 1)
        for path in graphs.sparse
        if path in errors.attention_ms
    }
    found, time = [Schedule(steps=len(errors.steps))], float(len(errors.steps))
    for price in _PRICES if errors.steps else ():
        schedule, predicted = _best_at(price, errors.steps, gains)
        if predicted <= _DISTINCT * time:
            found, time = [*found, schedule], predicted
    return found


class _Step(NamedTuple):
    """A step that is computed. A dense one takes the time 1."""

    shares: dict[str, float]
    time: float
    cost: float
    """Its time, plus its squared error over the price."""


def _best_at(
    price: float, errors: Sequence[StepErrors], gains: Mapping[str, float]
) -> tuple[Schedule, float]:
    steps = [_sparse_step(price, each, gains) for each in errors]
    # By dynamic programming: `best[end]` is the least cost of the steps before `end`, and the computed ones.
    best: list[tuple[float, tuple[int, ...]]] = [(0, ())]
    for end in range(1, len(steps) + 1):
        runs = _runs(errors, end)
        best.append(
            min((best[at][0] + steps[at].cost + error**2 / price, (*best[at][1], at)) for at, error in runs)
        )
    computed = best[-1][1]
    paths = dict.fromkeys(path for at in computed for path in steps[at].shares)
    schedule = Schedule(
        steps=len(steps),
        cached=tuple(at for at in range(len(steps)) if at not in computed),
        shares={path: tuple(each.shares.get(path, 1) for each in steps) for path in paths},
    )
    return schedule, sum(steps[at].time for at in computed)


def _runs(errors: Sequence[StepErrors], end: int) -> Iterator[tuple[int, float]]:
    """Each step whose residual could serve up to `end`, with the sum of the errors on the way."""
    for start in reversed(range(end)):
        later = list(enumerate(errors[start + 1 : end]))
        if any(age >= len(each.cached) for age, each in later):
            return
        yield start, sum(each.cached[age] for age, each in later)


def _sparse_step(price: float, errors: StepErrors, gains: Mapping[str, float]) -> _Step:
    shares, time, cost = {}, 1.0, 1.0
    for path in (each for each in errors.sparse if each in gains):
        savings = [gains[path] * (1 - share - _OVERHEAD) for share in SHARES]
        options = zip(SHARES, savings, errors.sparse[path], strict=True)
        change, share, saved = min(
            (error**2 / price - saved, share, saved) for share, saved, error in options
        )
        if change < 0:
            shares[path], time, cost = share, time - saved, cost + change
    return _Step(shares, time, cost)
