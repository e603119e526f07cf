"""The GPU's part of a config's build: load the model, compile and verify it, and make the two samples."""

from __future__ import annotations

import time

from ..compiler.graphs.compiler import Compiler
from ..compiler.graphs.progress import ProgressTracker
from ..config import Config
from ..environment import Environment, detect, on_zerogpu
from ..events import Log
from ..format.manifest import BuildKey, Samples, VerifiedPackage
from ..sources.base import SampledWorkload
from . import rebuild
from .head_start import submit_early
from .package import compiling, make_manifest, open_compiler
from .request import AlreadyPublished, BuildOutcome, BuildRequest
from .resume.build import ResumableBuild
from .resume.results import with_peak
from .samples import compared_samples
from .tuning.package import tuned_package


def run_build(request: BuildRequest, log: Log) -> BuildOutcome:
    """Raises Interrupted where the request's call is not the last."""
    source, build_key, folder = request.source, request.build_key, request.folder
    config, environment = source.config, detect()
    if environment.variant in request.published:
        return AlreadyPublished()

    began, call = time.perf_counter(), request.call
    progress = ProgressTracker(call.seconds, call.progress_file)
    log.info(f"building {environment.variant} on {environment.hardware}")
    package, samples = (tuned_package if config.tuning.enabled else _package)(
        request, environment, progress, log
    )
    rebuild.write_files(config, folder)
    return make_manifest(
        with_peak(package),
        config,
        build_key,
        model_commit=source.commit,
        samples=samples,
        gpu_seconds=round(call.earlier_seconds + time.perf_counter() - began, 1),
        gpu_size=request.time.size if on_zerogpu() else None,
        command=rebuild.command(config, build_key),
    )


def _package(
    request: BuildRequest, environment: Environment, progress: ProgressTracker, log: Log
) -> tuple[VerifiedPackage, Samples | None]:
    source, build_key, folder = request.source, request.build_key, request.folder
    config = source.config
    with open_compiler(
        config, build_key, environment, folder, request.cache, progress, log, request.weight_bytes
    ) as compiler:
        if pool := compiler.generator.pool:
            log.info(f"{len(pool)} processes compile graphs side by side")
            pool.start(len(pool))
        with log.stage(f"load {build_key.weights} weights"):
            workload = source.load(environment.device, log.progress)
        build = ResumableBuild(request, environment, workload, progress, log)
        if not (package := build.earlier_package()):
            build.keep(package := _verified(request, workload, compiler, build, log))
    del compiler  # it holds the captured calls
    eager, is_trained = build.eager_sample(), build_key.weights == "real"
    samples = compared_samples(workload, eager, package, config.gate.quality, folder, log, is_trained)
    build.finish()
    return package, samples


def _verified(
    request: BuildRequest, workload: SampledWorkload, compiler: Compiler, build: ResumableBuild, log: Log
) -> VerifiedPackage:
    """Eager's sample is made before the model is quantised, and if possible while graphs build."""
    config = _for_the_format(request.source.config, request.build_key, log)
    early = None if build.has_eager_sample else submit_early(workload, config, compiler, log)
    if config.quantize or compiler.generator.has_tasks:
        build.eager_sample()
    with compiling(
        workload, config, request.build_key, compiler, log, restore=False, early=early
    ) as compiled:
        build.eager_sample()
        return compiled.finish()


def _for_the_format(config: Config, build_key: BuildKey, log: Log) -> Config:
    if not (build_key.stock_format and config.auxiliary):
        return config
    log.info("the stock format has no place for `auxiliary` modules, so they are left out")
    return config.model_copy(update={"auxiliary": ()})
