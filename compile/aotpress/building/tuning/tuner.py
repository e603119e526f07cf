"""Makes the measurements that a search asks for, unless its journal has them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from PIL import Image

from ...compiler.capture.targets import denoisers
from ...compiler.graphs.progress import ProgressTracker
from ...compiler.verify.gate import loaded
from ...core.modules.components import named_modules
from ...core.timing import timed
from ...environment import Environment
from ...errors import ConfigError, GateError
from ...events import Log
from ...format.manifest import VerifiedPackage
from ...format.tuning import Quality
from ...precision.apply import quantize
from ...precision.plan import PrecisionPlan
from ...precision.schedule import Schedule, TunedOn
from ...serving.lossy.identity import weights_digest
from ...serving.lossy.plan import plan_of
from ...serving.lossy.steps import DenoiserCall
from ...sources.base import SampledWorkload
from ...sources.samples import NotFiniteError, Sample
from ..checks.tuning import unavailable
from ..request import BuildRequest
from ..resume.folder import SHARED
from ..samples import eager_sample, require_measurable
from . import plans
from .cases import Case, cases
from .journal import Entry, Journal
from .precisions import Precisions, key_of
from .search import Score, Split
from .survey import Survey, survey, watching
from .trajectory import Trajectory, trajectory

_TIMINGS, _ENOUGH_SECONDS = 5, 2
"""Short samples are repeated for their time, which the host disturbs."""
_NOT_FINITE = Quality(psnr=0, ssim=0)
"""A plan that gives NaN has missed the bound, and others may yet meet it."""


class Tuner:
    def __init__(
        self, request: BuildRequest, environment: Environment, progress: ProgressTracker, log: Log
    ) -> None:
        self.config = request.source.config.fitted_to(environment)
        self.precisions = Precisions(request, environment, progress, log)
        self.results, self.cases = self.precisions.results, cases(self.config.tuning)
        self.folder = self.results.folder
        self._environment, self._progress, self._log = environment, progress, log
        model = self.precisions.workload().model
        self._denoisers = tuple(denoisers(model))
        self._weights = weights_digest(model, self._denoisers)
        self.journal = Journal.open(
            self.folder, self.precisions.owner, request.cache, self.config.name, environment.variant
        )

    def survey(self) -> Survey:
        if self.journal.survey is None:
            with self._measuring("measure what 8 bits cost, and which options the model takes"):
                self.journal.survey = survey(self.precisions.workload(), self.config)
        return self.journal.survey

    def options(self) -> list[str]:
        """Those that the config allows and the model takes."""
        settings, without = self.config.tuning, self.survey().without
        for option, why in without.items():
            if getattr(settings, option):
                raise unavailable(self.config, option, why)
        return [each for each in ("sparsity", "cache") if settings.allows(each) and each not in without]

    def make_references(self, some: Iterable[Case]) -> None:
        def count(call: DenoiserCall) -> Any:
            self.journal.steps = call.steps
            return call.run()

        for case in some:
            if self.results.has_sample(case.seed) and str(case.seed) in self.journal.eager_seconds:
                continue
            workload = self.precisions.workload()
            with self._measuring(None), watching(workload.model, count):
                sample, seconds = timed(partial(eager_sample, workload, self._log, *case))
                if sample is None:
                    raise ConfigError(
                        "The model makes no pictures, so no plan can be tuned. Use another precision."
                    )
                require_measurable(sample, self.config.gate.quality)
                self.journal.eager_seconds[str(case.seed)] = seconds
                if case == self.cases["searched"][0]:
                    self.journal.eager_picture = sample.save(self.folder, f"{SHARED}eager")
            self.results.keep_sample(case.seed, sample)

    def trajectory(self) -> Trajectory:
        if self.journal.trajectory is None and (options := self.options()):
            workload = self.precisions.workload()
            sample = partial(workload.sample, *self.cases["searched"][0])
            with self._measuring(f"measure the errors of {' and '.join(options)} along eager's trajectory"):
                self.journal.trajectory = trajectory(
                    workload.model, sample, self.config, self.survey(), options, self._environment
                )
        return self.journal.trajectory or Trajectory(steps=(), attention_ms={})

    def plans(self, precision: PrecisionPlan) -> list[PrecisionPlan]:
        if (key := key_of(precision)) not in self.journal.graphs:
            self.journal.graphs[key] = plans.GraphTimes.of(self.precisions.package(precision)[0].graphs)
            self.journal.save(self.folder)
        settings, graphs = self.config.tuning, self.journal.graphs[key]
        if settings.is_fixed:
            found = [plans.fixed_schedule(settings, self.journal.steps, graphs)]
        else:
            found = plans.schedules(self.trajectory(), graphs)
        return [precision.model_copy(update={"lossy": each}) for each in found]

    def package(self, plan: PrecisionPlan) -> VerifiedPackage:
        """With the plan's schedule, for the model that `precisions.workload(plan)` gives."""
        package, _ = self.precisions.package(precision_of(plan))
        model, found = self.precisions.workload(plan).model, self.survey()
        quantize(named_modules(model), package.quantization)
        tuned_on = TunedOn(
            pipeline=type(model).__name__,
            scheduler=type(getattr(model, "scheduler", None)).__name__,
            denoisers=self._denoisers,
            arguments=found.arguments,
            weights=tuple(dict.fromkeys((self._weights, weights_digest(model, self._denoisers)))),
        )
        layout = {"pixels": found.pixels, "text_first": found.text_first, "tuned_on": tuned_on}
        return package.model_copy(update={"lossy": plan.lossy.model_copy(update=layout)})

    def score(self, plan: PrecisionPlan, split: Split) -> Score:
        entry = self.journal.trials.get(key_of(plan)) or Entry(label=self._described(plan))
        if split not in entry.scores:
            package = self.package(plan)
            with self._measuring(f"try {entry.label}" + " on held-out samples" * (split == "held_out")):
                entry.scores[split] = self._try(plan, package, entry, self.cases[split])
                self.journal.trials[key_of(plan)] = entry
            self._log.info(f"{entry.scores[split].quality}, at {self.speedup(entry):.2f}x eager")
        return entry.scores[split]

    def speedup(self, entry: Entry) -> float:
        return min(self.journal.eager_seconds.values()) / entry.scores["searched"].seconds

    def _try(self, plan: PrecisionPlan, package: VerifiedPackage, entry: Entry, some: list[Case]) -> Score:
        workload, (_, folder) = self.precisions.workload(plan), self.precisions.package(precision_of(plan))
        with loaded(workload.model, package, folder, strict=False):
            samples, times = map(list, zip(*(_timed_sample(workload, each) for each in some), strict=True))
            while len(times) < _TIMINGS and sum(times) < _ENOUGH_SECONDS:
                times.append(_timed_sample(workload, some[0])[1])
            if (installed := plan_of(workload.model)) and installed.refusal:
                raise GateError(
                    f"The plan could not be tried, and nothing was published. {installed.refusal}"
                )
        if not entry.picture:
            shown = samples[0] or Sample([Image.new("RGB", self.results.sample(some[0].seed).frames[0].size)])
            entry.picture = shown.save(self.folder, f"{SHARED}{len(self.journal.trials) + 1}")
        qualities = (
            self.results.sample(case.seed).quality(sample) if sample else _NOT_FINITE
            for case, sample in zip(some, samples, strict=True)
        )
        return Score(quality=Quality.worst(qualities), seconds=min(times))

    def _described(self, plan: PrecisionPlan) -> str:
        schedule, spared = plan.lossy, len(plan.quantization.keys() - self.config.quantize.keys())
        parts = [*filter(None, [precision_of(plan).label])]
        parts += [f"{spared} of its blocks unquantised"] * bool(spared)
        parts += [f"{schedule.mean_share:.0%} of the tiles"] * (plan.attention == "sparse")
        parts += [f"{len(schedule.cached)} of {schedule.steps} steps cached"] * bool(schedule.cached)
        return ", ".join(parts) or "the exact plan"

    @contextmanager
    def _measuring(self, stage: str | None) -> Iterator[None]:
        with self._progress.within_the_call(), self._log.stage(stage) if stage else nullcontext():
            yield
        self.journal.save(self.folder)
        self._progress.add_measurement()


def _timed_sample(workload: SampledWorkload, case: Case) -> tuple[Sample | None, float]:
    """None for one with NaN."""

    def sample() -> Sample | None:
        with suppress(NotFiniteError):
            return workload.sample(*case)
        return None

    return timed(sample)


def precision_of(plan: PrecisionPlan) -> PrecisionPlan:
    return plan.model_copy(update={"lossy": Schedule()})
