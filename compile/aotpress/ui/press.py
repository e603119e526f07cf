"""The one run that the server makes at a time. It belongs to no tab: tabs only look at it."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .. import workflow
from ..config import Config
from ..errors import StoreError
from ..events import Event
from ..store import Store
from ..workflow import Result, Runner


@dataclass(frozen=True)
class Outcome:
    result: Result
    samples: tuple[Path, Path] | None
    """Eager's, then AOTI's."""


@dataclass
class Run:
    names: Sequence[str] = ()
    events: list[Event] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    last_event_at: float = field(default_factory=time.monotonic)

    @property
    def active(self) -> bool:
        return len(self.outcomes) < len(self.names)

    def add(self, event: Event) -> None:
        self.events.append(event)
        self.last_event_at = time.monotonic()


class Press:
    def __init__(self, store: Store, runner: Runner) -> None:
        self.store = store
        self.run = Run()
        self.count = 0
        """How many runs have started."""
        self._runner = runner
        self._starting = threading.Lock()

    def start(self, configs: Sequence[Config], *, force: bool, max_autotune: bool) -> bool:
        """False if a run is going on already."""
        with self._starting:
            if self.run.active:
                return False
            self.run = run = Run([config.name for config in configs])
            self.count += 1

        def work() -> None:
            options = {"force": force, "max_autotune": max_autotune}
            for result in workflow.run(configs, self.store, run.add, runner=self._runner, **options):
                run.outcomes.append(Outcome(result, self._samples(result, run)))

        # Not in the click's handler, which dies with its tab. The context holds the visitor's quota token.
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
        return True

    def _samples(self, result: Result, run: Run) -> tuple[Path, Path] | None:
        if result.manifest is None or (samples := result.manifest.samples) is None:
            return None
        folder = f"{result.manifest.folder}/samples"
        try:
            if now := self.store.snapshot():
                return now.fetch(f"{folder}/{samples.eager}"), now.fetch(f"{folder}/{samples.aoti}")
        except StoreError as error:
            run.add(Event(result.name, "warning", f"the samples cannot be shown: {error}"))
        return None
