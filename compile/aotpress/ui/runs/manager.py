"""Carries out the one run that the server makes at a time, in a thread of its own, and records it."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import gradio as gr
from gradio.context import LocalContext
from huggingface_hub import JobInfo

from ... import jobs
from ...building.request import Executor
from ...building.workflow import Result
from ...errors import RefusedError
from ...events import Event, Log, Stop
from ...hub import requests
from ...selftest import SelfTest
from ..auth.access import Caller
from ..preloader import Preloader
from ..store.cache import StoreCache
from . import work
from .history import RunHistory
from .record import Options
from .run import Run, this_server

_LOG_SECONDS = 2
_REFRESH_SECONDS = 3
"""How long a result waits for the store to be read again, since its samples are served from there."""


class RunManager:
    def __init__(
        self, cache: StoreCache, history: RunHistory, preloader: Preloader, executor: Executor
    ) -> None:
        self.run = Run()
        self._cache = cache
        self._history = history
        self._preloader = preloader
        self._executor = executor
        self._lock = threading.RLock()
        self._batch: jobs.Batch | None = None
        """That of the run, if it is one of Jobs."""
        self._request = gr.Request()
        """`spaces` takes the token from this as it asks for a GPU. It wraps the payer's latest request."""
        self._retried: set[str] = set()

    def start(self, run: Run, caller: Caller) -> None:
        """It ends a run that is paused."""
        with self._lock:
            if self.run.active:
                raise RefusedError("A run is going on already. Wait for it, or cancel it.")
            self.cancel()
            self.run, self._retried = run, set()
            self._begin(caller)

    def resume(self, caller: Caller) -> None:
        """From here on, the quota is this caller's."""
        with self._lock:
            if not self.run.can_go_on:
                raise RefusedError("No run is paused. Start a new one.")
            if self.run.active and self._batch:
                self.run.take_over(caller.name, caller.account)
                self._batch.may_submit.set()
            else:
                self._begin(caller)

    def cancel(self) -> None:
        with self._lock:
            if self.run.state == "paused":
                self.run.end()
            elif self.run.active:
                self.run.state = "cancelling"
                if self._batch:
                    self._batch.cancelled.set()
            else:
                return
            self._record(self.run)

    def restore(self) -> None:
        """This server's latest run, if a restart has cut it short. Its Jobs are followed at once."""
        with self._lock:
            record = next((each for each in self._history.records if each.server == this_server()), None)
            if self.run.state != "idle" or record is None or record.is_over:
                return
            if record.kind == "jobs" and self._cache.is_unreadable:
                return  # its added configs would seem to be gone
            self.run = Run.restored(record)
            if not self.run.pending:
                self.cancel()
                return
            if record.kind == "jobs":
                self._begin(None)
            if record.state == "cancelling":
                self.cancel()

    def adopt(self, found: Sequence[JobInfo]) -> None:
        """Follows Jobs that no run here knows of, unless another run has the page."""
        with self._lock:
            if (found := self.unfollowed(found)) and not self.run.is_open:
                names = dict.fromkeys(map(jobs.package_of, found))
                self.run = Run("jobs", Options(namespace=found[0].owner.name), names)
                self._begin(None, found)

    def unfollowed(self, found: Sequence[JobInfo]) -> list[JobInfo]:
        """The Hub's list may be older than a Job's end. An item may also have failed while its Job ran."""
        items = self.run.items.values()
        known = {item.result.location if item.result else item.location for item in items}
        return [each for each in found if each.url not in known]

    def wants_tokens_of(self, caller: Caller) -> bool:
        run = self.run
        can_go_on = run.kind != "jobs" and (run.active or run.awaits_token)
        return can_go_on and caller.is_maintainer and caller.name == run.payer

    def renew(self, caller: Caller) -> None:
        """A ZeroGPU token expires within minutes, so each new one of the payer's replaces the last."""
        with self._lock:
            if caller.account == "anonymous" or not self.wants_tokens_of(caller):
                return
            self._request.request, self.run.account = caller.request, caller.account
            if self.run.awaits_token and (name := self.run.pending[0].name) not in self._retried:
                self._retried.add(name)
                self._begin(caller)

    def _begin(self, caller: Caller | None, found: Sequence[JobInfo] = ()) -> None:
        """Without a caller, nothing is submitted."""
        run = self.run
        is_remote = run.kind == "jobs"
        remote = work.Jobs(run, self._cache, found, self._preloader, self._history) if is_remote else None
        self._batch = remote.batch if remote else None
        if caller:
            self._request = gr.Request(caller.request)
            run.take_over(caller.name, caller.account)
            if self._batch:
                self._batch.may_submit.set()
        run.state, run.awaits_token = "running", False
        self._record(run)
        context = contextvars.copy_context()
        context.run(LocalContext.request.set, self._request)
        # `spaces` would give up its place in ZeroGPU's queue when the click's event ends.
        context.run(LocalContext.event_id.set, None)
        # Not in the click's handler, which dies with its tab.
        arguments = (self._execute, run, remote.outcomes() if remote else self._local_results(run))
        threading.Thread(target=context.run, args=arguments, daemon=True).start()

    def _local_results(self, run: Run) -> Iterator[Result | SelfTest]:
        run.listen(Event(run.pending[0].name, "progress", "checking"))
        self._preloader.load()
        if run.kind == "self-test":
            yield from work.self_test(run, self._cache)
        else:
            yield from work.Builds(run, self._cache, self._executor).results()

    def _execute(self, run: Run, results: Iterator[Result | jobs.Outcome | SelfTest]) -> None:
        reason, is_over = None, threading.Event()
        threading.Thread(target=self._record_the_log, args=(run, is_over), daemon=True).start()
        try:
            with nullcontext() if run.kind == "jobs" else requests.interruptible(run.stop_if_cancelling):
                for result in results:
                    self._cache.refresh_within(_REFRESH_SECONDS if result.status == "published" else 0)
                    run.finish(result)
                    self._record(run)
        except work.Pause as pause:
            reason, run.awaits_token = pause.reason, pause.awaits_token
        except Stop:
            self._cache.refresh_within(0)  # a finished build may now wait for its upload
        except Exception as error:  # noqa: BLE001  No tab may be left waiting for a thread that has died.
            for item in run.pending:
                run.finish(Result(item.name, "failed", Log(item.name, run.add).failure(error)))
        finally:
            is_over.set()
            with self._lock:
                run.end(reason)
                self._record(run)

    def _record_the_log(self, run: Run, is_over: threading.Event) -> None:
        """So that a kill loses only its last lines."""
        recorded = len(run.events)
        while not is_over.wait(_LOG_SECONDS):
            if recorded != (recorded := len(run.events)):
                self._record(run)

    def _record(self, run: Run) -> None:
        with self._lock:
            self._history.note(run.record())
        self._history.send_soon()
