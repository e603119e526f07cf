"""Signals that arrive during a trace.

Python runs a handler between any two instructions. There the recorder would take it for the model's code, and
torch or the model might swallow what it raises. So handlers wait for a place where that cannot happen.
"""

from __future__ import annotations

import signal
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..operations.fakes import without_modes


class DeferredSignals:
    def __init__(self) -> None:
        self.pending: deque[tuple[int, FrameType | None]] = deque()
        self._handlers: dict[int, Callable[..., Any]] = {}

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._defer)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._defer:  # a handler may have installed another
                signal.signal(number, handler)
        self.deliver()

    def deliver(self) -> None:
        while self.pending:
            number, frame = self.pending.popleft()
            with without_modes():
                self._handlers[number](number, frame)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        self.pending.append((number, frame))
