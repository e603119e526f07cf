"""A config's build in workers. On ZeroGPU it takes as many GPU calls as the account needs for it."""

from __future__ import annotations

import gc
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from ...compiler.graphs.progress import Interrupted, Progress
from ...environment import expected, on_zerogpu, scratch_prefix
from ...errors import BuildError, GpuRefusedError, StoreError, TooLongError
from ...events import Log
from ..checks.estimate import CAPS, START_SECONDS
from ..request import BuildOutcome, BuildRequest, GpuCall
from ..resume.folder import SHARED, folder_of
from .parent import call, call_on_zerogpu


def run_in_worker(request: BuildRequest, log: Log) -> BuildOutcome:
    from ...sources.resident import ResidentSource
    from ..run_build import run_build

    if not on_zerogpu():
        return call(partial(run_build, request), request.time, log)
    # A `setup` may change the libraries that it imports, so it runs in the worker and never in the server.
    if request.build_key.weights == "real" and not request.source.config.setup:
        gc.collect()  # frees the model of the build before
        request = replace(request, source=ResidentSource.read(request.source, log))
    return _Calls(request, log).run()


class _Calls:
    """Each call starts from the loaded model, and finds the graphs and the results of those before it."""

    def __init__(self, request: BuildRequest, log: Log) -> None:
        self._request = request
        self._log = log
        self._most = request.time.seconds_for(CAPS[request.account])
        self._least = request.time.longest_part
        """It rises above a call that has achieved nothing."""
        self._progress = Progress()
        self._uploaded_graphs: set[str] = set()
        self._uploaded_files: set[tuple[Path, int]] = set()
        """With the time at which each was written."""
        self._held = 0.0

    def run(self) -> BuildOutcome:
        time = self._request.time
        seconds = min(time.seconds, self._most)
        while True:
            try:
                if outcome := self._call(seconds):
                    return outcome
                seconds = min(2 * seconds, self._most)
            except TooLongError:  # the account's plan is smaller than was known
                self._log.warning(f"ZeroGPU does not grant {seconds} s at once")
                caps = map(time.seconds_for, CAPS.values())
                seconds = self._most = max((each for each in caps if each < seconds), default=0)
                if seconds < self._least:
                    raise
            except GpuRefusedError as refusal:
                if not self._least <= (left := time.seconds_for(refusal.quota_left)) < seconds:
                    said = f"{refusal} {self._progress}" if self._progress != Progress() else str(refusal)
                    raise type(refusal)(said) from None
                seconds = left

    def _call(self, seconds: int) -> BuildOutcome | None:
        """None if another has to follow."""
        request, limit = self._request, seconds - START_SECONDS
        shutil.rmtree(request.folder)
        request.folder.mkdir()
        with TemporaryDirectory(prefix=scratch_prefix(os.getpid())) as scratch:
            part = GpuCall(limit, file := Path(scratch, "progress.json"), self._held)
            task = partial(_unless_interrupted, replace(request, call=part))
            try:
                outcome, held = call_on_zerogpu(task, request.time.size, seconds, self._log, limit)
            except Interrupted:
                outcome, held = None, limit
            if outcome:
                return outcome
            progress = Progress.read(file)
        self._held += held
        self._go_on_from(progress, seconds)
        return None

    def _go_on_from(self, progress: Progress, seconds: int) -> None:
        request, before = self._request, self._progress
        # A key that differs from call to call would have its graph compiled for ever.
        has_advanced = progress.measured or (progress.new and progress.parts > before.parts)
        if progress.measured:  # the next precision has other graphs
            self._progress = Progress(measured=progress.measured)
        elif progress.parts > before.parts or (before.left is None and not before.has_passed):
            self._progress = progress
        self._log.info(f"the GPU call has ended, and the build is not finished. {self._progress}")
        try:
            new = progress.graphs.keys() - self._uploaded_graphs
            request.cache.upload(new, request.build_key.name, expected().variant)
            self._uploaded_graphs |= new
            self._upload_the_search()
        except (StoreError, OSError) as error:
            self._log.warning(f"a restart will lose the graphs that are compiled. {error}")
        if has_advanced:
            return
        self._least = seconds + 1
        if self._least > self._most:
            raise BuildError(
                f"A part of this build takes more than the {seconds} s that one GPU call can get. "
                f"{self._progress} Have a maintainer with a PRO account start it, or build it as a Job."
            )

    def _upload_the_search(self) -> None:
        request = self._request
        files = folder_of(request.build_key).glob(f"{SHARED}*")
        new = {(each, each.stat().st_mtime_ns) for each in files} - self._uploaded_files
        contents = {each.name: each.read_bytes() for each, _ in new}
        request.cache.upload_files(contents, request.build_key.name, expected().variant)
        self._uploaded_files |= new


def _unless_interrupted(request: BuildRequest, log: Log) -> tuple[BuildOutcome | None, float]:
    """With the seconds that it took."""
    from ..run_build import run_build

    outcome, start = None, monotonic()
    with suppress(Interrupted):
        outcome = run_build(request, log)
    return outcome, monotonic() - start
