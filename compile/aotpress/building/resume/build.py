"""Lets a config's build stop after eager's sample and after the gate, and go on in a later GPU call."""

from __future__ import annotations

import shutil
from functools import cached_property

from ...compiler.graphs.progress import ProgressTracker
from ...environment import Environment
from ...events import Log
from ...format.manifest import VerifiedPackage
from ...sources.base import SampledWorkload
from ...sources.samples import SEED, Sample
from ..request import BuildRequest
from ..samples import eager_sample
from .results import Owner, Results

_PACKAGE = "package"


class ResumableBuild:
    """A call without a limit keeps nothing and takes nothing."""

    def __init__(
        self,
        request: BuildRequest,
        environment: Environment,
        workload: SampledWorkload,
        progress: ProgressTracker,
        log: Log,
    ) -> None:
        self._folder, self._workload, self._progress, self._log = request.folder, workload, progress, log
        self._results = None
        if request.call.is_limited:
            self._results = Results(request, Owner.of(request, environment, workload.model))
        if self.has_eager_sample:
            progress.reach("has_eager_sample", is_new=False)

    @property
    def has_eager_sample(self) -> bool:
        return bool(self._results and self._results.has_sample(SEED))

    def eager_sample(self) -> Sample | None:
        """The model has to be unquantised when this is first called."""
        return self._eager_sample

    @cached_property
    def _eager_sample(self) -> Sample | None:
        if self._results and self.has_eager_sample:
            return self._results.sample(SEED)
        if (sample := eager_sample(self._workload, self._log)) and self._results:
            self._results.keep_sample(SEED, sample)
            self._progress.reach("has_eager_sample", is_new=True)
        return sample

    def earlier_package(self) -> VerifiedPackage | None:
        """Its files are copied into the request's folder."""
        if not (self._results and (package := self._results.package(_PACKAGE))):
            return None
        self._log.info("the graphs have passed the gate in an earlier GPU call")
        self._results.copy_package(_PACKAGE, self._folder)
        self._progress.reach("has_passed", is_new=False)
        return package

    def keep(self, package: VerifiedPackage) -> None:
        if self._results:
            shutil.copytree(self._folder, self._results.folder / _PACKAGE, dirs_exist_ok=True)
            self._results.keep_package(_PACKAGE, package)
            self._progress.reach("has_passed", is_new=True)

    def finish(self) -> None:
        if self._results:
            self._results.remove()
