"""A tuned build from its start to its package: measure in eager, search, and record what was tried."""

from __future__ import annotations

import shutil

from ...compiler.graphs.progress import ProgressTracker
from ...environment import Environment
from ...errors import ConfigError
from ...events import Log
from ...format.manifest import Samples, VerifiedPackage
from ...format.tuning import Quality, Trial, Tuning
from ...precision.plan import PrecisionPlan
from ...store import plot
from ..request import BuildRequest
from ..samples import compared_samples
from .cases import EXAMPLE
from .plans import precisions
from .precisions import key_of
from .search import fastest_plan, without_sparsity
from .tuner import Tuner, precision_of

DEFAULT_BOUND = Quality(psnr=26, ssim=0.85)
"""For the worst sample. docs/tuning.md has the reason."""


def tuned_package(
    request: BuildRequest, environment: Environment, progress: ProgressTracker, log: Log
) -> tuple[VerifiedPackage, Samples | None]:
    tuner = Tuner(request, environment, progress, log)
    config, folder, is_trained = tuner.config, request.folder, request.build_key.weights == "real"
    bound, options = config.gate.quality or DEFAULT_BOUND, tuner.options()
    for option, why in tuner.survey().without.items():
        if config.tuning.allows(option):
            log.info(f"there is no {option} in the search: {why}")
    fastest = config.plan if "sparsity" in options else without_sparsity(config.plan)

    if config.tuning.is_fixed:
        tuner.make_references([EXAMPLE])
        (plan,) = tuner.plans(fastest)
        if config.tuning.sparsity and not plan.lossy.shares:
            raise ConfigError(
                "No graph has kept 8-bit attention, so none can be sparse. Remove `tuning.sparsity`."
            )
        tuning, required = Tuning(is_tuned=False, bound=bound), bound if is_trained else config.gate.quality
    else:
        plan = _searched(tuner, precisions(fastest, tuner.survey()), bound, log)
        tuning = _record(tuner, plan, bound, is_trained)
        required = None  # the search has held it to the bound

    package = tuner.package(plan).model_copy(update={"tuning": tuning})
    tuner.results.copy_package(key_of(precision_of(plan)), folder)
    workload, eager = tuner.precisions.workload(plan), tuner.results.sample(EXAMPLE.seed)
    samples = compared_samples(workload, eager, package, required, folder, log, is_trained)
    for picture in tuning.pictures:
        shutil.copy(tuner.folder / picture, folder / "samples")
    if tuning.trials:
        (folder / plot.FILE).write_text(plot.speed_against_quality(tuning), encoding="utf-8")
    if not is_trained:
        log.warning("random weights say nothing about quality, so the package is marked untuned")
    tuner.results.remove()
    return package, samples


def _searched(tuner: Tuner, ladder: list[PrecisionPlan], bound: Quality, log: Log) -> PrecisionPlan:
    tuner.make_references(case for some in tuner.cases.values() for case in some)
    tuner.trajectory()  # while the model is unquantised
    plan = fastest_plan(tuner, ladder, bound) or tuner.plans(ladder[-1])[0]
    entry = tuner.journal.trials[key_of(plan)]
    if plan.label:
        log.info(f"the fastest plan within {bound} is {entry.label}, at {tuner.speedup(entry):.2f}x eager")
    else:
        found = entry.scores["searched"].quality
        log.warning(
            f"no lossy plan is faster and within {bound}, so the package has the exact plan ({found})"
        )
    return plan


def _record(tuner: Tuner, plan: PrecisionPlan, bound: Quality, is_trained: bool) -> Tuning:
    trials = {
        key: Trial(
            label=each.label,
            speedup=tuner.speedup(each),
            picture=str(each.picture),
            **{split: score.quality for split, score in each.scores.items()},
        )
        for key, each in tuner.journal.trials.items()
    }
    return Tuning(
        is_tuned=is_trained,
        bound=bound,
        trials=tuple(sorted(trials.values(), key=lambda each: each.speedup)),
        chosen=trials[key_of(plan)],
        eager=tuner.journal.eager_picture,
    )
