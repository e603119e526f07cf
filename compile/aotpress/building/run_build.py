"""The GPU's part of a config's build: load the model, compile and verify it, and make the two samples."""

from __future__ import annotations

import time

from ..compiler.graphs.compiler import Compiler
from ..compiler.graphs.progress import ProgressTracker
from ..compiler.graphs.spec import Settings
from ..environment import detect, on_zerogpu
from ..events import Log
from . import rebuild
from .package import compiling, make_manifest
from .request import AlreadyPublished, BuildOutcome, BuildRequest
from .samples import compared_samples, eager_sample


def run_build(request: BuildRequest, log: Log) -> BuildOutcome:
    """Raises Interrupted where the request's call is not the last."""
    source, build_key, folder = request.source, request.build_key, request.folder
    config, environment = source.config, detect()
    if environment.variant in request.published:
        return AlreadyPublished()

    began, call = time.perf_counter(), request.call
    progress = ProgressTracker(call.seconds, call.progress_file, call.compiles_only)
    log.info(f"building {environment.variant} on {environment.hardware}")
    with log.stage(f"load {build_key.weights} weights"):
        workload = source.load(environment.device, log.progress)
    settings = Settings.of(config, environment, build_key.max_autotune)
    compiler = Compiler(folder, settings, request.cache, progress, log)
    samples_first = config.quantize and not call.compiles_only  # while it has its own weights
    eager = eager_sample(workload, log) if samples_first else None
    with compiling(workload, config, build_key, compiler, log, restore=False) as compilation:
        if not config.quantize:  # while the C++ builds
            eager = eager_sample(workload, log)
        package = compilation.finish()
    del compilation, compiler  # they hold the captured calls and some unquantised weights
    samples = compared_samples(workload, eager, package, config.gate, folder, log)

    rebuild.write_files(config, folder)
    return make_manifest(
        package,
        config,
        build_key,
        model_commit=source.commit,
        samples=samples,
        gpu_seconds=round(call.earlier_seconds + time.perf_counter() - began, 1),
        gpu_size=request.time.size if on_zerogpu() else None,
        command=rebuild.command(config, build_key),
    )
