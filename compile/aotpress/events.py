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

EventKind = Literal[
    "start",
    "progress",
    "done",
    "info",
    "check",
    "warning",
    "error",
    "traceback",
    "origin",
    "status",
    "location",
]
"""`progress` comes every second or two in a long stage. `origin` is the traceback of a foreseen error.

`check` is a detail that the page folds away. `status` and `location` are a Job's, as they were last observed.
"""

_LEVELS = {
    **dict.fromkeys(("warning", "error"), logging.WARNING),
    **dict.fromkeys(("progress", "origin"), logging.DEBUG),
}
_NOISE = {
    "torch.utils._sympy.interp": "failed while executing pow_by_natural",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}


@dataclass(frozen=True)
class Event:
    name: str
    kind: EventKind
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


class Stop(BaseException):
    """A listener may raise this at a `start` or a `progress`. It ends the run, with all that it started."""


class Log:
    """The log of one config: passes each event to a listener, and keeps it for `build.log`."""

    def __init__(self, name: str, listener: Listener) -> None:
        self.name = name
        self._listener = listener
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        if event.kind not in ("start", "progress", "origin"):
            self._events.append(event)
        self._listener(event)

    def progress(self, text: str = "") -> None:
        self._say("progress", text)

    def info(self, text: str) -> None:
        self._say("info", text)

    def check(self, text: str) -> None:
        self._say("check", text)

    def warning(self, text: str) -> None:
        self._say("warning", text)

    def failure(self, error: BaseException, culprit: str | None = None) -> str:
        """Log the cause, then the traceback. Returns the cause."""
        cause = redact(f"{culprit}: {summary(error)}" if culprit else summary(error))
        self._say("error", cause)
        self.traceback(error)
        return cause

    def traceback(self, error: BaseException, is_foreseen: bool = False) -> None:
        if error.__traceback__:
            text = "".join(traceback.format_exception(error)).rstrip()
            self._say("origin" if is_foreseen or isinstance(error, Error) else "traceback", text)

    @contextmanager
    def stage(self, text: str) -> Iterator[None]:
        self._say("start", text)
        start = time.perf_counter()
        yield
        self._say("done", text, time.perf_counter() - start)

    def text(self) -> str:
        return "".join(f"{event}\n" for event in self._events)

    def _say(self, kind: EventKind, text: str, seconds: float | None = None) -> None:
        self.add(Event(self.name, kind, redact(text), seconds))


def to_logger(event: Event) -> None:
    """The listener for a build that a program, and not a person, has started."""
    logging.getLogger("aotpress").log(_LEVELS.get(event.kind, logging.INFO), "%s", event)


def drop_library_noise() -> None:
    """Warnings that libraries give in every build, about errors that they catch themselves."""
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_no_noise)


def _is_no_noise(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_NOISE[record.name])


def redact(text: str) -> str:
    """Remove access tokens: logs are published and shown on a page."""
    token = os.environ.get("HF_TOKEN", "").strip()
    if len(token) >= 8:
        text = text.replace(token, "[token]")
    return re.sub(r"\b(hf_(oauth_|jwt_)?[A-Za-z0-9]{20,}|eyJ[\w-]{8,}\.eyJ)[\w.-]*", "[token]", text)
