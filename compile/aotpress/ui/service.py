"""All that a caller may ask of the server. The page and the API both come through here."""

from __future__ import annotations

from typing import Any

from .. import jobs, selftest
from ..building.request import Executor
from ..building.workers.parent import remove_orphaned_scratch
from ..building.workflow import require_model_repo
from ..config import Config, suggestion
from ..environment import expected
from ..errors import ConfigError, RefusedError
from ..hub import requests
from ..store import Listing, Store
from .auth.access import Caller
from .preloader import Preloader
from .runs.history import RunHistory
from .runs.job_watch import JobWatch
from .runs.jobs_plan import JobsPlan
from .runs.manager import RunManager
from .runs.record import Confirmed, Options
from .runs.run import Item, Run
from .store import added
from .store.cache import StoreCache
from .store.rows import Row
from .store.visibility import VisibilityWatch


class AppService:
    def __init__(self, store: Store, executor: Executor) -> None:
        remove_orphaned_scratch()
        self.cache = StoreCache(store)
        self.visibility = VisibilityWatch(store)
        self.history = RunHistory(store)
        self.preloader = Preloader(self.cache.shipped.values())
        self.runs = RunManager(self.cache, self.history, self.preloader, executor)
        self.jobs = JobWatch(store, self.history, self.runs)
        self.cache.on_reading = self._catch_up
        self.cache.refresh_soon()

    def start(self, caller: Caller, options: Options) -> None:
        caller.require_maintainer()
        self.runs.start(Run("build", options, [each.name for each in self._configs(options)]), caller)

    def self_test(self, caller: Caller) -> None:
        caller.require_maintainer()
        self.runs.start(Run("self-test", names=[selftest.NAME]), caller)

    def plan_jobs(self, options: Options) -> JobsPlan:
        jobs.require_repo(self.cache.store)
        return JobsPlan.of(self._configs(options), options, self.cache.stored.listing, self.jobs.prices)

    def start_jobs(self, caller: Caller, options: Options, confirmed: str | None = None) -> None:
        """`confirmed` is the id of the plan that the caller has seen. Then no other Job is submitted."""
        caller.require_maintainer()
        plan = self.plan_jobs(options)
        if confirmed not in (None, plan.id):
            raise RefusedError("The plan or its price has changed, so nothing was started. Look at it again.")
        planned = plan.wanted if confirmed else [*plan.wanted, *plan.skipped]
        run = Run("jobs", options, [job.label for job in planned])
        run.confirmed = {job.label: Confirmed(job=job.id, dollars=job.greatest_cost) for job in planned}
        self.runs.start(run, caller)

    def cancel(self, caller: Caller) -> None:
        caller.require_maintainer()
        self.runs.cancel()

    def resume(self, caller: Caller) -> None:
        caller.require_maintainer()
        self.runs.resume(caller)

    def add(self, caller: Caller, model: str, prompt: str, toml: str, name: str, replace: bool) -> Config:
        caller.require_maintainer()
        return added.add(self.cache, self.preloader, model, prompt, toml, name, replace)

    def remove(self, caller: Caller, name: str) -> None:
        caller.require_maintainer()
        added.remove(self.cache, name)

    def delete_package(self, caller: Caller, name: str, variant: str) -> None:
        caller.require_maintainer()
        if not ((listing := self.cache.stored.listing) and (name, variant) in listing.packages):
            raise ConfigError(f"{self.cache.store} has no package {name}/{variant}.")
        with requests.on_rate_limit(None):
            self.cache.store.remove((name, variant))
        self.cache.refresh()

    def clear_failure(self, caller: Caller, path: str) -> None:
        caller.require_maintainer()
        if any(each.path == path for each in self.cache.stored.failures):
            with requests.on_rate_limit(None):
                self.cache.store.amend({path: None})
            self.cache.refresh()

    def visit(self, caller: Caller) -> None:
        """Each look at the state goes through this."""
        self.cache.refresh_soon()
        if (stored := self.cache.stored).read_at or stored.unreadable:
            self.jobs.look_soon()
        if caller.is_maintainer:
            self.preloader.load_soon()
            self.runs.renew(caller)

    def may_read(self, caller: Caller) -> bool:
        """Samples, logs, causes of failure and added configs."""
        return caller.is_maintainer or self.visibility.now() == "public"

    def configs(self, caller: Caller) -> dict[str, Config]:
        return dict(self.cache.stored.configs if self.may_read(caller) else self.cache.shipped)

    def config_texts(self, caller: Caller) -> dict[str, str]:
        """Also of the added ones that do not parse, so that they can be mended."""
        added = self.cache.stored.added if self.may_read(caller) else {}
        return {**added, **{name: each.text for name, each in self.configs(caller).items()}}

    def rows(self, caller: Caller, max_autotune: bool = False, stock: bool = False) -> list[Row]:
        known = self.configs(caller)
        return [row for row in self.cache.stored.rows[max_autotune, stock] if row.config.name in known]

    def shown_name(self, item: Item, may_read: bool) -> str:
        is_public = item.name.partition("/")[0] in (*self.cache.shipped, selftest.NAME)
        return item.name if may_read or is_public else "an added config"

    def state(self, caller: Caller) -> dict[str, Any]:
        self.visit(caller)
        run, details = self.runs.run, self.may_read(caller)
        return {
            "variant": expected().variant,
            "destination": str(self.cache.store),
            "unreadable": self.cache.stored.unreadable is not None,
            "configs": [
                {
                    "name": row.config.name,
                    "status": row.status,
                    "reason": row.reason if details else None,
                    "quota": row.time.quota(),
                    "faster_build": row.faster_build,
                    "obstacle": row.obstacle,
                    "kept": row.is_kept,
                }
                for row in self.rows(caller)
            ],
            "state": run.state,
            "paused_because": run.shown_reason(details) if run.can_go_on else None,
            "run": [_item(self.shown_name(item, details), item, details) for item in run.items.values()],
            "log": [text for _, text in run.tail if details],
        }

    def _catch_up(self, listing: Listing | None) -> None:
        self.history.read(listing)
        self.runs.restore()
        self.jobs.look_soon()

    def _configs(self, options: Options) -> list[Config]:
        known = self.cache.stored.configs
        if not options.names:
            raise ConfigError("Choose at least one model.")
        for name in options.names:
            if name not in known:
                raise ConfigError(f"There is no config named {name!r}. {suggestion(name, known)}")
        if options.stock:
            require_model_repo(self.cache.store)
        return [known[name] for name in dict.fromkeys(options.names)]


def _item(name: str, item: Item, details: bool) -> dict[str, Any]:
    result = item.result if details else None
    return {
        "name": name,
        "status": item.status,
        "stage": item.activity if details and item.status == "running" else None,
        "error": result and result.error,
        "location": item.location if details else None,
        "report": item.record().report if details else None,
    }
