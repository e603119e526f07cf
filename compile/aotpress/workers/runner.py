"""The parent's side of a build."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from ..environment import expected, on_zerogpu, remember
from ..errors import BuildError
from ..events import Event, Log
from ..manifest import Manifest
from . import local
from .messages import Hello, Message, Outcome, Task, stream, stream_order

if TYPE_CHECKING:
    from ..build import Order


class Runner:
    """Make it at start-up: ZeroGPU refuses a Space that has no GPU function by then."""

    def __init__(self) -> None:
        self._workers = dict.fromkeys(("large", "xlarge"), local.run)
        if on_zerogpu():
            from .zerogpu import on_gpu

            for size in self._workers:
                self._workers[size] = on_gpu(stream_order, size=size, duration=lambda order: order.seconds)

    def __call__(self, order: Order, log: Log) -> Manifest | None:
        size = order.source.config.gpu.size
        if on_zerogpu():
            log.info(f"asking ZeroGPU for a {size} GPU, for {order.seconds} s")
        log.progress("starting a worker")
        return _relay(self._workers[size](order), log)


def call_once(task: Task, duration: int, log: Log) -> Manifest | None:
    """For a model that is in memory: on ZeroGPU in a fresh fork, which sees it, and elsewhere right here."""
    if not on_zerogpu():
        return task(log)
    from .zerogpu import on_gpu

    return _relay(on_gpu(partial(stream, task, log.name), duration=duration)(), log)


def _relay(messages: Generator[Message], log: Log) -> Manifest | None:
    with closing(messages):  # which ends the worker
        for message in messages:
            match message:
                case Outcome(cause=str(cause)):
                    raise BuildError(cause)
                case Outcome(built=built):
                    return built
                case Event():
                    log.add(message)
                case Hello(environment=found) if on_zerogpu():
                    if found.variant != expected().variant:
                        log.warning(
                            f"expected {expected().variant}, but the worker is {found.variant}. "
                            "Packages are built for the worker from now on."
                        )
                    remember(found)
    raise BuildError("The worker ended without a result. Try again.")
