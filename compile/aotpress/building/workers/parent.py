"""The parent's side of a GPU call."""

from __future__ import annotations

import gc
import shutil
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from ...environment import expected, on_zerogpu, scratch_prefix, set_worker_environment
from ...errors import BuildError, TooLongError
from ...events import Event, Log
from ..checks.estimate import Estimate
from ..request import BuildOutcome, BuildRequest
from . import local
from .messages import Failed, Finished, Message, Started, Task

T = TypeVar("T")


def register_gpu_functions() -> None:
    """Call it at start-up, before torch is imported. ZeroGPU refuses a Space that has none by then."""
    if on_zerogpu():
        import_module(".zerogpu", __package__)


def run_in_worker(request: BuildRequest, log: Log) -> BuildOutcome:
    from ...sources.resident import ResidentSource
    from ..run_build import run_build

    # A `setup` may change the libraries that it imports, so it runs in the worker and never in the server.
    if on_zerogpu() and request.build_key.weights == "real" and not request.source.config.setup:
        gc.collect()  # frees the model of the build before
        request = replace(request, source=ResidentSource.read(request.source, log))
    return call(partial(run_build, request), request.time, log)


def call(task: Task[T], time: Estimate, log: Log) -> T:
    """On ZeroGPU in a fresh fork. Elsewhere in a child process, to which `task` is pickled."""
    if not on_zerogpu():
        log.progress("starting a worker")
        return _relay(local.run(task, log.name), log)
    try:
        return _on_zerogpu(task, time.size, time.seconds, log)
    except TooLongError:
        if time.least >= time.seconds:
            raise
        log.warning(f"ZeroGPU does not grant {time.seconds} s at once")
    return _on_zerogpu(task, time.size, time.least, log)


def call_in_place(task: Task[T], time: Estimate, log: Log) -> T:
    """For a model that is in memory: on ZeroGPU in a fresh fork, which sees it, and elsewhere right here."""
    return call(task, time, log) if on_zerogpu() else task(log)


def _on_zerogpu(task: Task[T], size: str, seconds: int, log: Log) -> T:
    from . import zerogpu

    log.info(f"asking ZeroGPU for a GPU of size {size}, for {seconds} s")
    log.progress("starting a worker")
    return _relay(zerogpu.run(task, log.name, size, seconds), log)


def _relay(messages: Generator[Message[T]], log: Log) -> T:
    with ExitStack() as afterwards, closing(messages):  # closing them ends the worker
        for message in messages:
            if isinstance(message, Started):
                afterwards.callback(_remove_scratch, message.pid)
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
    raise BuildError("The worker ended without a result. Try again.")


def _remove_scratch(worker: int) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{scratch_prefix(worker)}*"):
        shutil.rmtree(folder, ignore_errors=True)
