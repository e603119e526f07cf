"""What is stored of a run, so that another start of the server can show it and go on with it."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Literal

from pydantic import AwareDatetime, Field

from ...format.record import Name, Record

Kind = Literal["build", "jobs", "self-test"]
RunState = Literal["idle", "running", "cancelling", "paused", "cancelled", "done"]
FINAL_STATUSES = ("published", "skipped", "passed", "failed", "cancelled")


class Options(Record):
    """What was asked for."""

    names: tuple[str, ...] = ()
    force: bool = False
    max_autotune: bool = False
    stock: bool = False
    torches: tuple[str, ...] = ()
    flavors: tuple[str, ...] = ()
    namespace: str | None = None


class Confirmed(Record):
    """One Job of the plan that a maintainer has agreed to pay for."""

    job: str
    """Its id, which changes with its config and its timeout."""
    dollars: float


class ItemRecord(Record):
    name: str
    status: str
    error: str | None = None
    location: str | None = None
    gpu_seconds: float | None = None
    device: str | None = None
    dollars: float | None = None
    report: str | None = None
    """A self-test's."""


class RunRecord(Record):
    id: Name
    """Ids sort by the time of their start."""
    kind: Kind
    options: Options
    server: str
    starter: str | None
    resumed_by: tuple[str, ...] = ()
    """The other maintainers who have gone on with it."""
    started: AwareDatetime
    updated: AwareDatetime
    state: RunState
    reason: str | None = None
    items: tuple[ItemRecord, ...]
    confirmed: dict[str, Confirmed] = Field(default_factory=dict)
    """By label. No other Job is submitted for this run."""
    log: str = ""
    """Its end."""

    @property
    def is_over(self) -> bool:
        return self.state in ("cancelled", "done")


def outcome(state: str, statuses: Iterable[str]) -> str:
    """The state, as the page words it."""
    failures = {each == "failed" for each in statuses}
    if state != "done" or True not in failures:
        return state
    return "partly failed" if False in failures else "failed"


def now() -> datetime:
    return datetime.now(timezone.utc)
