"""A worker on ZeroGPU: the fork that `spaces.GPU` makes."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Generator
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

import gradio
import httpx
import psutil
import spaces
import torch

from ...errors import BuildError, GpuRefusedError, TokenExpiredError, TooLongError, summary
from ...machine import end_processes
from ..checks.estimate import NO_TOKEN_CURE
from .messages import Failed, Finished, Message, Started, Task, stream

T = TypeVar("T")

_REFUSALS = {
    "larger than the maximum": (
        TooLongError,
        "ZeroGPU does not grant this much time at once to this account. Have a maintainer with a PRO account "
        "start it, lower `seconds` under [gpu], or build it as a Job.",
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
    "Space app has reached its GPU limit": (
        GpuRefusedError,
        f"The request had no ZeroGPU token, and the quota for those is used up. {NO_TOKEN_CURE}",
    ),
    "too many ZeroGPU credits": (
        GpuRefusedError,
        "Your other ZeroGPU tasks hold too much of your quota. Try again when they have ended.",
    ),
}
"""By a phrase of what `spaces` says."""


_tasks: dict[int, Task[Any]] = {}
"""A task may hold a whole model, so the worker inherits it by the fork, and is sent only its key."""


def _gpu_function(size: Any) -> Callable[[int, str, int], Generator[Message[Any]]]:
    def work(key: int, name: str, seconds: int) -> Generator[Message[Any]]:
        _show_inductor_the_real_gpu()
        yield from stream(_tasks[key], name)

    return spaces.GPU(work, size=size, duration=lambda key, name, seconds: seconds)  # type: ignore[no-any-return]


_GPU_FUNCTIONS = {size: _gpu_function(size) for size in ("large", "xlarge")}


def run(task: Task[T], name: str, size: str, seconds: int) -> Generator[Message[T]]:
    _tasks[id(task)] = task
    messages, pid = _GPU_FUNCTIONS[size](id(task), name, seconds), None
    try:
        for message in messages:
            pid = message.pid if isinstance(message, Started) else pid
            try:
                yield message
            except GeneratorExit:
                if isinstance(message, Finished | Failed):  # let `spaces` release the GPU normally
                    list(messages)
                raise
    except gradio.Error as error:
        raise _explained(error) from None
    except (RuntimeError, httpx.HTTPError) as error:
        if pid:
            raise
        raise GpuRefusedError(f"ZeroGPU's scheduler failed ({summary(error)}). Try again later.") from None
    finally:
        if pid:  # `spaces` would keep it warm, with a model's worth of memory and a stale view of ours
            _end(pid)
        messages.close()
        del _tasks[id(task)]


def _show_inductor_the_real_gpu() -> None:
    """On import, in the main process, torch took over the functions with which `spaces` imitates a GPU.

    Left so, Inductor would tune for the GPU that is claimed there, and its `synchronize` would do nothing.
    """
    from torch._dynamo import device_interface
    from torch._inductor.runtime.hints import DeviceProperties

    for name in ("current_device", "device_count", "synchronize", "get_device_properties"):
        setattr(device_interface.CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("exchange_device", "maybe_exchange_device"):
        setattr(device_interface.CudaInterface, name, staticmethod(getattr(torch.cuda, f"_{name}")))
    device_interface.caching_worker_device_properties.clear()
    DeviceProperties.create.cache_clear()


def _explained(error: gradio.Error) -> BuildError:
    said = str(error.message)
    for phrase, (error_type, text) in _REFUSALS.items():
        if phrase in said:
            return error_type(text)
    if "quota" in error.title:
        return _out_of_quota(said)
    return BuildError(f"{error.title}: {said}. Try again.")


def _out_of_quota(said: str) -> GpuRefusedError:
    """The text is shown for hours, and to others. So it has a clock time, and no quota left."""
    figures = re.search(r"vs\. (-?\d+)s left\)\. Try again in (?:(\d+) days?, )?(\d+):(\d+):(\d+)", said)
    if not figures:
        return GpuRefusedError("The ZeroGPU quota is used up. Try again when it has refilled.")
    left, days, hours, minutes, seconds = map(int, figures.groups("0"))
    when = datetime.now(timezone.utc) + timedelta(days, seconds + 59, hours=hours, minutes=minutes)
    refusal = GpuRefusedError(f"The ZeroGPU quota is used up. Try again after {when:%Y-%m-%d %H:%M} UTC.")
    refusal.quota_left = left
    return refusal


def _end(pid: int) -> None:
    """With the compilers that it has started."""
    end_processes(pid)
    deadline = time.monotonic() + 10
    while psutil.pid_exists(pid) and time.monotonic() < deadline:  # `spaces` reaps it, so we must not
        time.sleep(0.02)
