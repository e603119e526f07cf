"""Runs a build in a `@spaces.GPU` worker. Anywhere but on ZeroGPU, the decorator changes nothing."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

import spaces

from .config import GpuSize
from .environment import remember
from .errors import BuildError, Error, summary
from .events import Event, Log, redact, traceback_text
from .manifest import Manifest

if TYPE_CHECKING:
    from .build import Order

_HEARTBEAT_SECONDS = 2


@dataclass(frozen=True)
class _Failure:
    """Of a worker's exception only the class name would arrive, so it travels as data."""

    cause: str


_Message = Event | Manifest | _Failure | None
_Worker = Callable[["Order"], Iterator[_Message]]


def create_runner() -> Callable[[Order, Log], Manifest]:
    """Call this at start-up: ZeroGPU refuses a Space that has no GPU function by then."""
    workers = {size: _worker(size) for size in get_args(GpuSize)}

    def run(order: Order, log: Log) -> Manifest:
        outcome: Manifest | _Failure = _Failure("The GPU worker ended without a result. Try again.")
        for message in workers[order.source.config.gpu.size](order):
            if isinstance(message, Event):
                log.add(message)
            elif message is not None:
                outcome = message
        if isinstance(outcome, _Failure):
            raise BuildError(outcome.cause)
        remember(outcome.environment)
        return outcome

    return run


def _worker(size: GpuSize) -> _Worker:
    def work(order: Order) -> Iterator[_Message]:
        messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        threading.Thread(target=_build, args=(order, messages.put), daemon=True).start()
        message: _Message = None
        while not isinstance(message, Manifest | _Failure):
            try:
                message = messages.get(timeout=_HEARTBEAT_SECONDS)
            except queue.Empty:
                message = None  # ZeroGPU gives up on a worker that stays silent
            yield message

    worker: _Worker = spaces.GPU(work, size=size, duration=_duration)
    return worker


def _duration(order: Order) -> int:
    return order.source.config.gpu.seconds * (3 if order.recipe.max_autotune else 1)


def _build(order: Order, send: Callable[[_Message], None]) -> None:
    from .build import fulfil

    try:
        send(fulfil(order, Log(order.recipe.name, send)))
    except BaseException as error:  # noqa: BLE001  The worker waits for an outcome, whatever happens.
        if not isinstance(error, Error):
            send(Event(order.recipe.name, "traceback", traceback_text(error)))
        send(_Failure(redact(summary(error))))
