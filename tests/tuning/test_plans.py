"""From measured errors to plans, and from their scores to the one that is published."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aotpress.building.tuning.cases import cases
from aotpress.building.tuning.plans import GraphTimes, fixed_schedule, precisions, schedules
from aotpress.building.tuning.search import Score, fastest_plan
from aotpress.building.tuning.survey import Survey
from aotpress.building.tuning.trajectory import StepErrors, Trajectory
from aotpress.config.schema import Search
from aotpress.format.tuning import Quality
from aotpress.precision.plan import PrecisionPlan
from aotpress.precision.schedule import Schedule

FAST = PrecisionPlan(quantization={"targets": "fp8"}, attention="sparse")
GRAPHS = GraphTimes(step_ms={"t": 10}, sparse=("t.0", "t.1"))


def surveyed(layers, attention):
    errors = {f"t.{index}": each for index, each in enumerate(layers)}
    return Survey(
        layer_errors=errors, attention_error=attention, arguments=(), pixels=0, text_first=False, without={}
    )


@pytest.mark.parametrize(
    ("layers", "attention", "labels"),
    [
        ([1, 1, 1, 1], 1, ["FP8 + 8-bit attention", "8-bit attention", ""]),
        ([1, 1, 1, 1], 9, ["FP8 + 8-bit attention", "FP8", ""]),
        ([], 1, ["8-bit attention", ""]),
        ([1, 1, 1, 1], 0, ["FP8", ""]),
        ([], 0, [""]),
    ],
)
def test_the_option_with_the_larger_error_is_given_up_first(layers, attention, labels):
    assert [each.label for each in precisions(FAST, surveyed(layers, attention))] == labels


def test_a_block_that_has_most_of_the_error_is_left_unquantised():
    assert precisions(FAST, surveyed([1, 1, 9, 1], 1))[1].quantization == {"targets": "fp8", "t.2": "none"}


def test_the_steps_and_blocks_with_the_least_error_skip_first():
    sparse = {"t.0": (0.1, 0.2, 0.4), "t.1": (0.001, 0.002, 0.004)}
    errors = [(), (0.5,), (0.5, 0.9), (0.03, 0.5, 0.9), (0.2, 0.2, 0.5, 0.9)]
    steps = tuple(StepErrors(denoiser="t", cached=each, sparse=sparse) for each in errors)
    found = schedules(Trajectory(steps=steps, attention_ms={"t.0": 3, "t.1": 3}), GRAPHS)
    assert found[0] == Schedule(steps=5)
    assert (found[1].cached, list(found[1].shares)) == ((), ["t.1"])
    assert next(each.cached for each in found if each.cached) == (3,)
    assert (found[-1].cached, found[-1].mean_share) == ((1, 2, 3, 4), 0.125)


def test_a_second_expert_computes_its_first_step():
    steps = [StepErrors(denoiser=name, cached=(0.0,) * age) for name in "ab" for age in range(3)]
    assert schedules(Trajectory(steps=tuple(steps), attention_ms={}), GRAPHS)[-1].cached == (1, 2, 4, 5)


def test_fixed_shares():
    found = fixed_schedule(Search(cache=0.5, sparsity=0.25), 28, GRAPHS)
    assert (found.cached, found.mean_share) == (tuple(range(1, 28, 2)), 0.25)


def longest_run(schedule, steps):
    """As a part of the trajectory."""
    marks = "".join("c" if schedule.is_cached(step, steps) else " " for step in range(steps))
    return max(map(len, marks.split()), default=0) / steps


@given(marks=st.lists(st.booleans(), max_size=30), steps=st.integers(1, 60))
def test_a_request_with_other_steps_never_skips_more(marks, steps):
    cached = tuple(step for step, each in enumerate(marks, 1) if each)
    schedule = Schedule(steps=len(marks) + 1, cached=cached)
    skipped = [step for step in range(steps) if schedule.is_cached(step, steps)]
    assert 0 not in skipped
    assert len(skipped) / steps <= len(cached) / schedule.steps
    assert longest_run(schedule, steps) <= longest_run(schedule, schedule.steps)
    assert steps >= schedule.steps or not skipped
    assert steps != schedule.steps or tuple(skipped) == cached


def test_fewer_steps_and_smaller_pictures_get_the_larger_share():
    schedule = Schedule(steps=4, shares={"t.0": (1, 0.5, 0.25, 0.125)}, pixels=1000)
    assert [schedule.share("t.0", step, 2, 4000) for step in range(2)] == [1, 0.25]
    assert [schedule.share("t.0", step, 4, 250) for step in range(4)] == [1, 1, 1, 0.5]


def test_the_held_out_samples_have_other_prompts_and_seeds():
    searched, held_out = (set().union(*each) for each in cases(Search(samples=5)).values())
    assert searched.isdisjoint(held_out)


class Model:
    """Each cached step saves a tenth of the time, and adds to the precision's squared error."""

    def __init__(self, errors, per_step=1e-4, held_out=1):
        self.errors = {"8bit": errors.get("sparse")} | errors
        self.per_step, self.held_out, self.tried = per_step, held_out, set()

    def plans(self, precision):
        return [precision.model_copy(update={"lossy": Schedule(cached=tuple(range(n)))}) for n in range(9)]

    def score(self, plan, split):
        self.tried.add((plan.attention, cached := len(plan.lossy.cached), split))
        error = (self.errors[plan.attention] + self.per_step * cached) * (
            self.held_out if split == "held_out" else 1
        )
        seconds = (0.7 if plan.attention == "sparse" else 1) * (1 - cached / 10)
        return Score(quality=Quality(psnr=-10 * math.log10(error)), seconds=seconds)


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        (Model({"sparse": 0.45e-3}), ("sparse", 5)),
        (Model({"sparse": 0.45e-3}, held_out=1.3), ("sparse", 3)),
        (Model({"sparse": 0.95e-3, "full": 1e-9}), ("full", 8)),
        (Model({"sparse": 0.55e-3, "full": 0.45e-3}), ("sparse", 4)),
        (Model({"sparse": 2e-3, "full": 1e-9}, per_step=1), ("full", 0)),
        (Model({"sparse": 2e-3, "full": 2e-3}), None),
    ],
)
def test_the_fastest_plan_that_meets_the_bound_on_both_sets_is_chosen(model, wanted):
    plan = fastest_plan(model, [PrecisionPlan(attention="sparse"), PrecisionPlan()], Quality(psnr=30))
    assert (plan and (plan.attention, len(plan.lossy.cached))) == wanted
    assert not plan or (*wanted, "held_out") in model.tried


