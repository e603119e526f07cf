"""What the page's buttons do. Each returns the words of a notice, if it has any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import RefusedError
from ..auth.access import Caller
from ..runs.record import Options
from ..service import AppService
from .views import Selection


@dataclass(frozen=True)
class Click:
    """With all that the tab has in its fields."""

    caller: Caller
    choice: Selection
    data: Mapping[str, str]
    """The `data-` attributes of a button in plain HTML."""
    draft: Sequence[str]
    """The Hub id, the prompt, the TOML and the name."""

    @classmethod
    def of(cls, caller: Caller, values: Sequence[Any]) -> Click:
        client, force, max_autotune, stock, torches, flavors, namespace, query, *draft = values
        client = client or {}
        options = Options(
            names=client.get("ticked", ()),
            force=bool(force),
            max_autotune=bool(max_autotune),
            stock=bool(stock),
            torches=torches or (),
            flavors=flavors or (),
            namespace=(namespace or "").strip() or None,
        )
        choice = Selection(options, (query or "")[:200], int(client.get("page", 1)))
        return cls(caller, choice, client.get("data", {}), [each or "" for each in draft])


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
        model, prompt, toml, name = click.draft
        added = self.service.add(click.caller, model, prompt, toml, name, replace)
        return f"{added.name} passed the checks. Tick it under Build to compile it."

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
            raise RefusedError("A run is paused. Go on with it under Build, or cancel it.")
