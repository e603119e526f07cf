"""Whether the store is public. It counts as that only for a moment after the store has said so."""

from __future__ import annotations

import math
import threading
import time
from contextlib import suppress

from ...errors import StoreError
from ...hub import requests
from ...store import Store
from ...store.base import Visibility

_TRUSTED_SECONDS = 5
_ASKED_AGAIN_SECONDS = 3
"""Sooner, so that an open tab finds a new answer before the last has run out."""
_PATIENCE_SECONDS = 2


class VisibilityWatch:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._answer: tuple[Visibility | None, float] = None, -math.inf
        """With the time at which it was asked for."""
        self._asking: threading.Thread | None = None
        self._asked_at = -math.inf

    def now(self) -> Visibility | None:
        """None if no recent answer says. It waits only for a question that has just been asked."""
        with self._lock:
            is_idle = not (self._asking and self._asking.is_alive())
            if is_idle and time.monotonic() >= self._asked_at + _ASKED_AGAIN_SECONDS:
                self._asked_at = time.monotonic()
                self._asking = threading.Thread(target=self._ask, args=(self._asked_at,), daemon=True)
                self._asking.start()
            asking, deadline = self._asking, self._asked_at + _PATIENCE_SECONDS
        if asking and not self._is_recent():
            asking.join(max(deadline - time.monotonic(), 0))
        return self._answer[0] if self._is_recent() else None

    def _is_recent(self) -> bool:
        return time.monotonic() < self._answer[1] + _TRUSTED_SECONDS

    def _ask(self, asked_at: float) -> None:
        found = None
        with suppress(StoreError), requests.on_rate_limit(None):
            found = "private" if self._store.private else self._store.visibility()
        self._answer = found, asked_at
