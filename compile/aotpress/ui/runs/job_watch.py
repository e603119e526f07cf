"""Asks the Hub now and then which Jobs run for the store, whoever started them, and what Jobs cost."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence

from huggingface_hub import JobInfo, get_token

from ... import jobs
from ...errors import StoreError
from ...store import Store
from ...store.folder import FolderStore
from .history import RunHistory
from .manager import RunManager

_FRESH_SECONDS = 30
_RETRY_SECONDS = 5
_PRICES_SECONDS = 3600


class JobWatch:
    def __init__(self, store: Store, history: RunHistory, runs: RunManager) -> None:
        self.problem: str | None = None
        self.prices: dict[str, float] | None = None
        self.account: str | None = None
        """The owner of the app's token."""
        self._active: Sequence[JobInfo] = ()
        self._store = store
        self._history = history
        self._runs = runs
        self._lock = threading.Lock()
        self._due = self._prices_due = -math.inf

    @property
    def unfollowed(self) -> list[JobInfo]:
        """They were started elsewhere, while another run has the page."""
        return self._runs.unfollowed(self._active)

    def look_soon(self) -> None:
        is_due = time.monotonic() >= self._due and not isinstance(self._store, FolderStore)
        if is_due and self._lock.acquire(blocking=False):
            threading.Thread(target=self._look, daemon=True).start()

    def _look(self) -> None:
        try:
            namespaces = {each.options.namespace for each in self._history.records}
            self._active, self.problem = (jobs.visible(self._store, namespaces) if get_token() else (), None)
            self._runs.adopt(self._active)
            self.account = self.account or (jobs.token_owner() if get_token() else None)
            if self.prices is None or time.monotonic() >= self._prices_due:
                self.prices, self._prices_due = jobs.current_prices(), time.monotonic() + _PRICES_SECONDS
        except StoreError as error:
            self.problem = str(error)
        finally:
            self._due = time.monotonic() + (_RETRY_SECONDS if self.problem else _FRESH_SECONDS)
            self._lock.release()
