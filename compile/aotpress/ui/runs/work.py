"""The three kinds of run: builds, the self-test, and Jobs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from huggingface_hub import JobInfo

from ... import jobs, selftest
from ...building import workflow
from ...building.request import BuildOutcome, BuildRequest, Executor
from ...building.state import state_of
from ...building.workflow import Result
from ...config import Config
from ...environment import expected
from ...errors import Error, GpuRefusedError, StoreError, TokenExpiredError
from ...events import Event, Log, Stop
from ...hub import requests
from ...jobs import Job, Outcome
from ...selftest import SelfTest
from ...store.base import failure_log
from ..preloader import Preloader
from ..store.cache import StoreCache
from .failures import failure_text
from .history import RunHistory
from .run import Run
from .stages import Stages


class Pause(Stop):
    """A later request may go on from here."""

    def __init__(self, reason: str, awaits_token: bool = False) -> None:
        self.reason = reason
        self.awaits_token = awaits_token


@dataclass(frozen=True)
class Builds:
    run: Run
    cache: StoreCache
    executor: Executor

    def results(self) -> Iterator[Result]:
        """Each config is read as its turn comes, so a correction during a pause counts."""
        for name in [item.name for item in self.run.pending]:
            self.run.listen(Event(name, "progress", "checking"))
            if (config := self._config(name)) is None:
                yield Result(name, "failed", f"There is no config named {name} now. Add it again.")
                continue
            result = self._build(config)
            if result.is_unreachable:
                raise Pause(str(result.error))
            self._note_in_the_store(result)
            yield result

    def _config(self, name: str) -> Config | None:
        if name not in self.cache.configs and self.cache.is_unreadable:
            self.cache.refresh()
            if why := self.cache.stored.unreadable:
                raise Pause(why)
        return self.cache.configs.get(name)

    def _build(self, config: Config) -> Result:
        options = self.run.options
        rows = self.cache.stored.rows[options.max_autotune, options.stock]
        for row in (each for each in rows if each.config.name == config.name):
            self.run.items[config.name].stages = Stages(row.time.least)
        (result,) = workflow.run(
            [config],
            self.cache.store,
            self.run.listen,
            force=options.force and not self._is_rebuilt(config),
            max_autotune=options.max_autotune,
            stock=options.stock,
            executor=self._build_or_pause,
            account=self.run.account,
            started=self.run.started,
        )
        return result

    def _is_rebuilt(self, config: Config) -> bool:
        """By this run, before a restart."""
        with suppress(StoreError):
            if self.run.is_restored:
                found = state_of(config.build_key(), self.cache.store.listing(), expected()).manifest
                return found is not None and found.created >= self.run.started
        return False

    def _build_or_pause(self, request: BuildRequest, log: Log) -> BuildOutcome:
        try:
            return self.executor(request, log)
        except GpuRefusedError as refusal:  # only its text is kept, since its frames hold the model
            raise Pause(str(refusal), isinstance(refusal, TokenExpiredError)) from None

    def _note_in_the_store(self, result: Result) -> None:
        """Publishing removes an earlier failure's log by itself."""
        path, listing = failure_log(result.name, expected().variant), self.cache.stored.listing
        try:
            with requests.on_rate_limit(None):
                if result.status == "failed":
                    self.cache.store.amend(
                        {path: failure_text(str(result.error), self.run.text(result.name))}
                    )
                elif result.status == "skipped" and listing and path in listing.metadata_files:
                    self.cache.store.amend({path: None})
        except StoreError as error:
            Log(result.name, self.run.add).warning(f"the store's list of failed builds is unchanged. {error}")
        except Stop:
            pass  # the result stands


def self_test(run: Run, cache: StoreCache) -> Iterator[SelfTest]:
    result = selftest.self_test(cache.store, log := Log(selftest.NAME, run.listen), run.account)
    log.check(result.report)
    yield result


class Jobs:
    def __init__(
        self, run: Run, cache: StoreCache, found: Sequence[JobInfo], preloader: Preloader, history: RunHistory
    ) -> None:
        confirmed = {each.job for each in run.confirmed.values()}
        planned = {job.label: job for job in self._planned(run, cache) if job.id in confirmed}
        self._run = run
        self._found = found
        self.batch = jobs.Batch(
            {item.name: planned.get(item.name) for item in run.pending},
            cache.store,
            run.add,
            force=run.options.force,
            namespace=run.options.namespace,
            run=run.id,
            is_new=not run.is_restored,
            limits={label: each.dollars for label, each in run.confirmed.items()},
            before_checking=preloader.load,
            # Before a Job costs money, the store has to know which namespace to look for it in.
            before_submitting=history.require_sent,
        )

    def outcomes(self) -> Iterator[Outcome]:
        yield from self.batch.outcomes(self._found)
        if self._run.pending and self._run.reason:
            raise Pause(self._run.reason)

    @staticmethod
    def _planned(run: Run, cache: StoreCache) -> Iterator[Job]:
        """A config that is gone, or that cannot be planned any more, may still have a Job to follow."""
        options = run.options
        for config in filter(None, map(cache.configs.get, options.names)):
            with suppress(Error):
                yield from jobs.plan(
                    [config], options.torches, options.flavors, options.max_autotune, options.stock
                )
