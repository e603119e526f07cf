"""What a build says while it runs."""

from __future__ import annotations

import logging
import os
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from .errors import Error, summary

Kind = Literal["start", "done", "info", "warning", "error", "traceback"]


@dataclass(frozen=True)
class Event:
    name: str
    kind: Kind
    text: str
    seconds: float | None = None

    def __str__(self) -> str:
        match self.kind:
            case "start":
                return f"[{self.name}] {self.text} ..."
            case "done":
                return f"[{self.name}] {self.text}: {self.seconds:.1f} s"
            case "warning" | "error":
                return f"[{self.name}] {self.kind}: {self.text}"
            case _:
                return f"[{self.name}] {self.text}"


Listener = Callable[[Event], None]


class Log:
    """The log of one config: passes each event to a listener, and keeps it for `build.log`."""

    def __init__(self, name: str, listener: Listener) -> None:
        self.name = name
        self._listener = listener
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._listener(event)

    def info(self, text: str) -> None:
        self._say("info", text)

    def warning(self, text: str) -> None:
        self._say("warning", text)

    def failure(self, error: BaseException, culprit: str | None = None) -> str:
        """Log the cause, then the traceback of anything unforeseen. Returns the cause."""
        cause = redact(f"{culprit}: {summary(error)}" if culprit else summary(error))
        self._say("error", cause)
        if not isinstance(error, Error):
            self._say("traceback", traceback_text(error))
        return cause

    @contextmanager
    def stage(self, text: str) -> Iterator[None]:
        self._say("start", text)
        start = time.perf_counter()
        yield
        self._say("done", text, time.perf_counter() - start)

    def text(self) -> str:
        return "".join(f"{event}\n" for event in self._events if event.kind != "start")

    def _say(self, kind: Kind, text: str, seconds: float | None = None) -> None:
        self.add(Event(self.name, kind, redact(text), seconds))


def to_logger(event: Event) -> None:
    """The listener for a build that a program, and not a person, has started."""
    level = logging.WARNING if event.kind in ("warning", "error") else logging.INFO
    logging.getLogger("aotpress").log(level, "%s", event)


def traceback_text(error: BaseException) -> str:
    return redact("".join(traceback.format_exception(error)).rstrip())


def redact(text: str) -> str:
    """Remove access tokens: logs are published and shown on a page."""
    token = os.environ.get("HF_TOKEN", "").strip()
    if len(token) >= 8:
        text = text.replace(token, "[token]")
    return re.sub(r"\bhf_(oauth_|jwt_)?[A-Za-z0-9]{20,}[\w.-]*", "[token]", text)
