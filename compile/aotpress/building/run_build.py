"""The GPU's part of a config's build: load the model, compile and verify it, and make the two samples."""

from __future__ import annotations

import time

from ..environment import detect, on_zerogpu
from ..events import Log
from . import rebuild
from .package import compiling, make_manifest
from .request import AlreadyPublished, BuildOutcome, BuildRequest
from .samples import compared_samples, eager_sample


def run_build(request: BuildRequest, log: Log) -> BuildOutcome:
    source, build_key, folder = request.source, request.build_key, request.folder
    config, environment = source.config, detect()
    if environment.variant in request.published:
        return AlreadyPublished()

    began = time.perf_counter()
    log.info(f"building {environment.variant} on {environment.hardware}")
    with log.stage(f"load {build_key.weights} weights"):
        workload = source.load(environment.device, log.progress)
    eager = eager_sample(workload, log) if config.quantize else None  # while it has its own weights
    with compiling(workload, config, build_key, environment, folder, log, restore=False) as compilation:
        if not config.quantize:  # while the C++ builds
            eager = eager_sample(workload, log)
        package = compilation.finish()
    del compilation  # it holds the captured calls and some unquantised weights
    samples = compared_samples(workload, eager, package, config.gate, folder, log)

    rebuild.write_files(config, folder)
    return make_manifest(
        package,
        config,
        build_key,
        model_commit=source.commit,
        samples=samples,
        gpu_seconds=round(time.perf_counter() - began, 1),
        gpu_size=request.time.size if on_zerogpu() else None,
        command=rebuild.command(config, build_key),
    )
