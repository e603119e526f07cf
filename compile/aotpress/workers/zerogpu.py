"""A worker on ZeroGPU: the fork that `spaces.GPU` makes."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import gradio
import psutil
import spaces

from ..errors import BuildError, GpuRefusedError, TokenExpiredError
from .messages import Hello, Message, Outcome

_REFUSALS = {
    "larger than the maximum": (
        BuildError,
        "ZeroGPU does not grant this much time at once. Lower `seconds` under [gpu], or build it as a Job.",
    ),
    "aborted": (
        BuildError,
        "The GPU worker was killed: it ran out of time or of memory, or it crashed. "
        "Raise `seconds` or `size` under [gpu], and try again.",
    ),
    "Expired": (
        TokenExpiredError,
        "The request's ZeroGPU token has expired. A new request brings a new one.",
    ),
    "No GPU was available": (
        GpuRefusedError,
        "ZeroGPU has no free GPU right now. Try again in a few minutes.",
    ),
    "too many ZeroGPU credits": (
        GpuRefusedError,
        "Your other ZeroGPU tasks hold too much of your quota. Try again when they have ended.",
    ),
}
"""By a phrase of what `spaces` says."""


def on_gpu(stream: Callable[..., Iterator[Message]], **request: Any) -> Callable[..., Generator[Message]]:
    """`request` is for `spaces.GPU`."""

    def work(*arguments: Any) -> Iterator[Message]:  # `spaces` keeps one worker for each function
        yield from stream(*arguments)

    decorated = spaces.GPU(work, **request)

    def run(*arguments: Any) -> Generator[Message]:
        messages, pid = decorated(*arguments), None
        try:
            for message in messages:
                pid = message.pid if isinstance(message, Hello) else pid
                try:
                    yield message
                except GeneratorExit:
                    if isinstance(message, Outcome):  # let `spaces` release the GPU in good order
                        list(messages)
                    raise
        except gradio.Error as error:
            raise _explained(error) from None
        finally:
            if pid:  # `spaces` would keep it warm, with a model's worth of memory and a stale view of ours
                _end(pid)
            messages.close()

    return run


def _explained(error: gradio.Error) -> BuildError:
    said = str(error.message)
    for phrase, (kind, text) in _REFUSALS.items():
        if phrase in said:
            return kind(text)
    if "quota" in error.title:
        figures = re.search(r"\(\d+s requested.*?\)\. Try again in [^.]+", said)
        rest = f" {figures.group()}" if figures else ". Try again when it has refilled"
        return GpuRefusedError(f"The ZeroGPU quota is used up{rest}.")
    return BuildError(f"{error.title}: {said}. Try again.")


def _end(pid: int) -> None:
    """With the compilers that it has started."""
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()
    deadline = time.monotonic() + 10
    while psutil.pid_exists(pid) and time.monotonic() < deadline:  # `spaces` reaps it, so we must not
        time.sleep(0.02)
