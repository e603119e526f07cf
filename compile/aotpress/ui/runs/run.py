"""One run, as its events tell it. It belongs to no tab: tabs only look at it."""

from __future__ import annotations

import socket
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from ...building.checks.estimate import Account
from ...building.workflow import Result
from ...events import Event, Stop
from ...format.manifest import digest
from ...jobs import Outcome
from ...selftest import SelfTest
from ..auth import access
from .record import FINAL_STATUSES, Confirmed, ItemRecord, Kind, Options, RunRecord, RunState, now
from .stages import Stages

_TAIL_LINES = 200
_STORED_CHARACTERS = 100_000


@dataclass
class Item:
    name: str
    status: str = "waiting"
    """Then `running`, and one of `FINAL_STATUSES`. A Job is also `submitting`, `scheduling` or `unknown`."""
    stage: str = ""
    detail: str = ""
    since: float = field(default_factory=time.monotonic)
    result: Result | Outcome | SelfTest | ItemRecord | None = None
    location: str | None = None
    traceback: str | None = None
    """The first one, which is the worker's."""
    stages: Stages | None = None
    """Those of a build on this machine."""
    ended: datetime | None = None

    @property
    def activity(self) -> str:
        return ", ".join(filter(None, (self.stage, self.detail, f"{time.monotonic() - self.since:.0f} s")))

    def record(self) -> ItemRecord:
        if isinstance(result := self.result, ItemRecord):
            return result
        built = result.manifest if isinstance(result, Result) and result.status == "published" else None
        return ItemRecord(
            name=self.name,
            status=self.status,
            error=result.error if result else None,
            location=self.location,
            gpu_seconds=built.gpu_seconds if built else None,
            device=built.environment.device if built else None,
            dollars=result.dollars if isinstance(result, Outcome) else None,
            report=result.report if isinstance(result, SelfTest) else None,
        )


