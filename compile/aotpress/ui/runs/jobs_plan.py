"""Which Jobs the page would start for one choice, and its greatest cost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ... import jobs
from ...building.state import state_of
from ...config import Config
from ...errors import ConfigError, StoreError
from ...format.manifest import digest
from ...jobs import Job
from ...store import Listing
from .record import Options


@dataclass(frozen=True)
class JobsPlan:
    wanted: Sequence[Job]
    skipped: Sequence[Job]
    unused_flavors: Mapping[str, str]
    """Each with the flavor that builds the same package."""
    has_current_prices: bool
    id: str
    """A confirmation names it, so that it confirms only what was shown."""

    @classmethod
    def of(
        cls,
        configs: Sequence[Config],
        options: Options,
        listing: Listing | None,
        prices: Mapping[str, float] | None,
    ) -> JobsPlan:
        for what, chosen in (("torch version", options.torches), ("flavor", options.flavors)):
            if not chosen:
                raise ConfigError(f"Choose at least one {what}.")
        planned = jobs.plan(configs, options.torches, options.flavors, options.max_autotune, options.stock)
        planned = jobs.with_prices(planned, prices)
        skipped = [job for job in planned if not options.force and _is_published(job, listing)]
        wanted = [job for job in planned if job not in skipped]
        shown = [(job.id, job.greatest_cost) for job in wanted]
        used = {job.environment.architecture: job.flavor for job in planned}
        unused = {
            each: used[jobs.FLAVORS[each].architecture]
            for each in options.flavors
            if each not in used.values()
        }
        return cls(wanted, skipped, unused, prices is not None, digest([shown, options.model_dump()]))

    @property
    def dollars(self) -> float:
        """The sum of the cents that are shown for each."""
        return sum(jobs.greatest_dollars([job]) for job in self.wanted)


def _is_published(job: Job, listing: Listing | None) -> bool:
    with suppress(StoreError):
        return state_of(job.build_key, listing, job.environment, is_here=False).status == "published"
    return False
