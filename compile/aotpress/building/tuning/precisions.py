"""The model of a tuned build, and its package in each precision that the search asks for."""

from __future__ import annotations

import gc
import shutil
from pathlib import Path

import torch

from ...compiler.graphs.progress import Interrupted, ProgressTracker
from ...environment import Environment
from ...events import Log
from ...format.manifest import VerifiedPackage, digest
from ...precision.plan import PrecisionPlan
from ...sources.base import SampledWorkload
from ..package import compiling, open_compiler
from ..request import BuildRequest
from ..resume.results import Owner, Results


def key_of(plan: PrecisionPlan) -> str:
    return digest(plan.model_dump())[:16]


class Precisions:
    """Quantising frees the model's own weights. So for another precision it is loaded again."""

    def __init__(
        self, request: BuildRequest, environment: Environment, progress: ProgressTracker, log: Log
    ) -> None:
        self._request, self._environment = request, environment
        self._progress, self._log = progress, log
        self._workload: SampledWorkload | None = None
        self._rules: dict[str, str] = {}
        self._packages: dict[str, VerifiedPackage] = {}
        self.owner = Owner.of(request, environment, self.workload().model)
        self.results = Results(request, self.owner)

    def workload(self, precision: PrecisionPlan | None = None) -> SampledWorkload:
        """Unquantised or as `precision` quantises it, which the caller may then do. Keep no reference."""
        rules = precision.quantization if precision else {}
        if self._rules and self._rules != rules:
            if self._request.call.is_limited:
                raise Interrupted  # ZeroGPU's next worker inherits the weights, and need not read them
            self._workload = None
            gc.collect()
            torch.cuda.empty_cache()
        if self._workload is None:
            with self._log.stage(f"load {self._request.build_key.weights} weights"):
                self._workload = self._request.source.load(self._environment.device, self._log.progress)
        self._rules = rules
        return self._workload

    def package(self, precision: PrecisionPlan) -> tuple[VerifiedPackage, Path]:
        """With the folder of its files. It has passed the gate, in this GPU call or an earlier one."""
        if (key := key_of(precision)) not in self._packages:
            self._packages[key] = self.results.package(key) or self._build(precision, key)
        return self._packages[key], self.results.folder / key

    def _build(self, precision: PrecisionPlan, key: str) -> VerifiedPackage:
        request, log, folder = self._request, self._log, self.results.folder / key
        workload, config = self.workload(precision), request.source.config.with_plan(precision)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        log.info(f"building the precision: {precision.label or 'exact'}")
        with (
            open_compiler(
                config, request.build_key, self._environment, folder, request.cache, self._progress, log
            ) as compiler,
            compiling(workload, config, request.build_key, compiler, log, restore=False) as compilation,
        ):
            package = compilation.finish()
        self.results.keep_package(key, package)
        self._progress.add_measurement()
        return package
