"""The parent's side of a GPU call."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import TypeVar

import psutil

from ...compiler.graphs.progress import Interrupted
from ...environment import expected, on_zerogpu, scratch_prefix, set_worker_environment
from ...errors import BuildError, TooLongError
from ...events import Event, Log
from ..checks.estimate import Estimate
from . import local
from .messages import Failed, Finished, Message, Started, Task

T = TypeVar("T")


def register_gpu_functions() -> None:
    """Call it at start-up, before torch is imported. ZeroGPU refuses a Space that has none by then."""
    if on_zerogpu():
        import_module(".zerogpu", __package__)


def call(task: Task[T], time: Estimate, log: Log) -> T:
    """On ZeroGPU in a fresh fork. Elsewhere in a child process, to which `task` is pickled."""
    if not on_zerogpu():
        log.progress("starting a worker")
        return _relay(local.run(task, log.name), log)
    try:
        return call_on_zerogpu(task, time.size, time.seconds, log)
    except TooLongError:
        if time.least >= time.seconds:
            raise
        log.warning(f"ZeroGPU does not grant {time.seconds} s at once")
    return call_on_zerogpu(task, time.size, time.least, log)


def call_in_place(task: Task[T], time: Estimate, log: Log) -> T:
    """For a model that is in memory: on ZeroGPU in a fresh fork, which sees it, and elsewhere right here."""
    return call(task, time, log) if on_zerogpu() else task(log)


def call_on_zerogpu(task: Task[T], size: str, seconds: int, log: Log, limit: float = math.inf) -> T:
    """A worker that has run for `limit` seconds is ended, and that raises Interrupted."""
    from . import zerogpu

    log.info(f"asking ZeroGPU for a GPU of size {size}, for {seconds} s")
    log.progress("starting a worker")
    return _relay(zerogpu.run(task, log.name, size, seconds), log, limit)


def _relay(messages: Generator[Message[T]], log: Log, limit: float = math.inf) -> T:
    deadline = math.inf
    with ExitStack() as afterwards, closing(messages):  # closing them ends the worker
        for message in messages:
            if isinstance(message, Started):
                afterwards.callback(_remove_scratch, message.pid)
                deadline = monotonic() + limit
            match message:
                case Finished():
                    return message.result
                case Failed():
                    raise BuildError(message.cause)
                case Event():
                    log.add(message)
                case Started(environment=found) if on_zerogpu():
                    if found.variant != expected().variant:
                        log.warning(
                            f"expected {expected().variant}, but the worker is {found.variant}. "
                            "Packages are built for the worker from now on."
                        )
                    set_worker_environment(found)
            if monotonic() > deadline:
                raise Interrupted
    raise BuildError("The worker ended without a result. Try again.")


def remove_orphaned_scratch() -> None:
    """That of workers whose parent was killed before it could remove it."""
    for folder in Path(tempfile.gettempdir()).glob(f"{scratch_prefix('[0-9]*')}*"):
        if (worker := folder.name.split("-")[2]).isdecimal() and not psutil.pid_exists(int(worker)):
            shutil.rmtree(folder, ignore_errors=True)


def _remove_scratch(worker: int) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{scratch_prefix(worker)}*"):
        shutil.rmtree(folder, ignore_errors=True)