class Run:
    def __init__(
        self, kind: Kind = "build", options: Options | None = None, names: Iterable[str] = ()
    ) -> None:
        self.kind = kind
        self.options = options or Options()
        self.started = now()
        self.id = f"{self.started:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}"
        self.starter: str | None = None
        self.resumed_by: tuple[str, ...] = ()
        self.payer: str | None = None
        """Whose quota it takes: who has started it, or last gone on with it."""
        self.account: Account = "anonymous"
        """The payer's."""
        self.items = {name: Item(name) for name in names}
        self.confirmed: dict[str, Confirmed] = {}
        self.events: list[Event] = []
        self.state: RunState = "idle"
        self.reason: str | None = None
        """Why it is paused. A run of Jobs that has one while it is running submits no more of them."""
        self.awaits_token = False
        self.is_restored = False
        self._earlier_log = ""

    @classmethod
    def restored(cls, record: RunRecord) -> Run:
        """Paused. What was going on is not known to be any more."""
        run = cls(record.kind, record.options, [each.name for each in record.items])
        run.id, run.started, run.starter = record.id, record.started, record.starter
        run.confirmed, run.resumed_by = record.confirmed, record.resumed_by
        run.state, run.is_restored, run._earlier_log = "paused", True, record.log
        run.reason = record.reason or f"The server has restarted since {record.updated:%Y-%m-%d %H:%M} UTC."
        for each in record.items:
            if each.status in FINAL_STATUSES:
                run.finish(each)
                run.items[each.name].ended = record.updated
            elif record.kind == "jobs":
                run.items[each.name].status = "unknown"
        return run

    def record(self) -> RunRecord:
        return RunRecord(
            id=self.id,
            kind=self.kind,
            options=self.options,
            server=this_server(),
            starter=self.starter,
            resumed_by=self.resumed_by,
            started=self.started,
            updated=now(),
            state=self.state,
            reason=self.reason,
            items=tuple(item.record() for item in self.items.values()),
            confirmed=self.confirmed,
            log=self._last_of_the_log().encode(errors="replace").decode(),
        )

    @property
    def active(self) -> bool:
        return self.state in ("running", "cancelling")

    @property
    def is_open(self) -> bool:
        """No other run can start on the page."""
        return self.active or self.state == "paused"

    @property
    def can_go_on(self) -> bool:
        is_held = self.state == "running" and any(item.status == "waiting" for item in self.pending)
        return self.reason is not None and (self.state == "paused" or is_held)

    def shown_reason(self, may_read: bool) -> str | None:
        """It may quote an error, and that may name an added config."""
        return self.reason if may_read else "It waits for a maintainer."

    @property
    def pending(self) -> list[Item]:
        return [item for item in self.items.values() if item.result is None]

    @property
    def finished(self) -> list[Item]:
        return [item for item in self.items.values() if item.result]

    @property
    def tail(self) -> list[tuple[str, str]]:
        """The kind and the text of the log's last lines, also from before a restart."""
        lines = [(str(each.kind), str(each)) for each in self.events[-_TAIL_LINES:] if each.kind != "origin"]
        earlier = [("info", each) for each in self._earlier_log.splitlines() if each.startswith("[")]
        return (earlier + lines)[-_TAIL_LINES:]

    def take_over(self, name: str | None, account: Account) -> None:
        if self.state == "idle":
            self.starter = name
        elif name and name not in (self.starter, *self.resumed_by):
            self.resumed_by += (name,)
        self.reason, self.payer, self.account = None, name, account

    def stop_if_cancelling(self) -> None:
        if self.state == "cancelling":
            raise Stop

    def listen(self, event: Event) -> None:
        """For work that ends where it is, when the run is cancelled."""
        if event.kind in ("start", "progress"):
            self.stop_if_cancelling()
            if (item := self.items[event.name]).status == "waiting":
                item.status, item.since = "running", time.monotonic()
        self.add(event)

    def add(self, event: Event) -> None:
        item = self.items[event.name]
        if item.stages:
            item.stages.add(event)
        match event.kind:
            case "progress":
                item.detail = event.text or item.detail
            case "status":
                item.status, item.since = event.text, time.monotonic()
            case "location":
                item.location = event.text
            case "start":
                item.stage, item.detail, item.since = event.text, "", time.monotonic()
            case "done":
                item.stage, item.detail, item.since = "", "", time.monotonic()
            case "traceback" | "origin":
                item.traceback = item.traceback or event.text
        if event.kind not in ("progress", "status", "location", "start"):
            self.events.append(event)

    def finish(self, result: Result | Outcome | SelfTest | ItemRecord) -> None:
        item = self.items[result.name]
        item.status, item.result, item.location = result.status, result, result.location or item.location
        item.ended = now()

    def end(self, reason: str | None = None) -> None:
        """With a reason, what is left waits for another request."""
        pauses = reason is not None and self.state != "cancelling"
        for index, item in enumerate(self.pending):
            item.status, item.stage, item.detail = "waiting" if pauses else "cancelled", "", ""
            if index == 0:
                self.events.append(
                    Event(item.name, "warning", f"paused: {reason}" if pauses else "cancelled")
                )
        is_cancelled = any(item.status == "cancelled" for item in self.items.values())
        self.reason, self.awaits_token = (reason, self.awaits_token) if pauses else (None, False)
        self.state = "paused" if pauses else "cancelled" if is_cancelled else "done"

    def _last_of_the_log(self) -> str:
        lines = map("{}\n".format, self.events[-_STORED_CHARACTERS // 50 :])
        return (self._earlier_log + "".join(lines))[-_STORED_CHARACTERS:]

    def text(self, name: str | None = None) -> str:
        """The whole log, or one item's, with tracebacks."""
        lines = (f"{event}\n" for event in list(self.events) if name in (None, event.name))
        return self._earlier_log + "".join(lines)


def this_server() -> str:
    """The same after a restart. Several servers may share a store."""
    return digest(access.space() or socket.gethostname())[:16]
