"""The model of a tuned build, and its package in each precision that the search asks for."""

from __future__ import annotations

import gc
import math
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from ...compiler.graphs.progress import Interrupted, ProgressTracker
from ...environment import Environment
from ...events import Log
from ...format.manifest import VerifiedPackage, digest, sha256
from ...precision.plan import PrecisionPlan
from ...sources.base import SampledWorkload
from ..package import compiling, open_compiler
from ..request import BuildRequest

_FILE = "package.json"


def key_of(plan: PrecisionPlan) -> str:
    return digest(plan.model_dump())[:16]


class Precisions:
    """Quantising frees the model's own weights. So for another precision it is loaded again."""

    def __init__(
        self,
        request: BuildRequest,
        environment: Environment,
        folder: Path,
        progress: ProgressTracker,
        log: Log,
    ) -> None:
        self._request, self._environment, self._folder = request, environment, folder
        self._progress, self._log = progress, log
        self._workload: SampledWorkload | None = None
        self._rules: dict[str, str] = {}

    def workload(self, precision: PrecisionPlan | None = None) -> SampledWorkload:
        """Unquantised or as `precision` quantises it, which the caller may then do. Keep no reference."""
        rules = precision.quantization if precision else {}
        if self._rules and self._rules != rules:
            if math.isfinite(self._request.call.seconds):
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
        folder = self._folder / key_of(precision)
        with suppress(OSError, ValueError):
            found = VerifiedPackage.model_validate_json((folder / _FILE).read_bytes())
            if all(sha256(folder / file) == each for file, each in found.binaries.items()):
                return found, folder
        request, log = self._request, self._log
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
        (folder / _FILE).write_text(package.model_dump_json(), encoding="utf-8")
        self._progress.add_measurement()
        return package, folder

    def copy(self, precision: PrecisionPlan, destination: Path) -> None:
        shutil.copytree(
            self.package(precision)[1], destination, ignore=shutil.ignore_patterns(_FILE), dirs_exist_ok=True
        )
