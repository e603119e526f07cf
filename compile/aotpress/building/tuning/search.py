"""Finds the fastest plan that meets a bound. Each GPU call repeats it, on remembered scores."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, Protocol, get_args

from ...format.record import Record
from ...format.tuning import Quality
from ...precision.plan import PrecisionPlan

Split = Literal["searched", "held_out"]

_ROOM = 0.5
"""A precision that uses more of the allowed error leaves little for skipping, so the next is tried too."""


class Score(Record):
    quality: Quality
    """That of the worst sample."""
    seconds: float


class Trials(Protocol):
    def plans(self, precision: PrecisionPlan) -> Sequence[PrecisionPlan]:
        """In that precision, from no skipping to the most."""

    def score(self, plan: PrecisionPlan, split: Split) -> Score: ...


def fastest_plan(trials: Trials, precisions: Sequence[PrecisionPlan], bound: Quality) -> PrecisionPlan | None:
    passed = []
    for precision in precisions:
        plans = trials.plans(precision)
        used = trials.score(plans[0], "searched").quality.used_of(bound)
        if used <= 1 and (found := _fastest_of(trials, plans, bound)):
            passed.append(found)
            if used <= _ROOM or len(plans) == 1:
                break

    def seconds(plan: PrecisionPlan) -> float:
        return trials.score(plan, "searched").seconds

    best = min(passed, key=seconds, default=None)
    if best and best.attention == "sparse" and not best.lossy.shares:
        dense = without_sparsity(best)
        is_met = (trials.score(dense, split).quality.used_of(bound) <= 1 for split in get_args(Split))
        if seconds(dense) < seconds(best) and all(is_met):
            return dense
    return best


def without_sparsity(plan: PrecisionPlan) -> PrecisionPlan:
    """Graphs that can be sparse are slower, also where they visit every tile."""
    return plan.model_copy(update={"attention": "8bit"}) if plan.attention == "sparse" else plan


def _fastest_of(trials: Trials, plans: Sequence[PrecisionPlan], bound: Quality) -> PrecisionPlan | None:
    """The held-out samples only judge. Where they refuse a plan, a clearly safer one follows."""
    seconds = {}

    def misses(index: int, split: Split = "searched") -> bool:
        score = trials.score(plans[index], split)
        if (is_met := score.quality.used_of(bound) <= 1) and split == "searched":
            seconds[index] = score.seconds
        return not is_met

    misses(0)
    bisect_left(range(len(plans)), True, lo=1, key=misses)
    # Where the host is the limit, more skipping gains nothing.
    fastest = min(seconds, key=seconds.__getitem__)
    safer = dict.fromkeys(fastest * quarters // 4 for quarters in range(4, -1, -1))
    return next((plans[at] for at in safer if not (misses(at) or misses(at, "held_out"))), None)
