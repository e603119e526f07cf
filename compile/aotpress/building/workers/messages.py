"""What a worker sends to its parent."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...environment import Environment, detect
from ...errors import summary
from ...events import Event, Log, redact

_HEARTBEAT_SECONDS = 1
"""ZeroGPU gives up on a silent worker, and a dead parent shows only on sending."""

T = TypeVar("T")
Task = Callable[[Log], T]


@dataclass(frozen=True)
class Started:
    pid: int
    environment: Environment


@dataclass(frozen=True)
class Finished(Generic[T]):
    result: T


@dataclass(frozen=True)
class Failed:
    """An exception as data, since ZeroGPU would pass on only the name of its class."""

    cause: str


Message = Started | Event | Finished[T] | Failed


def stream(task: Task[T], name: str) -> Iterator[Message[T]]:
    """Runs the task, and yields all that it has to say."""
    messages: queue.SimpleQueue[Message[T]] = queue.SimpleQueue()
    log = Log(name, messages.put)

    def work() -> None:
        try:
            messages.put(Finished(task(log)))
        except BaseException as error:  # noqa: BLE001  The parent waits for an outcome, whatever happens.
            log.traceback(error)
            messages.put(Failed(redact(summary(error))))

    yield Started(os.getpid(), detect())  # first of all, so that the parent can end this process at any time
    threading.Thread(target=work, daemon=True).start()
    message: Message[T] | None = None
    while not isinstance(message, Finished | Failed):
        try:
            message = messages.get(timeout=_HEARTBEAT_SECONDS)
        except queue.Empty:
            message = Event(name, "progress", "")
        yield message
