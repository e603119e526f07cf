"""One Job, from its submission to its end. All that it reports was observed on the Hub."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal, TypeVar

from huggingface_hub import HfApi, JobInfo, get_token

from ..building.state import state_of
from ..errors import BuildError, DamagedError, Error, NewerFormatError, StoreError, summary
from ..events import Event, Listener, Log
from ..format.manifest import Manifest
from ..hub import client, requests
from ..store import Store
from . import labels
from .matrix import FLAVORS, Job

T = TypeVar("T")

POLL_SECONDS = 2
_LOOKS_BEFORE_IT_IS_LOST = 5
"""How often the list has to be without a Job before that counts as lost."""
_VARIABLES = {"UV_PYTHON": "3.12", "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass(frozen=True)
class Outcome:
    """Like a build's `Result`."""

    name: str
    status: Literal["published", "skipped", "failed", "cancelled"]
    error: str | None = None
    manifest: Manifest | None = None
    location: str | None = None
    dollars: float | None = None
    """For the time that the Hub says it ran, at the list price."""


@dataclass(frozen=True)
class Context:
    """What the Jobs of one run share."""

    store: Store
    namespace: str | None
    run: str
    cancelled: threading.Event
    listener: Listener


class _CancelledError(Exception):
    """Before there was a Job."""


