"""What the page's buttons do. Each returns the words of a notice, if it has any."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...errors import Error, RefusedError
from ...events import Log, to_logger
from ..auth.access import Caller
from ..runs.record import Options
from ..service import AppService
from ..store.added import NameInUseError
from .draft import Draft, line_of
from .views import Selection


@dataclass(frozen=True)
class Click:
    """With all that the tab has in its fields."""

    caller: Caller
    choice: Selection
    data: Mapping[str, str]
    """The `data-` attributes of a button in plain HTML."""
    draft: Draft

    @classmethod
    def of(cls, caller: Caller, client: Mapping[str, Any] | None) -> Click:
        client = client or {}
        switches = client.get("switches", ())
        options = Options(
            names=client.get("names", ()),
            force="force" in switches,
            max_autotune="max_autotune" in switches,
            stock="stock" in switches,
            torches=client.get("torches", ()),
            flavors=client.get("flavors", ()),
            namespace=client.get("namespace", "").strip() or None,
        )
        on_jobs, query = client.get("where") == "jobs", client.get("query", "")[:200]
        choice = Selection(options, on_jobs, query, int(client.get("page", 1)))
        return cls(caller, choice, client.get("data", {}), Draft(**client.get("draft", {})))


@dataclass(frozen=True)
class Notice:
    text: str | None
    kind: Literal["good", "warn", "bad"] = "good"
    taken_name: str | None = None
    """That of a config which a second click would replace."""
    line: int | None = None
    """Where the draft has the mistake."""


Action = Callable[[Click], str | None]


def carry_out(act: Action, caller: Caller, client: Mapping[str, Any] | None) -> Notice:
    toml = ""
    try:
        caller.require_maintainer()
        toml = (click := Click.of(caller, client)).draft.toml
        return Notice(act(click))
    except NameInUseError as error:
        return Notice(f"{error.name} has been added already.", "warn", error.name)
    except Error as error:
        return Notice(str(error), "bad", line=line_of(str(error), toml))
    except Exception as error:  # noqa: BLE001  The tab waits for an answer.
        cause = Log("page", to_logger).failure(error)
        return Notice(f"That failed in a way that aotpress did not foresee. {cause}", "bad")


@dataclass(frozen=True)
class Actions:
    service: AppService

    def start(self, click: Click) -> None:
        self._require_no_pause()
        options = click.choice.options.model_copy(update={"torches": (), "flavors": (), "namespace": None})
        self.service.start(click.caller, options)

    def publish(self, click: Click) -> None:
        """A build that waits for its upload."""
        self._require_no_pause()
        switches = {each: click.data[each] == "True" for each in ("tuned", "stock")}
        options = Options(
            names=(click.data["name"],), max_autotune=switches["tuned"], stock=switches["stock"]
        )
        self.service.start(click.caller, options)

    def self_test(self, click: Click) -> None:
        self._require_no_pause()
        self.service.self_test(click.caller)

    def start_jobs(self, click: Click) -> None:
        self._require_no_pause()
        self.service.start_jobs(click.caller, click.choice.options, confirmed=click.data["plan"])

    def resume(self, click: Click) -> None:
        self.service.resume(click.caller)

    def cancel(self, click: Click) -> None:
        self.service.cancel(click.caller)

    def add(self, click: Click, replace: bool = False) -> str:
        draft = click.draft
        added = self.service.add(click.caller, draft.model, draft.prompt, draft.toml, draft.name, replace)
        return f"{added.name} passed the checks, and is saved. Tick it under Build to compile it."

    def replace(self, click: Click) -> str:
        return self.add(click, replace=True)

    def remove(self, click: Click) -> str:
        self.service.remove(click.caller, name := click.data["name"])
        return f"{name} is removed. Its packages stay."

    def delete_package(self, click: Click) -> str:
        self.service.delete_package(
            click.caller, name := click.data["name"], variant := click.data["variant"]
        )
        return f"{name}/{variant} is deleted."

    def clear_failure(self, click: Click) -> None:
        self.service.clear_failure(click.caller, click.data["path"])

    def _require_no_pause(self) -> None:
        if self.service.runs.run.state == "paused":
            raise RefusedError("A run is paused. Go on with it, or cancel it.")
