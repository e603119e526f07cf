"""Carries out the one run that the server makes at a time, in a thread of its own."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from .. import workflow
from ..config import Config
from ..environment import expected
from ..errors import GpuRefusedError, RefusedError, StoreError, TokenExpiredError
from ..events import Event, Log, Stop
from ..manifest import Manifest
from ..store.base import failure_log
from ..workflow import Result, Runner
from .libraries import Libraries
from .run import Run
from .shelf import Shelf

if TYPE_CHECKING:
    from ..build import Order

Work = Callable[[Run], Iterator[Result]]
"""Does a run's pending items."""


class _Pause(Stop):
    def __init__(self, refusal: GpuRefusedError) -> None:
        self.refusal = refusal


class Press:
    def __init__(self, shelf: Shelf, libraries: Libraries, runner: Runner) -> None:
        self.run = Run()
        self._shelf = shelf
        self._libraries = libraries
        self._runner = runner
        self._lock = threading.RLock()
        self._work: Work = lambda _: iter(())
        self._request = contextvars.Context()
        """Of the starter's latest request. It holds the token that ZeroGPU charges, which soon expires."""
        self._retried: set[str] = set()

    def start(self, run: Run, work: Work) -> None:
        with self._lock:
            if self.run.active:
                raise RefusedError("A run is going on already. Wait for it, or cancel it.")
            self.run, self._work, self._retried = run, work, set()
            self._begin()

    def resume(self, caller: str | None) -> None:
        """From here on, the quota is this caller's."""
        with self._lock:
            if self.run.state != "paused":
                raise RefusedError("No run is paused. Start a new one.")
            self.run.starter = caller
            self._begin()

    def cancel(self) -> None:
        with self._lock:
            if self.run.state == "paused":
                self.run.end()
            elif self.run.active:
                self.run.state = "cancelling"

    def renew(self, caller: str | None) -> None:
        """Call it in each request of a maintainer. The starter's brings a new token."""
        with self._lock:
            run = self.run
            if caller != run.starter:
                return
            self._request = contextvars.copy_context()
            if isinstance(run.refusal, TokenExpiredError) and run.pending[0].name not in self._retried:
                self._retried.add(run.pending[0].name)
                self._begin()

    def builds(self, configs: Sequence[Config], force: bool, max_autotune: bool) -> Work:
        def work(run: Run) -> Iterator[Result]:
            for config in configs:
                if run.items[config.name].result is None:
                    run.listen(Event(config.name, "progress", "checking"))
                    self._libraries.load()
                    (result,) = workflow.run(
                        [config],
                        self._shelf.store,
                        run.listen,
                        force=force,
                        max_autotune=max_autotune,
                        runner=self._on_gpu,
                    )
                    if result.status == "failed":
                        self._keep_log(run, config.name)
                    yield result

        return work

    def _begin(self) -> None:
        self.run.state, self.run.refusal, self._request = "running", None, contextvars.copy_context()
        # Not in the click's handler, which dies with its tab.
        threading.Thread(target=self._carry_out, args=(self.run, self._work), daemon=True).start()

    def _carry_out(self, run: Run, work: Work) -> None:
        refusal = None
        try:
            for result in work(run):
                self._shelf.refresh()  # first, since the result's samples are served from there
                run.finish(result)
        except Stop as stop:
            refusal = stop.refusal if isinstance(stop, _Pause) else None
        except Exception as error:  # noqa: BLE001  No tab may be left waiting for a thread that has died.
            for item in run.pending:
                run.finish(Result(item.name, "failed", Log(item.name, run.listen).failure(error)))
        finally:
            with self._lock:
                run.end(refusal)

    def _on_gpu(self, order: Order, log: Log) -> Manifest | None:
        try:
            return self._request.copy().run(self._runner, order, log)
        except GpuRefusedError as refusal:
            raise _Pause(refusal) from None

    def _keep_log(self, run: Run, name: str) -> None:
        try:
            self._shelf.store.note(
                failure_log(name, expected().variant), run.text(name).encode(errors="replace")
            )
        except StoreError as error:
            Log(name, run.listen).warning(f"this log is kept only until the next run. {error}")
