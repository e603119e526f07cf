"""The Jobs of one run: follows those that exist, submits the others, and cancels them all when asked to."""

from __future__ import annotations

import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial

from huggingface_hub import JobInfo

from ..building import workflow
from ..building.checks import preflight
from ..building.checks.preflight import Requirements
from ..building.state import state_of
from ..errors import BuildError, ConfigError, Error, StoreError, UnreachableError
from ..events import Event, Listener, Log, Stop
from ..hub import requests
from ..store import Listing, Store
from ..store.folder import FolderStore
from . import follower, labels
from .follower import Context, Follower, Outcome
from .matrix import Job
from .payload import Payload
from .prices import current_prices, with_prices

_Submission = tuple[str, Callable[[], Outcome]]
_CONFIRM_AGAIN = "No Job was submitted for it. Look at the plan, and start it again."


class Batch:
    """Events and outcomes are named by each Job's label."""

    def __init__(
        self,
        jobs: Mapping[str, Job | None],
        store: Store,
        listener: Listener,
        *,
        limits: Mapping[str, float],
        force: bool = False,
        parallel: int = 4,
        namespace: str | None = None,
        run: str | None = None,
        is_new: bool = True,
        before_checking: Callable[[], object] = lambda: None,
        before_submitting: Callable[[], object] = lambda: None,
    ) -> None:
        """A label with None is only looked for. `limits` has the dollars that each Job may cost.

        A `run` that is not new goes on where it stopped.
        """
        require_repo(store)
        if any(job and job.build_key.stock_format for job in jobs.values()):
            workflow.require_model_repo(store)
        self.may_submit = threading.Event()
        """Until it is set, the batch only follows the Jobs that exist."""
        self.cancelled = threading.Event()
        self._jobs = jobs
        self._limits = limits
        self._is_new = is_new
        self._listener = listener
        self._force = force
        self._parallel = parallel
        self._before_checking = before_checking
        self._before_submitting = before_submitting
        self._inbox: queue.SimpleQueue[Event | Outcome] = queue.SimpleQueue()
        self._context = Context(store, namespace, run or uuid.uuid4().hex, self.cancelled, self._inbox.put)
        self._running = 0

    def outcomes(self, found: Sequence[JobInfo] = ()) -> Iterator[Outcome]:
        """It ends when no Job is left running. Those that were never submitted have no outcome."""
        try:
            existing = {labels.package_of(each): each for each in found} or self._existing()
        except StoreError as error:
            known = "Nothing was submitted" if self._is_new else "This token cannot see or cancel its Job"
            yield from (Outcome(label, "failed", f"{known}. {error}") for label in self._jobs)
            return
        unprepared = []
        for label, job in self._jobs.items():
            if label in existing:
                self._start(label, partial(Follower(label, job, self._context).follow, existing[label]))
            elif job:
                unprepared.append(job)
                self._listener(Event(label, "status", "waiting"))
            else:
                yield Outcome(label, "failed", f"Its config is gone or has changed. {_CONFIRM_AGAIN}")

        waiting: deque[_Submission] = deque()
        while self._running or ((unprepared or waiting) and self._is_submitting()):
            if unprepared and self._is_submitting():
                waiting += yield from self._prepared(unprepared)
                unprepared = []
            while waiting and self._running < self._parallel and self._is_submitting():
                self._start(*waiting.popleft())
            yield from self._next() if self._running else ()

    def _is_submitting(self) -> bool:
        return self.may_submit.is_set() and not self.cancelled.is_set()

    def _start(self, label: str, work: Callable[[], Outcome]) -> None:
        def run() -> None:
            try:
                self._inbox.put(work())
            except Exception as error:  # noqa: BLE001  One Job's failure must not hide the others.
                self._inbox.put(Outcome(label, "failed", Log(label, self._inbox.put).failure(error)))

        self._running += 1
        threading.Thread(target=run, daemon=True).start()

    def _next(self) -> Iterator[Outcome]:
        try:
            message = self._inbox.get(timeout=0.5)
        except queue.Empty:
            return
        if isinstance(message, Outcome):
            self._running -= 1
            yield message
        else:
            self._listener(message)

    def _existing(self) -> dict[str, JobInfo]:
        """This run's Jobs, and any others that are building the same packages now.

        A run that may have Jobs asks until the Hub says which, also once it is cancelled.
        """
        context, has_said = self._context, False
        wanted = labels.labels(context.store, run=context.run)
        while True:
            try:
                running = labels.active(context.store, context.namespace)
                ours = [] if self._is_new else labels.listed(context.namespace, wanted, only_active=False)
                return {labels.package_of(each): each for each in (*ours, *reversed(running))}
            except labels.ForeignNamespaceError:
                raise
            except StoreError as error:
                if self._is_new and not isinstance(error, UnreachableError):
                    raise
                for label in () if has_said else self._jobs:
                    self._listener(Event(label, "status", "unknown"))
                    self._listener(Event(label, "warning", f"nothing is submitted for now. {error}"))
                has_said = True
            if self.cancelled.is_set() and self._is_new:
                return {}
            time.sleep(follower.POLL_SECONDS)

    def _prepared(self, jobs: Sequence[Job]) -> Generator[Outcome, None, list[_Submission]]:
        """Yields those that need no Job, or cannot have one. Returns how to submit the others."""
        store, decided = self._context.store, set[str]()
        try:
            with requests.interruptible(self._stop_if_cancelled):
                jobs = with_prices(jobs, current_prices())
                outcomes = list(self._without_a_job(jobs, listing := store.listing()))
                decided |= {each.name for each in outcomes}
                payload = Payload.of(wanted := [job for job in jobs if job.label not in decided])
            yield from outcomes
            if wanted:
                with requests.interruptible(self._stop_if_cancelled):
                    store.write_file(payload.path, payload.content)
                    self._before_submitting()
                    outcomes = [] if listing else self._published(wanted, self._existing_store())
                yield from outcomes
                wanted = [job for job in wanted if job.label not in {each.name for each in outcomes}]
        except Stop:
            return []
        except Error as error:
            for label in (job.label for job in jobs if job.label not in decided):
                yield Outcome(label, "failed", Log(label, self._listener).failure(error))
            return []
        commands = {job.label: payload.command(job, str(store), ["--force"] * self._force) for job in wanted}
        followers = {job.label: Follower(job.label, job, self._context) for job in wanted}
        return [
            (label, partial(each.submit_and_follow, commands[label])) for label, each in followers.items()
        ]

    def _existing_store(self) -> Listing:
        """The Hub also says that a repo does not exist when it will not show it."""
        if listing := self._context.store.listing():
            return listing
        raise StoreError(f"{self._context.store} cannot be read, so nothing was submitted. Start it again.")

    def _published(self, jobs: Sequence[Job], listing: Listing | None) -> list[Outcome]:
        states = ((job, state_of(job.build_key, listing, job.environment, is_here=False)) for job in jobs)
        found = [(job, each) for job, each in states if each.status == "published" and not self._force]
        return [Outcome(job.label, "skipped", manifest=each.manifest) for job, each in found]

    def _without_a_job(self, jobs: Sequence[Job], listing: Listing | None) -> Iterator[Outcome]:
        """Those that are published, would cost too much, or fail the preflight on the model's own files."""
        store, needs = self._context.store, dict[str, Requirements]()
        yield from (skipped := self._published(jobs, listing))
        unpublished = [job for job in jobs if job.label not in {each.name for each in skipped}]
        if unpublished:
            store.check_writable()
            self._before_checking()
        for job in unpublished:
            self._stop_if_cancelled()
            log = Log(job.label, self._listener)
            try:
                if job.greatest_cost > (limit := self._limits[job.label]):
                    raise BuildError(
                        f"It may now cost ${job.greatest_cost:.2f}, and not ${limit:.2f}. {_CONFIRM_AGAIN}"
                    )
                if job.config.name not in needs:
                    needs[job.config.name] = preflight.measure(job.config, log)
                job.check(needs[job.config.name])
                preflight.check_inductor_options(job.config, job.environment)
            except Exception as error:  # noqa: BLE001  One Job's failure must not stop the others.
                yield Outcome(job.label, "failed", log.failure(error))

    def _stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Stop


def require_repo(store: Store) -> None:
    if isinstance(store, FolderStore):
        raise ConfigError(f"A Job cannot write to the folder {store}. Publish to a Hub repo: owner/name.")