class Follower:
    def __init__(self, label: str, job: Job | None, context: Context) -> None:
        """`job` is None for one that was found, and whose config is not at hand."""
        self._label = label
        self._job = job
        self._context = context
        self._log = Log(label, context.listener)
        self._api = HfApi(library_name="aotpress")
        self._cause: str | None = None
        self._status: str | None = None

    def submit_and_follow(self, command: Sequence[str]) -> Outcome:
        context = self._context
        try:
            if running := self._patiently(self._running, may_give_up=True):
                return self.follow(running[0])
            if context.cancelled.is_set():
                raise _CancelledError
            info = self._submit(command)
        except _CancelledError:
            return Outcome(self._label, "cancelled")
        self._log.info(f"submitted {info.url}")
        if (first := self._submitted_before(info)) is None:
            return self._to_its_end(info)
        self._log.warning(f"{first.url} was submitted just before it, so it is cancelled")
        self._once_ended(info, is_unwanted=True)
        return self.follow(first)

    def follow(self, info: JobInfo) -> Outcome:
        self._log.info(f"found {info.url}, so no other is submitted")
        return self._to_its_end(info)

    def _running(self) -> list[JobInfo]:
        return labels.active(self._context.store, self._context.namespace, self._label)

    def _submitted_before(self, ours: JobInfo) -> JobInfo | None:
        """Another process may have found no Job either, and submitted one in the same moment."""
        self._context.listener(Event(self._label, "location", ours.url))
        with suppress(_CancelledError):
            for pause in (0, POLL_SECONDS):  # the list may lag
                self._context.cancelled.wait(pause)
                first = min(
                    [*self._patiently(self._running, may_give_up=True), ours], key=labels.by_submission
                )
                if first.id != ours.id:
                    return first
        return None

    def _submit(self, command: Sequence[str]) -> JobInfo:
        """Only once: a request that seems to have failed may have started a Job, and Jobs cost money."""
        job, context = self._job, self._context
        assert job
        ours = labels.labels(context.store, self._label, context.run)
        self._observed("submitting")
        try:
            requests.configure_client()
            return self._api.run_job(
                image=job.image,
                command=list(command),
                env=_VARIABLES | {labels.PACKAGE: self._label},
                secrets={"HF_TOKEN": get_token()},
                flavor=job.flavor,
                timeout=60 * job.minutes,
                labels=ours | {"name": labels.job_name(self._label)},
                namespace=context.namespace,
            )
        except (client.RequestError, OSError, ValueError) as error:
            if 400 <= (status := requests.status(error) or 0) < 500 and status != 408:
                raise BuildError(
                    f"The Job was not accepted: {requests.answer(error)}. Jobs need credit, and a token that "
                    "may start them in that namespace."
                ) from error
            problem = requests.answer(error) if status else summary(error)
        self._observed("unknown", f"the submission was not confirmed ({problem}), so the Job is looked for")
        for _ in range(_LOOKS_BEFORE_IT_IS_LOST):
            if found := self._patiently(partial(labels.listed, context.namespace, ours, only_active=False)):
                return found[0]
            time.sleep(POLL_SECONDS)
        raise BuildError(f"The submission failed ({problem}), and the Hub lists no such Job. Start it again.")

    def _to_its_end(self, info: JobInfo) -> Outcome:
        self._context.listener(Event(self._label, "location", info.url))
        ended = threading.Event()
        (reader := threading.Thread(target=self._relay_log, args=(info, ended), daemon=True)).start()
        info = self._once_ended(info)
        ended.set()
        if info.status.stage != "CANCELED":
            reader.join(3 * POLL_SECONDS)  # its last lines have the cause
        outcome = partial(Outcome, self._label, location=info.url, dollars=self._dollars(info))
        if info.status.stage == "CANCELED":
            self._log.warning(f"cancelled {info.url}")
            return outcome("cancelled")
        try:
            if info.status.stage != "COMPLETED":
                said = info.status.message or "see its log"
                raise BuildError(self._cause or f"The Job ended as {info.status.stage}: {said}.")
            return outcome("published", manifest=self._patiently(self._package, may_give_up=True))
        except _CancelledError:
            return outcome("failed", f"The Job completed, but {self._context.store} could not be read.")
        except Error as error:
            return outcome("failed", self._log.failure(error))

    def _once_ended(self, info: JobInfo, is_unwanted: bool = False) -> JobInfo:
        where = {"job_id": info.id, "namespace": info.owner.name}
        inspect, cancel = partial(self._api.inspect_job, **where), partial(self._api.cancel_job, **where)
        cancelled, was_refused, is_current, misses = self._context.cancelled, False, True, 0
        while labels.is_active(info):
            if is_current:
                self._observed(str(info.status.stage).lower())
            time.sleep(POLL_SECONDS / 2) if is_unwanted or cancelled.is_set() else cancelled.wait(
                POLL_SECONDS
            )
            try:
                if is_unwanted or cancelled.is_set():
                    requests.call("cancel it", cancel)
            except StoreError as error:
                if not was_refused:
                    self._log.warning(f"{info.url} still runs, and cancelling is tried again. {error}")
                was_refused = True
            try:
                info, is_current, misses = requests.call(f"look at {info.url}", inspect), True, 0
            except StoreError as error:
                is_current = False
                self._observed("unknown", str(error))
                misses = (
                    misses + 1 if requests.status(error.__cause__) == 404 and self._is_unlisted(info) else 0
                )
                if misses == _LOOKS_BEFORE_IT_IS_LOST:
                    raise BuildError(f"The Hub has no Job {info.url} any more. Start it again.") from error
        return info

    def _is_unlisted(self, info: JobInfo) -> bool:
        """A 404 is also what the Hub answers a token that may not look."""
        with suppress(StoreError):
            found = labels.listed(
                info.owner.name, labels.labels(self._context.store, self._label), only_active=False
            )
            return info.id not in (each.id for each in found)
        return False

    def _relay_log(self, info: JobInfo, ended: threading.Event) -> None:
        """After a break, the Hub sends the log from its start."""
        count, prefix = 0, f"[{self._label.partition('/')[0]}] "
        while True:
            is_last_try = ended.is_set()
            try:
                lines = self._api.fetch_job_logs(job_id=info.id, namespace=info.owner.name, follow=True)
                for line in islice(lines, count, None):
                    count += 1
                    self._log.info(line := line.removeprefix(prefix).rstrip())
                    if line.startswith("error: "):
                        self._cause = self._cause or line.removeprefix("error: ")
                return
            except (client.RequestError, OSError, ValueError):
                if is_last_try:
                    return
                ended.wait(POLL_SECONDS)

    def _package(self) -> Manifest:
        if (listing := (store := self._context.store).listing()) is None:
            raise StoreError(f"{store} was not found, although the Job has its source from there.")
        if job := self._job:
            state = state_of(job.build_key, listing, job.environment, is_here=False)
            status, found = state.status, state.manifest
        else:
            name, _, variant = self._label.partition("/")
            found = listing.complete_manifest(name, variant)
            status = "published" if found else "missing"
        if found is None or status != "published":
            raise BuildError(
                f"The Job completed, but {self._label} is {status} in {store}. Its log says what it built."
            )
        return found

    def _dollars(self, info: JobInfo) -> float | None:
        flavor, job = FLAVORS.get(str(info.flavor)), self._job
        price = (
            job.dollars_per_hour if job and job.flavor == info.flavor else flavor and flavor.dollars_per_hour
        )
        seconds = info.durations.running_secs if info.durations else None
        return None if seconds is None or not price else price * seconds / 3600

    def _patiently(self, look: Callable[[], T], may_give_up: bool = False) -> T:
        """Until the Hub gives an answer. With `may_give_up`, only until the run is cancelled."""
        while True:
            try:
                return look()
            except (labels.ForeignNamespaceError, DamagedError, NewerFormatError):
                raise
            except StoreError as error:
                self._observed("unknown", str(error))
            if may_give_up and self._context.cancelled.is_set():
                raise _CancelledError
            time.sleep(POLL_SECONDS)

    def _observed(self, status: str, why: str | None = None) -> None:
        if status != self._status:
            self._status = status
            self._context.listener(Event(self._label, "status", status))
            if why:
                self._log.warning(why)