def test_a_plan_that_skips_more_and_measures_slower_is_not_chosen():
    class HostBound(Model):
        def score(self, plan, split):
            return (
                super().score(plan, split).model_copy(update={"seconds": 1 + abs(len(plan.lossy.cached) - 5)})
            )

    assert len(fastest_plan(HostBound({"full": 1e-9}), [PrecisionPlan()], Quality(psnr=30)).lossy.cached) == 5


@pytest.mark.parametrize(
    ("shares", "dense_error", "wanted"),
    [({}, 0.45e-3, "8bit"), ({}, 0.6e-3, "sparse"), ({"block": (0.5,) * 6}, 0.45e-3, "sparse")],
)
def test_a_plan_that_skips_no_tile_gets_dense_graphs(shares, dense_error, wanted):
    class DenseIsFaster(Model):
        def plans(self, precision):
            schedule = Schedule(steps=6, cached=(1, 2, 3, 4, 5), shares=shares)
            return [precision.model_copy(update={"lossy": schedule})]

        def score(self, plan, split):
            return super().score(plan, split).model_copy(update={"seconds": 1 + (plan.attention == "sparse")})

    model = DenseIsFaster({"sparse": 0.45e-3, "8bit": dense_error})
    plan = fastest_plan(model, [PrecisionPlan(attention="sparse")], Quality(psnr=30))
    assert (plan.attention, len(plan.lossy.cached)) == (wanted, 5)


def test_either_bound_can_refuse_a_plan():
    bound = Quality(psnr=30, ssim=0.9)
    found = [Quality(psnr=a, ssim=b) for a, b in ((31, 0.91), (29, 0.99), (50, 0.89), (None, 1))]
    assert [each.used_of(bound) > 1 for each in found] == [False, True, True, False]
    assert Quality.worst(found) == Quality(psnr=29, ssim=0.89)
