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
from ..errors import Error, summary
from ..events import Event, Log, redact, traceback_text
from ..manifest import Manifest

if TYPE_CHECKING:
    from ..build import Order

_HEARTBEAT_SECONDS = 2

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


Message = Hello | Event | Outcome | None


def stream_order(order: Order) -> Iterator[Message]:
    from ..build import fulfil

    return stream(partial(fulfil, order), order.recipe.name)


def stream(task: Task, name: str) -> Iterator[Message]:
    """Runs the task, and yields all that it has to say."""
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def work() -> None:
        try:
            messages.put(Hello(os.getpid(), detect()))
            messages.put(Outcome(task(Log(name, messages.put))))
        except BaseException as error:  # noqa: BLE001  The parent waits for an outcome, whatever happens.
            if not isinstance(error, Error):
                messages.put(Event(name, "traceback", traceback_text(error)))
            messages.put(Outcome(cause=redact(summary(error))))

    threading.Thread(target=work, daemon=True).start()
    message: Message = None
    while not isinstance(message, Outcome):
        try:
            message = messages.get(timeout=_HEARTBEAT_SECONDS)
        except queue.Empty:
            message = (
                None  # ZeroGPU gives up on a worker that stays silent, and a dead parent shows on sending
            )
        yield message
