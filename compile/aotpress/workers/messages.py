"""What a worker sends to its parent."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ..environment import Environment, detect
from ..errors import summary
from ..events import Event, Log, redact
from ..manifest import Manifest

if TYPE_CHECKING:
    from ..build import Order

_HEARTBEAT_SECONDS = 1
"""ZeroGPU gives up on a silent worker, and a dead parent shows only on sending."""

Task = Callable[[Log], Manifest | None]


@dataclass(frozen=True)
class Hello:
    pid: int
    environment: Environment


@dataclass(frozen=True)
class Outcome:
    """Of a ZeroGPU worker's exception only the class name would arrive, so it travels as data."""

    built: Manifest | None = None
    cause: str | None = None


Message = Hello | Event | Outcome


def stream_order(order: Order) -> Iterator[Message]:
    from ..build import fulfil

    return stream(partial(fulfil, order), order.recipe.name)


def stream(task: Task, name: str) -> Iterator[Message]:
    """Runs the task, and yields all that it has to say."""
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    log = Log(name, messages.put)

    def work() -> None:
        try:
            messages.put(Outcome(task(log)))
        except BaseException as error:  # noqa: BLE001  The parent waits for an outcome, whatever happens.
            log.traceback(error)
            messages.put(Outcome(cause=redact(summary(error))))

    yield Hello(os.getpid(), detect())  # first of all, so that the parent can end this process at any time
    threading.Thread(target=work, daemon=True).start()
    message: Message | None = None
    while not isinstance(message, Outcome):
        try:
            message = messages.get(timeout=_HEARTBEAT_SECONDS)
        except queue.Empty:
            message = Event(name, "progress", "")
        yield message
