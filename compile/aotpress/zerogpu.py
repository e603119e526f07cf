"""Runs a build in a `@spaces.GPU` worker. Anywhere but on ZeroGPU, it runs in this process."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .environment import remember
from .errors import BuildError, Error, summary
from .events import Event, Log, redact, traceback_text
from .manifest import Manifest

if TYPE_CHECKING:
    from .build import Order

_HEARTBEAT_SECONDS = 2

Task = Callable[[Log], Manifest | None]


@dataclass(frozen=True)
class _Outcome:
    """Of a worker's exception only the class name would arrive, so it travels as data."""

    built: Manifest | None = None
    cause: str | None = None


_Message = Event | _Outcome | None


def is_active() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def create_runner() -> Callable[[Order, Log], Manifest]:
    """Call this at start-up: ZeroGPU refuses a Space that has no GPU function by then."""
    workers = {size: _on_gpu(_fulfil, size=size, duration=_duration) for size in ("large", "xlarge")}

    def run(order: Order, log: Log) -> Manifest:
        built = _relay(workers[order.source.config.gpu.size](order), log)
        assert built is not None
        return built

    return run


def call_once(task: Task, duration: int, log: Log) -> Manifest | None:
    """In a fresh worker, which sees all that this process has made so far."""
    if not is_active():
        return task(log)
    return _relay(_on_gpu(partial(_stream, task, log.name), duration=duration)(), log)


def _on_gpu(stream: Callable[..., Iterator[_Message]], **request: Any) -> Callable[..., Iterator[_Message]]:
    import spaces

    def work(*arguments: Any) -> Iterator[_Message]:  # `spaces` keeps one worker for each function
        yield from stream(*arguments)

    worker: Callable[..., Iterator[_Message]] = spaces.GPU(work, **request)
    return worker


def _duration(order: Order) -> int:
    return order.source.config.gpu.seconds * (3 if order.recipe.max_autotune else 1)


def _fulfil(order: Order) -> Iterator[_Message]:
    from .build import fulfil

    return _stream(partial(fulfil, order), order.recipe.name)


def _stream(task: Task, name: str) -> Iterator[_Message]:
    """In the worker: the task's events, then its outcome."""
    messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()

    def work() -> None:
        try:
            messages.put(_Outcome(task(Log(name, messages.put))))
        except BaseException as error:  # noqa: BLE001  The worker waits for an outcome, whatever happens.
            if not isinstance(error, Error):
                messages.put(Event(name, "traceback", traceback_text(error)))
            messages.put(_Outcome(cause=redact(summary(error))))

    threading.Thread(target=work, daemon=True).start()
    message: _Message = None
    while not isinstance(message, _Outcome):
        try:
            message = messages.get(timeout=_HEARTBEAT_SECONDS)
        except queue.Empty:
            message = None  # ZeroGPU gives up on a worker that stays silent
        yield message


def _relay(messages: Iterator[_Message], log: Log) -> Manifest | None:
    outcome = _Outcome(cause="The GPU worker ended without a result. Try again.")
    for message in messages:
        if isinstance(message, Event):
            log.add(message)
        elif message is not None:
            outcome = message
    if outcome.cause:
        raise BuildError(outcome.cause)
    if outcome.built:
        remember(outcome.built.environment)
    return outcome.built
