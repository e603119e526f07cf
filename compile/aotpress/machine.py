"""The cores and the memory that this process may use. In a container, the machine shows more."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    quota, period = (
        _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us") or (math.inf, 1)
    )
    return math.ceil(min(len(os.sched_getaffinity(0)), quota / period))


def free_memory() -> float:
    """In bytes. A cgroup's own count of what is used has the cache of files in it."""
    (limit,) = _limit("memory.max") or _limit("memory/memory.limit_in_bytes") or (math.inf,)
    return float(min(psutil.virtual_memory().available, limit - psutil.Process().memory_info().rss))


def end_processes(pid: int) -> None:
    """That one, and all that it has started."""
    with suppress(psutil.Error):
        first = psutil.Process(pid)
        for process in (first, *first.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def _limit(*files: str) -> tuple[float, ...]:
    """Nothing if there is none, which cgroups v2 write as `max` and v1 as -1."""
    with suppress(OSError):
        words = [word for file in files for word in (_CGROUP / file).read_text().split()]
        if all(map(str.isdigit, words)):
            return tuple(map(float, words))
    return ()
